"""Downtime, from the gap between an interrupted attempt and the same job's next one."""

import numpy as np
import polars as pl

from checkpace._core.endings import AttemptEnd, StopReason
from checkpace._core.vocabulary import DAY
from checkpace._failures.sample import Floats
from checkpace._schedulers.merge import job_columns

LONGEST_GAP_S = 14 * DAY
"""A longer gap is taken for a job id that was used again."""


def with_gaps(attempts: pl.DataFrame) -> pl.DataFrame:
    """Add `gap`, which is null unless the attempt was cut short and its job ran again."""
    gaps = pl.repeat(None, len(attempts), dtype=pl.Float32, eager=True)
    if "job" not in attempts:
        return attempts.with_columns(gap=gaps)
    job = job_columns(attempts)
    cut_short = (pl.col("ended") <= AttemptEnd.CRASH) | (pl.col("stop") != StopReason.PLAIN)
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
            gap.is_between(0, LONGEST_GAP_S),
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
