"""A plan, for the terminal: the decision, the candidates, the notes, and what would help."""

import math
from collections.abc import Iterator

from checkpace._core.documents.plan import (
    Candidate,
    Improvement,
    Outcome,
    Plan,
    PlanSegment,
    TimeLimit,
)
from checkpace._core.wording import counted, format_duration, format_exact_duration, format_number
from checkpace._planning.choice import rounded
from checkpace._report import common
from checkpace._report.doubts import caveat
from checkpace._report.layout import Row, notes, page, paragraph, table
from checkpace._report.plan_notes import plan_notes

_MOST_CANDIDATES = 6
_MOST_STAGES = 12
_CHANGES = {
    "asynchronous_save": "Save asynchronously",
    "faster_restart": "Restart faster",
    "notices": "Save on notices",
}


def render(plan: Plan) -> str:
    return page(
        "\n".join(map(paragraph, headline(plan))),
        table(schedule_rows(plan), left=["After launch"]),
        paragraph(fixed_alternative(plan)),
        table(candidate_rows(plan), left=[""]),
        notes(plan_notes(plan)),
        common.segment_table(segment_row, plan.segments),
        paragraph(common.about_segments(plan.segments)),
        _what_would_help(plan),
    )


def goodput(outcome: Outcome) -> str:
    return common.percent(max(1 - outcome.total_loss, 0))


def _limit(outcome: Outcome) -> str:
    return outcome.rejected_by[0].replace("_", " ")


def goodput_range(plan: Plan) -> str:
    """Give the goodput, or its range where the readings of the log differ."""
    assert plan.expected
    least_loss = min((r.total_loss for r in plan.readings), default=plan.expected.total_loss)
    low, high = goodput(plan.expected), common.percent(max(1 - least_loss, 0))
    return f"{low} to {high}" if least_loss < plan.expected.total_loss and low != high else low


def _fixed_interval(plan: Plan) -> str:
    assert plan.interval_s
    # At one of the user's limits, rounding could carry the interval past it.
    at_a_limit = plan.optimum and plan.optimum.rejected_by
    every = (
        format_exact_duration(plan.interval_s) if at_a_limit else format_duration(plan.interval_s)
    )
    return f"{every} ({counted(plan.interval_steps, 'step')})" if plan.interval_steps else every


def headline(plan: Plan) -> Iterator[str]:
    """Give the one answer, what it is worth, and anything that could make it wrong."""
    if not (plan.interval_s and plan.expected):
        yield next(finding.message for finding in plan.findings if finding.code == "infeasible")
        return
    yield (
        f"{_instruction(plan)} Expected goodput {goodput_range(plan)}: that share of the job's "
        "time moves training forward."
    )
    if (current := plan.candidate(plan.inputs.current_s)) and not plan.keeps_current:
        yield _against_current(current)
    if plan.last_save_s and plan.time_limit:
        yield _at_time_limit(plan, plan.time_limit, plan.last_save_s)
    findings = plan.findings
    if plan.readings:
        worst, best = plan.readings[0], plan.readings[-1]
        yield (
            f"The log can be read in more than one way, and the plan allows for each. To settle "
            f"it, give {worst.flags} if {worst.assumes}, or {best.flags} if {best.assumes}."
        )
        findings = tuple(finding for finding in findings if finding.code != "not_settled")
    if sentence := caveat(findings):
        yield sentence


def _at_time_limit(plan: Plan, limit: TimeLimit, last_save_s: float) -> str:
    if any(finding.code == "only_last_save" for finding in plan.findings):
        return (
            f"The time limit comes first, so save once, {format_duration(last_save_s)} after "
            "launch."
        )
    seen = " that the log shows" if limit.from_log else ""
    return (
        f"Save once more just before the time limit of {format_duration(limit.limit_s)}{seen}. The "
        "goodput counts the relaunches."
    )


def _instruction(plan: Plan) -> str:
    if plan.keeps_current:
        return f"Keep your interval of {_fixed_interval(plan)}."
    if not (schedule_s := plan.schedule_s):
        return f"Checkpoint every {_fixed_interval(plan)}."
    if list(schedule_s) == sorted(schedule_s):
        return (
            f"Checkpoint on the schedule below: after {format_duration(schedule_s[0])} at first, "
            "and less often as a launch proves sound."
        )
    return "Checkpoint on the schedule below: more often at the ages when jobs are interrupted."


def _against_current(current: Candidate) -> str:
    sentence = f"Your current {format_duration(current.interval_s)} gives {goodput(current)}"
    if current.rejected_by:
        return f"{sentence}, but breaks the {_limit(current)} limit."
    return f"{sentence}."


def fixed_alternative(plan: Plan) -> str:
    if not (plan.schedule_s and (fixed := plan.candidate(plan.interval_s))):
        return ""
    return f"If you can set only one interval, use {_fixed_interval(plan)}: {goodput(fixed)}."


