"""A review, for the terminal."""

from collections.abc import Iterator

from checkpace._core.documents.review import Loss, MedianTime, PlanCheck, Review
from checkpace._core.wording import (
    counted,
    format_duration,
    format_number,
    format_timestamp,
    listing,
)
from checkpace._report.common import percent
from checkpace._report.layout import Notes, command, notes, page, paragraph, table

PARTS: dict[Loss, str] = {
    "save_blocked": "saves, blocked",
    "save_slowdown": "saves, slowdown",
    "rework": "rework",
    "restore": "restore",
    "downtime": "downtime",
    "unaccounted": "unaccounted",
}
_LOSSES: dict[Loss, str] = PARTS | {
    "save_blocked": "time blocked by saves",
    "save_slowdown": "the slowdown from saves",
    "unaccounted": "unaccounted time",
}
_CHECKS = {
    "failure_rate": ("Failures", "the failure rate has moved"),
    "save_cost": ("Save cost", "the save cost has moved"),
    "topology": ("Topology", "the topology has changed"),
    "format": ("Format", "the checkpoint format has changed"),
}
_VERDICTS = {"holds": "Holds.", "too_early": "Too early.", "replan": "Plan again.", "no_plan": ""}


def render(review: Review) -> str:
    return page(
        paragraph(" ".join(headline(review))),
        paragraph(" ".join(verdict(review))),
        command(review.proposal.command) if review.proposal else "",
        paragraph(_afterwards(review)) if review.proposal and review.replan else "",
        table(list(part_rows(review)), left=["Part"]),
        table(list(against_the_plan(review)), left=[""]),
        notes(remarks(review)),
    )


def remarks(review: Review) -> Notes:
    return [
        *((_CHECKS[each.name][0], _check(each, review)) for each in review.checks),
        ("At risk", _at_risk(review)),
        ("Goodput", _goodput(review)),
        ("Costs", _costs(review)),
        ("Run", _run(review)),
    ]


def headline(review: Review) -> Iterator[str]:
    largest = review.largest_loss
    if review.losses_s[largest]:
        hours = review.gpu_hours_lost
        yield (
            f"The largest loss is {_LOSSES[largest]}: {percent(review.losses[largest])} of "
            f"{format_duration(review.wall_s)}"
            + (f", or {_hours(hours[largest])} GPU-hours." if hours else ".")
        )
        yield review.remedy
    expected = review.predicted and f"; the plan expects {percent(review.predicted.goodput)}"
    yield f"Goodput is {percent(review.goodput)}{expected or ''}."


def verdict(review: Review) -> Iterator[str]:
    proposal, more_s = review.proposal, review.evidence.more_exposure_s
    if review.verdict == "holds":
        yield "The plan holds."
    elif review.verdict == "too_early":
        yield "It is too early to tell whether the plan holds."
        if more_s:
            yield f"That takes about {format_duration(more_s)} more of running."
        else:
            yield "That takes more saves."
    elif review.verdict == "no_plan":
        yield "The run has no plan to be held against: give one with --plan FILE."
    else:
        moved = [_CHECKS[each.name][1] for each in review.checks if each.verdict == "replan"]
        yield f"Plan again: {listing(moved)}."
    if not proposal:
        if review.replan:
            yield "The run alone says too little for a new one, so give checkpace plan your log."
    elif proposal.interval_s and proposal.goodput is not None:
        before = review.planned_interval_s
        change = ""
        if before:
            same = format_duration(before) == format_duration(proposal.interval_s)
            change = ", as planned" if same else f", not the plan's {format_duration(before)}"
        yield (
            "On what this run has shown, save every "
            f"{format_duration(proposal.interval_s)}{change}, for a goodput of "
            f"{percent(proposal.goodput)}:"
        )
    else:
        yield "No interval is within your limits any more. This says which to raise:"


def _afterwards(review: Review) -> str:
    """Held against what came before it, the new plan would fail as the old one did."""
    last = format_timestamp(review.attempts[-1].end_s)
    return f"From then on, review with --plan new-plan.json --since {last}."


def part_rows(review: Review) -> Iterator[dict[str, str]]:
    hours = review.gpu_hours_lost

    def row(name: str, time_s: float, lost: float | None) -> dict[str, str]:
        return {
            "Part": name,
            "Time": format_duration(time_s),
            "Share": f"{time_s / review.wall_s:.2%}",
            "GPU-hours": "" if lost is None else _hours(lost),
        }

    yield row("productive", review.productive_s, None)
    for loss, name in PARTS.items():
        yield row(name, review.losses_s[loss], hours[loss] if hours else None)


