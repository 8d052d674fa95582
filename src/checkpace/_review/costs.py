"""What saves, restores and relaunches cost in a run."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile
from statistics import fmean, median

from checkpace._core.documents.review import MedianTime, RunCosts
from checkpace._core.findings import Finding
from checkpace._core.samples import Z_95
from checkpace._core.vocabulary import DAY
from checkpace._review.accounting import Spent
from checkpace._runlogs import windows
from checkpace._runlogs.timeline import RunSave, Timeline

ENOUGH_SAVES = 10


def _latest_alike(spent: Sequence[Spent]) -> list[Spent]:
    """The last attempts that trained, back to a change of topology or format."""
    trained = [each for each in spent if len(each.attempt.times)]
    known: dict[int, object] = {}

    def is_alike(each: Spent) -> bool:
        attempt = each.attempt
        facts = enumerate((attempt.ranks, attempt.gpus, attempt.layout, attempt.format))
        return all(known.setdefault(at, fact) == fact for at, fact in facts if fact is not None)

    return list(takewhile(is_alike, reversed(trained)))[::-1]


def measure(spent: Sequence[Spent], *, has_steps: bool) -> RunCosts:
    alike = _latest_alike(spent)
    saves = _recent_saves(alike)
    launched = [each for each in alike if each.attempt.launch_seen]
    resumed = [each for each in launched if each.attempt.restored] or launched
    downtimes_s = [
        before.losses_s["downtime"] - before.wait_s * (not before.attempt.after_missing) + e.wait_s
        for before, e in pairwise(spent)
        if before.attempt.cause and not e.attempt.after_missing
    ]
    intervals_s = [value for each in alike[-50:] for value in each.intervals_s[-50:].tolist()]
    return RunCosts(
        save=_measured([each.added_s or each.blocked_s or 0 for each in saves]),
        lag=_measured([each.lag_s for each in saves if each.lag_s is not None]),
        restore=_measured([each.losses_s["restore"] for each in resumed]),
        interval=_measured(intervals_s[-50:]),
        downtime_s=max(fmean(downtimes_s), 0) if downtimes_s else None,
        step_s=(alike[-1].attempt.step_s or None) if alike and has_steps else None,
        bytes=next((each.bytes for each in saves if each.bytes), None),
    )


def _recent_saves(spent: Sequence[Spent]) -> list[RunSave]:
    """Newest first. A day's, so that one night of slow storage is not their median."""
    whole: list[RunSave] = []
    partial: list[RunSave] = []
    for attempt in (each.attempt for each in reversed(spent)):
        for save in reversed(attempt.saves):
            age_s = spent[-1].attempt.end_s - attempt.times[save.mark]
            if len(whole) >= ENOUGH_SAVES and age_s > DAY:
                return whole
            # With no step after it, an asynchronous save shows no slowdown.
            is_cut = save.asynchronous and windows.is_final(attempt, save)
            if save.added_s is not None and not is_cut:
                whole.append(save)
            elif save.blocked_s is not None:
                partial.append(save)
    return whole or partial


def _measured(values: Sequence[float]) -> MedianTime | None:
    if not (count := len(values)):
        return None
    ordered = sorted(values)
    rank = round(count / 2 - Z_95 * math.sqrt(count) / 2 - 0.25) if count > 5 else 0
    rank = max(rank, count > 5)
    low_s, high_s = (ordered[rank - 1], ordered[-rank]) if rank else (None, None)
    return MedianTime(median_s=median(ordered), low_s=low_s, high_s=high_s, count=count)


def doubts(timeline: Timeline) -> Iterator[Finding]:
    """What the record cannot show about its costs."""
    attempts = timeline.attempts
    saves = [save for each in attempts for save in each.saves]
    background = [each for each in saves if each.asynchronous]
    if not any(each.durable_s is not None for each in background) and (
        background or (timeline.hints_at_background and saves)
    ):
        yield Finding(
            code="durability_not_seen",
            message=f"{timeline.name} shows a save that may be asynchronous, but not when it "
            "became durable. Its lag counts as none and its slowdown may be missed, so a plan "
            "would expect too much. Log the write's end for --saved, or give a plan --lag.",
        )
    if not saves and timeline.source != "ledger":
        yield Finding(
            code="saves_not_seen",
            message=f"{timeline.name} shows no save, so their cost is hidden in the other parts, "
            "and the work at risk is not known. Give the line that follows each: --saved REGEX",
        )
    elif timeline.source != "ledger" and all(each.blocked_s is None for each in saves):
        yield Finding(
            code="saves_not_timed",
            message=f"{timeline.name} does not show how long a save takes, so that time counts as "
            "productive, and the goodput is an upper bound. Record when each save begins too.",
        )
    if timeline.source != "ledger" and any(
        len(each.times) and not each.launch_seen for each in attempts[1:]
    ):
        yield Finding(
            code="launch_not_seen",
            message=f"{timeline.name} does not show when each attempt was launched, so its restore "
            "counts as downtime. Log a line with the time at start-up, or give --scheduler-log.",
        )
