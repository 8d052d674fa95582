"""The time limit that a log shows, and the wait that follows it."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from checkpace._core.endings import AttemptEnd, StopReason
from checkpace._core.vocabulary import MINUTE
from checkpace._failures.downtime import LONGEST_GAP_S
from checkpace._failures.sample import Floats

NEAR = 0.03
"""A job stops a little before its limit, and Slurm ends one a little after."""
_FEWEST_TIMEOUTS = 3
_FEWEST_ALIKE = 5
_SHARE_OF_TIME = 0.25
_SHORTEST_LIMIT_S = 15 * MINUTE


@dataclass(frozen=True)
class LoggedLimit:
    limit_s: float
    reached: NDArray[np.bool_]
    """Which attempts ended at a limit."""
    wait_s: float | None


def find_limit(attempts: pl.DataFrame) -> LoggedLimit | None:
    """Find a limit at which much of these attempts' time ends.

    TIMEOUT says so. A job that stops itself in time is REQUEUED, COMPLETED or CANCELLED instead,
    and then the limit shows only as many attempts of one length.
    """
    ages, stop = attempts["duration"].to_numpy(), attempts["stop"].to_numpy()
    reached = stop == StopReason.TIMEOUT
    if reached.sum() < _FEWEST_TIMEOUTS:
        reached = np.zeros(len(ages), bool)
    requeued = _of_one_length(ages, stop == StopReason.REQUEUED)
    if requeued.sum() >= _FEWEST_ALIKE:
        reached |= requeued
    ended = attempts["ended"].to_numpy()
    planned = (
        (stop == StopReason.PLAIN)
        & (ended >= AttemptEnd.COMPLETED)
        & (ended <= AttemptEnd.CENSORED)
    )
    stopped = _of_one_length(ages, planned)
    # Jobs that merely have the same work to do are alike too, so this takes more evidence.
    is_usual = stopped.sum() >= max(_FEWEST_ALIKE, len(ages) / 2)
    if is_usual and ages.max() <= (1 + NEAR) * ages[stopped].max():
        reached |= stopped
    if not reached.any() or ages[reached].sum() < _SHARE_OF_TIME * ages.sum():
        return None
    limit_s = _median_by_time(ages[reached])
    if limit_s < _SHORTEST_LIMIT_S:
        return None
    return LoggedLimit(limit_s, reached, _wait(attempts, reached))


def _median_by_time(ages: Floats) -> float:
    ordered = np.sort(ages)
    time = np.cumsum(ordered)
    return float(ordered[time.searchsorted(time[-1] / 2)])


def _of_one_length(ages: Floats, among: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Pick out the attempts that share one length, if they hold half of the time of `among`."""
    if not among.any():
        return among
    usual_s = _median_by_time(ages[among])
    alike = among & (np.abs(ages - usual_s) <= NEAR * usual_s)
    if 2 * ages[alike].sum() < ages[among].sum():
        return np.zeros(len(ages), bool)
    return np.asarray(alike)


def _wait(attempts: pl.DataFrame, reached: NDArray[np.bool_]) -> float | None:
    """Measure the time from a limit until the same work ran again."""
    requeued = attempts["gap"].to_numpy()[reached]
    if not np.isnan(requeued).all():
        return float(np.nanmean(requeued))
    # A job that is submitted again gets a new id, so its next attempt has to be guessed.
    owners = [name for name in ("user", "name") if name in attempts]
    rows = attempts.select("start", "end", *owners, reached=pl.Series(reached)).sort("start")
    gap = pl.col("start").shift(-1) - pl.col("end")
    one_at_a_time = rows.select((gap < -MINUTE).mean() < 0.1).item()
    if not one_at_a_time:
        if not owners:
            return None
        gap = gap.over(owners)
    # The median, because a guess now and then joins two runs that are weeks apart.
    wait = gap.filter(pl.col("reached") & gap.is_between(0, LONGEST_GAP_S)).median()
    found: float | None = rows.select(wait).item()
    return found