def schedule_rows(plan: Plan) -> list[Row]:
    """Runs of similar intervals. Each run ends when the document's does, so it can be followed."""
    if not plan.schedule_s:
        return []
    alike = 1.2
    while len(stages := _stages(plan.schedule_s[:-1], alike)) >= _MOST_STAGES:
        alike *= 1.1
    rows: list[Row] = []
    age_s = plan.inputs.restore_s
    for stage in [*stages, last := [plan.schedule_s[-1]]]:
        if age_s >= (plan.time_limit.limit_s if plan.time_limit else math.inf):
            break
        mean_s, step_s = sum(stage) / len(stage), plan.inputs.step_time_s
        shown_s = mean_s if min(stage) == max(stage) else rounded(mean_s)
        rows.append(
            {
                "After launch": f"from {format_duration(age_s)}" if rows else "at first",
                "Saves": "the rest" if stage is last else str(len(stage)),
                "Interval": format_exact_duration(shown_s),
                "Steps": f"{mean_s / step_s:,.1f}".removesuffix(".0") if step_s else "",
            }
        )
        age_s += sum(stage) + len(stage) * plan.inputs.save_s
    return rows


def _stages(schedule_s: tuple[float, ...], alike: float) -> list[list[float]]:
    stages: list[list[float]] = []
    for interval_s in schedule_s:
        if not stages or not 1 / alike <= interval_s / stages[-1][0] <= alike:
            stages.append([])
        stages[-1].append(interval_s)
    return stages


def candidate_rows(plan: Plan) -> list[Row]:
    # A plan from a log tries the optimum as a person would set it.
    best = plan.candidate(rounded(plan.optimum_s or 1)) if plan.fit else None
    best = best or plan.optimum
    names = {plan.inputs.current_s: "current"}
    if best and not plan.schedule_s:
        names.setdefault(best.interval_s, "best")
    names[plan.interval_s] = "fixed" if plan.schedule_s else "adopted"
    shown: list[Candidate] = list(plan.candidates)
    if not plan.inputs.candidates_s:
        middle = plan.interval_s or plan.optimum_s or 1
        shown.sort(
            key=lambda c: (
                c.interval_s not in names,
                max(c.interval_s / middle, middle / c.interval_s),
            )
        )
        del shown[_MOST_CANDIDATES:]
    # The optimum stands beside the user's own candidates, unless one of them reads the same.
    if best and all(
        format_duration(c.interval_s) != format_duration(best.interval_s) for c in shown
    ):
        shown.append(best)
    shown.sort(key=lambda candidate: candidate.interval_s)
    rows = [
        common.outcome_row(format_duration(c.interval_s), c, names.get(c.interval_s, ""))
        for c in shown
    ]
    if plan.schedule_s and plan.expected:
        rows.append(common.outcome_row("schedule", plan.expected, "adopted"))
    return rows


def segment_row(segment: PlanSegment) -> Row:
    fixed = segment.candidate(segment.interval_s)
    remark = "infeasible" if segment.candidates else "too little exposure"
    if fixed:
        remark = "has a schedule" if segment.schedule_s else ""
    return {
        "Events": f"{segment.events:,}",
        "Mean between": common.mean_time(segment.mtbf) if segment.candidates else "",
        "95%": common.mean_time_range(segment.mtbf) if segment.candidates else "",
        "Interval": format_duration(fixed.interval_s) if fixed else "",
        "Goodput": goodput(fixed) if fixed else "",
        "": remark,
    }


def improvement_rows(plan: Plan) -> list[Row]:
    return [
        {
            "Change": _CHANGES[improvement.name],
            "Points": f"{improvement.gain * 100:.2f}",
            "GPU-hours a day": _hours(improvement.gpu_hours_per_day),
            "Node-hours a day": _hours(improvement.node_hours_per_day),
            "Assuming that": improvement.assumes,
            "To plan for it": improvement.flags,
        }
        for improvement in plan.improvements
    ]


def _hours(hours: float | None) -> str:
    return "" if hours is None else format_number(hours)


def worth(improvement: Improvement) -> str:
    """Say what a change would gain, in points and in the hours of whatever the job runs on."""
    gain = f"{_CHANGES[improvement.name]}: {common.points(improvement.gain)}"
    if improvement.gpu_hours_per_day:
        return f"{gain}, or {format_number(improvement.gpu_hours_per_day)} GPU-hours a day"
    if improvement.node_hours_per_day:
        return f"{gain}, or {format_number(improvement.node_hours_per_day)} node-hours a day"
    return gain


def _what_would_help(plan: Plan) -> str:
    if not plan.improvements:
        return ""
    lines = ["What would help most" + ("" if plan.inputs.job else " (for GPU-hours, give --gpus)")]
    for improvement in plan.improvements:
        text = f"{_CHANGES[improvement.name]}: no gain, as {improvement.assumes}."
        if improvement.flags:
            text = f"{worth(improvement)}, if {improvement.assumes}. Try: {improvement.flags}"
        lines.append(paragraph(text, "- ", "  "))
    return "\n".join(lines)