def _hours(hours: float) -> str:
    return format_number(round(hours, 3))


def against_the_plan(review: Review) -> Iterator[dict[str, str]]:
    if not (expected := review.predicted):
        return
    seen = review.losses
    for name, observed, predicted in (
        ("goodput", review.goodput, expected.goodput),
        ("saves", seen["save_blocked"] + seen["save_slowdown"], expected.save_loss),
        ("rework", seen["rework"], expected.rework_loss),
        ("restore and downtime", seen["restore"] + seen["downtime"], expected.restart_loss),
    ):
        yield {"": name, "Observed": f"{observed:.2%}", "Predicted": f"{predicted:.2%}"}


def _check(check: PlanCheck, review: Review) -> Iterator[str]:
    yield from filter(None, (_VERDICTS[check.verdict], check.detail))
    if check.name == "failure_rate" and (rate := review.evidence.observed).exposure_s:
        if rate.mtbf_s and rate.high_s:
            yield (
                f"In all, one every {format_duration(rate.mtbf_s)} "
                f"(95%: {format_duration(rate.low_s or 0)} to {format_duration(rate.high_s)})."
            )
        else:
            yield f"The mean time between them is over {format_duration(rate.low_s or 0)} (95%)."


def _at_risk(review: Review) -> Iterator[str]:
    risk, last = review.at_risk, review.attempts[-1]
    if last.ended == "finished":
        yield "Nothing: the run has finished."
        return
    steps = f" (about {counted(risk.steps, 'step')})" if risk.steps is not None else ""
    if last.ended == "running":
        yield f"{format_duration(risk.work_s)} of work{steps} is not saved yet."
        yield f"That holds if it still runs: its last record is of {format_timestamp(last.end_s)}."
    else:
        left = f"{format_duration(risk.work_s)} of work{steps}" if risk.work_s else "nothing"
        yield (
            f"The last attempt is over, as of {format_timestamp(risk.seen_at_s)}, and left {left} "
            "unsaved."
        )
    if risk.durable_at_s:
        step = f", of step {risk.durable_step:,}," if risk.durable_step else ""
        yield f"The last durable save{step} was at {format_timestamp(risk.durable_at_s)}."
    else:
        yield "No save is known to be durable."


def _goodput(review: Review) -> Iterator[str]:
    between = "allocations" if review.inputs.scheduler_log else "attempts"
    yield (
        f"The ETTR is {percent(review.goodput)} with the {format_duration(review.queue_s)} between "
        f"{between}, and {percent(review.goodput_without_queue)} without."
    )
    if review.interruptions:
        yield "Work after an attempt's last record cannot be seen, and counts as downtime."
    if hours := review.gpu_hours_lost:
        yield f"{_hours(sum(hours.values()))} GPU-hours were lost."
    if review.mfu is not None and review.mfu_overall is not None:
        yield (
            f"The MFU is {percent(review.mfu)} in productive time, and "
            f"{percent(review.mfu_overall)} overall."
        )


def _costs(review: Review) -> Iterator[str]:
    costs = review.costs
    found: dict[str, MedianTime | None] = {
        "interval": costs.interval,
        "save": costs.save,
        "lag": costs.lag,
        "restore": costs.restore,
    }
    parts = [
        f"{name} {format_duration(each.median_s)}{_range(each)}"
        for name, each in found.items()
        if each and each.median_s
    ]
    if parts:
        yield f"Medians: {', '.join(parts)}."
    if costs.downtime_s:
        yield f"The mean downtime is {format_duration(costs.downtime_s)}."


def _range(measured: MedianTime) -> str:
    if measured.low_s is None or measured.high_s is None:
        return f" (of {measured.count})"
    low, high = format_duration(measured.low_s), format_duration(measured.high_s)
    return f" (95%: {low} to {high})" if low != high else ""


def _run(review: Review) -> Iterator[str]:
    causes = [f"{count:,} {cause}" for cause, count in review.causes.items() if count]
    yield (
        f"{review.run}: {counted(len(review.attempts), 'attempt')} from "
        f"{format_timestamp(review.attempts[0].start_s)}, with "
        f"{counted(review.interruptions, 'interruption')}"
        + (f" ({', '.join(causes)})." if causes else ".")
    )
    if notices := review.notices:
        yield (
            f"{notices.saved:,} of {counted(notices.sent, 'notice')} ended in a durable save "
            f"(95%: {notices.low:.0%} to {notices.high:.0%})."
        )
