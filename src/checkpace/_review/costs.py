"""Measure what saves, restores and relaunches cost in a run."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean, median

from checkpace._core.documents.review import MedianTime, RunCosts
from checkpace._core.findings import Finding
from checkpace._core.samples import Z_95
from checkpace._core.vocabulary import DAY
from checkpace._review.accounting import TimeAccount
from checkpace._runlogs import windows
from checkpace._runlogs.timeline import RunSave, Timeline

ENOUGH_SAVES = 10
_MOST_INTERVALS = 50


def measure(accounts: Sequence[TimeAccount], *, has_steps: bool) -> RunCosts:
    """Measure the costs of the run as it is now, with its latest topology and format."""
    latest = _since_last_change(accounts)
    saves = _recent_saves(latest)
    launched = [account for account in latest if account.attempt.launch_seen]
    resumed = [account for account in launched if account.attempt.restored] or launched
    # A downtime begins at the end of one attempt's account, and ends in the next one's.
    downtimes_s = [
        before.losses_s["downtime"] - before.downtime_before_s + after.wait_s
        for before, after in pairwise(accounts)
        if before.attempt.cause and not after.attempt.after_missing
    ]
    intervals_s = []
    for account in latest[-_MOST_INTERVALS:]:
        intervals_s += account.intervals_s[-_MOST_INTERVALS:].tolist()
    return RunCosts(
        save=_median([save.added_s or save.blocked_s or 0 for save in saves]),
        lag=_median([save.lag_s for save in saves if save.lag_s is not None]),
        restore=_median([account.losses_s["restore"] for account in resumed]),
        interval=_median(intervals_s[-_MOST_INTERVALS:]),
        downtime_s=max(fmean(downtimes_s), 0) if downtimes_s else None,
        step_s=(latest[-1].attempt.step_s or None) if latest and has_steps else None,
        bytes=next((save.bytes for save in saves if save.bytes), None),
    )


def _since_last_change(accounts: Sequence[TimeAccount]) -> list[TimeAccount]:
    """Return the last attempts that trained, back to a change of topology or format."""
    latest_setup: dict[str, object] = {}
    alike: list[TimeAccount] = []
    for account in reversed(accounts):
        if not len(account.attempt.times):
            continue
        for name in ("ranks", "gpus", "layout", "format"):
            value = getattr(account.attempt, name)
            if value is not None and latest_setup.setdefault(name, value) != value:
                return alike[::-1]
        alike.append(account)
    return alike[::-1]


def _recent_saves(accounts: Sequence[TimeAccount]) -> list[RunSave]:
    """Return the last day's saves, newest first, and older ones until there are enough.

    A whole day is taken so that one night of slow storage cannot be the median.
    """
    fully_timed: list[RunSave] = []
    partly_timed: list[RunSave] = []
    for account in reversed(accounts):
        attempt = account.attempt
        for save in reversed(attempt.saves):
            age_s = accounts[-1].attempt.end_s - attempt.times[save.mark]
            if len(fully_timed) >= ENOUGH_SAVES and age_s > DAY:
                return fully_timed
            # With no step after it, an asynchronous save shows no slowdown.
            hides_slowdown = save.asynchronous and windows.is_final(attempt, save)
            if save.added_s is not None and not hides_slowdown:
                fully_timed.append(save)
            elif save.blocked_s is not None:
                partly_timed.append(save)
    return fully_timed or partly_timed


def _median(times_s: Sequence[float]) -> MedianTime | None:
    """Return the median, with the sign test's 95% interval if there are at least six times."""
    count = len(times_s)
    if not count:
        return None
    ordered = sorted(times_s)
    low_s = high_s = None
    if count > 5:
        rank = max(round(count / 2 - Z_95 * math.sqrt(count) / 2 - 0.25), 1)
        low_s, high_s = ordered[rank - 1], ordered[-rank]
    return MedianTime(median_s=median(ordered), low_s=low_s, high_s=high_s, count=count)


def doubts(timeline: Timeline) -> Iterator[Finding]:
    """Yield a finding for each cost that the run's record cannot show."""
    attempts = timeline.attempts
    saves = [save for attempt in attempts for save in attempt.saves]
    background = [save for save in saves if save.asynchronous]
    if not any(save.durable_s is not None for save in background) and (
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
    elif timeline.source != "ledger" and all(save.blocked_s is None for save in saves):
        yield Finding(
            code="saves_not_timed",
            message=f"{timeline.name} does not show how long a save takes, so that time counts as "
            "productive, and the goodput is an upper bound. Record when each save begins too.",
        )
    if timeline.source != "ledger" and any(
        len(attempt.times) and not attempt.launch_seen for attempt in attempts[1:]
    ):
        yield Finding(
            code="launch_not_seen",
            message=f"{timeline.name} does not show when each attempt was launched, so its restore "
            "counts as downtime. Log a line with the time at start-up, or give --scheduler-log.",
        )
