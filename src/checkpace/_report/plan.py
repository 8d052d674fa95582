"""A plan, for the terminal: the decision, the candidates, and then the notes."""

import math
from collections.abc import Iterator

from checkpace._core.documents.plan import Candidate, Outcome, Plan, PlanSegment
from checkpace._core.wording import counted, exact_span, listing, span
from checkpace._report import common
from checkpace._report.layout import Row, notes, page, paragraph, table
from checkpace._report.plan_notes import plan_notes

_MOST_CANDIDATES = 6
_MOST_STAGES = 8
_OF_A_BAD_LOG = ("filtered_by_state", "doubtful_durations", "dates_only", "size_unknown")


def render(plan: Plan) -> str:
    return page(
        "\n".join(map(paragraph, headline(plan))),
        table(schedule_rows(plan), left=["After launch"]),
        table(candidate_rows(plan), left=[""]),
        notes(plan_notes(plan)),
        common.segment_table(segment_row, plan.segments),
        paragraph(common.ABOUT_SEGMENTS) if plan.segments else "",
    )


def goodput(outcome: Outcome) -> str:
    return common.percent(max(1 - outcome.total_loss, 0))


def _limit(outcome: Outcome) -> str:
    return outcome.rejected_by[0].replace("_", " ")


def is_provisional(plan: Plan) -> bool:
    return any(each.code in ("few_events", "no_events") for each in plan.findings)


def doubt(plan: Plan) -> str:
    """The findings come last, where one that voids the answer would be missed."""
    codes = dict.fromkeys(each.code for each in plan.findings if each.code in _OF_A_BAD_LOG)
    return f"Provisional: the log may give a wrong rate. See {listing(codes)}." if codes else ""


def headline(plan: Plan) -> Iterator[str]:
    if plan.fit and is_provisional(plan):
        incidents = counted(plan.fit.incidents, "incident")
        yield f"Provisional: the log has {incidents}, too few to rely on."
    adopted, current = plan.candidate(plan.interval_s), plan.candidate(plan.inputs.current_s)
    if not (adopted and plan.expected):
        yield next(each.message for each in plan.findings if each.code == "infeasible")
        return
    on_an_edge = any(each.code == "near_a_cliff" for each in plan.findings) or (
        plan.optimum and plan.optimum.rejected_by
    )
    spelled = exact_span if on_an_edge else span
    every = spelled(adopted.interval_s)
    every += f" ({counted(plan.interval_steps, 'step')})" if plan.interval_steps else ""
    expected = f"Expected goodput {goodput(plan.expected)}"
    if current and not plan.keeps_current:
        expected += f"; your current {span(current.interval_s)} gives {goodput(current)}"
        expected += f" but breaks the {_limit(current)} limit" if current.rejected_by else ""
    if plan.schedule_s:
        yield f"Checkpoint on the schedule below. {expected}."
        yield f"For one fixed interval, use {every}, which gives {goodput(adopted)}."
    elif plan.keeps_current:
        yield f"Keep your interval of {every}. {expected}."
    else:
        yield f"Checkpoint every {every}. {expected}."
    if plan.last_save_s and any(each.code == "only_last_save" for each in plan.findings):
        yield f"The time limit comes first, so save once, {span(plan.last_save_s)} after launch."
    yield from filter(None, [doubt(plan)])
    best = f"The best {'fixed ' * bool(plan.schedule_s)}interval is {spelled(plan.optimum_s or 0)}"
    if plan.optimum and plan.optimum.rejected_by:
        yield f"{best}, but the {_limit(plan.optimum)} limit rules it out."
    elif plan.inputs.tolerance and plan.tolerance_from_s:
        upper = f"to {span(plan.tolerance_to_s)}" if plan.tolerance_to_s else "up"
        yield (
            f"{best}, and anything from {span(plan.tolerance_from_s)} {upper} is within "
            f"{common.tolerance(plan.inputs.tolerance)} of it."
        )
    if plan.fit and plan.sensitivity and (robust_s := plan.sensitivity.robust_interval_s):
        yield f"To be safe at both ends of the failure rate's 95% interval, use {span(robust_s)}."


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
        if age_s >= (plan.inputs.time_limit_s or math.inf):
            break
        mean_s, step_s = sum(stage) / len(stage), plan.inputs.step_time_s
        rows.append(
            {
                "After launch": f"from {span(age_s)}" if rows else "at first",
                "Saves": "the rest" if stage is last else str(len(stage)),
                "Interval": exact_span(mean_s),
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
    names = {plan.optimum_s: "best", plan.inputs.current_s: "current"}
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
    if plan.optimum and all(span(c.interval_s) != span(plan.optimum.interval_s) for c in shown):
        shown.append(plan.optimum)
    shown.sort(key=lambda each: each.interval_s)
    rows = [common.outcome_row(span(c.interval_s), c, names.get(c.interval_s, "")) for c in shown]
    if plan.schedule_s and plan.expected:
        rows.append(common.outcome_row("schedule", plan.expected, "adopted"))
    return rows


def segment_row(segment: PlanSegment) -> Row:
    adopted = segment.candidate(segment.interval_s)
    why_not = "infeasible" if segment.candidates else "too little exposure"
    return {
        "Events": f"{segment.events:,}",
        "Mean between": common.mean_time(segment.mtbf) if segment.candidates else "",
        "95%": common.mean_time_range(segment.mtbf) if segment.candidates else "",
        "Interval": span(adopted.interval_s) if adopted else "",
        "Goodput": goodput(adopted) if adopted else "",
        "": ("has a schedule" if segment.schedule_s else "") if adopted else why_not,
    }
