"""Measure how jobs are relaunched: the downtime after an interruption, and the time limit."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from checkpace._core.endings import AttemptEnd, StopReason
from checkpace._core.vocabulary import DAY, MINUTE
from checkpace._failures.sample import Floats
from checkpace._schedulers.merge import job_columns

LIMIT_SLACK = 0.03
"""A job stops a little before its limit, and Slurm ends one a little after: by up to this share."""
_LONGEST_GAP_S = 14 * DAY
"""A longer gap is taken for a job id that was used again."""
_FEWEST_TIMEOUTS = 3
_FEWEST_OF_ONE_LENGTH = 5
_SHARE_OF_TIME = 0.25
_SHORTEST_LIMIT_S = 15 * MINUTE


def with_gaps(attempts: pl.DataFrame) -> pl.DataFrame:
    """Add the column `gap`: the time until the job ran again, if the attempt was cut short."""
    gaps = pl.repeat(None, len(attempts), dtype=pl.Float32, eager=True)
    if "job" not in attempts:
        return attempts.with_columns(gap=gaps)
    job = job_columns(attempts)
    cut_short = (pl.col("ended") <= AttemptEnd.CRASH) | (pl.col("stop") != StopReason.PLAIN)
    # Only the jobs that were ever cut short are sorted, as most of a large log's never are.
    jobs = attempts["job"].filter(attempts.select(cut_short).to_series()).drop_nulls()
    rows = attempts["job"].is_in(jobs.implode()).arg_true()
    needed = [*job, "ended", "stop", "start", "end"]
    gap = pl.col("start").shift(-1) - pl.col("end")
    found = (
        pl.DataFrame(
            [rows.alias("row"), *(attempts[name].gather(rows).to_physical() for name in needed)]
        )
        .sort(*job, "start")
        .with_columns(gap=gap.cast(pl.Float32))
        .filter(
            cut_short,
            gap.is_between(0, _LONGEST_GAP_S),
            *(pl.col(name).eq_missing(pl.col(name).shift(-1)) for name in job),
        )
        .sort("row")
    )
    return attempts.with_columns(gap=gaps.scatter(found["row"], found["gap"])).drop("job")


def downtimes(attempts: pl.DataFrame) -> Floats:
    """Give the known gaps that follow an interruption."""
    if attempts["gap"].null_count() == len(attempts):
        return np.empty(0)
    gaps = attempts["gap"].filter(attempts["ended"] <= AttemptEnd.CRASH)
    return np.asarray(gaps.drop_nulls().to_numpy(), float)


@dataclass(frozen=True)
class LoggedLimit:
    """A time limit that a log shows."""

    limit_s: float
    reached: NDArray[np.bool_]
    """Which attempts ended at a limit."""
    wait_s: float | None
    """The time from the limit until the next launch."""


def find_time_limit(attempts: pl.DataFrame) -> LoggedLimit | None:
    """Find a limit at which much of these attempts' time ends.

    TIMEOUT says so. A job that stops itself in time is REQUEUED, COMPLETED or CANCELLED instead,
    and then the limit shows only as many attempts of one length.
    """
    ages, stop = attempts["duration"].to_numpy(), attempts["stop"].to_numpy()
    reached = np.zeros(len(ages), bool)
    timeouts = stop == StopReason.TIMEOUT
    if timeouts.sum() >= _FEWEST_TIMEOUTS:
        reached |= timeouts
    requeued = _of_one_length(ages, stop == StopReason.REQUEUED)
    if requeued.sum() >= _FEWEST_OF_ONE_LENGTH:
        reached |= requeued
    ended = attempts["ended"].to_numpy()
    planned = (ended == AttemptEnd.COMPLETED) | (ended == AttemptEnd.CENSORED)
    stopped = _of_one_length(ages, planned & (stop == StopReason.PLAIN))
    # Jobs that merely have the same work to do are alike too, so this takes more evidence.
    is_usual = stopped.sum() >= max(_FEWEST_OF_ONE_LENGTH, len(ages) / 2)
    if is_usual and ages.max() <= (1 + LIMIT_SLACK) * ages[stopped].max():
        reached |= stopped
    if not reached.any() or ages[reached].sum() < _SHARE_OF_TIME * ages.sum():
        return None
    limit_s = _median_by_time(ages[reached])
    if limit_s < _SHORTEST_LIMIT_S:
        return None
    return LoggedLimit(limit_s, reached, _wait_after_limit(attempts, reached))


def _median_by_time(ages: Floats) -> float:
    """Find the length below which attempts make up half of the total time."""
    ordered = np.sort(ages)
    time = np.cumsum(ordered)
    return float(ordered[time.searchsorted(time[-1] / 2)])


def _of_one_length(ages: Floats, among: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Pick out the attempts that share one length, if they hold half of the time of `among`."""
    if not among.any():
        return among
    usual_s = _median_by_time(ages[among])
    alike = among & (np.abs(ages - usual_s) <= LIMIT_SLACK * usual_s)
    if 2 * ages[alike].sum() < ages[among].sum():
        return np.zeros(len(ages), bool)
    return np.asarray(alike)


def _wait_after_limit(attempts: pl.DataFrame, reached: NDArray[np.bool_]) -> float | None:
    """Measure the time from a limit until the same work ran again."""
    gaps = attempts["gap"].to_numpy()[reached]
    if not np.isnan(gaps).all():
        return float(np.nanmean(gaps))
    # A job that is submitted again gets a new id, so its next attempt has to be guessed.
    owners = [name for name in ("user", "name") if name in attempts]
    rows = attempts.select("start", "end", *owners, reached=pl.Series(reached)).sort("start")
    gap = pl.col("start").shift(-1) - pl.col("end")
    one_at_a_time = rows.select((gap < -MINUTE).mean() < 0.1).item()
    if not one_at_a_time:
        if not owners:
            return None
        gap = gap.over(owners)
    # Take the median, because a guess now and then joins two runs that are weeks apart.
    wait = gap.filter(pl.col("reached") & gap.is_between(0, _LONGEST_GAP_S)).median()
    wait_s: float | None = rows.select(wait).item()
    return wait_s
