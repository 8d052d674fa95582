"""The attempts that jobs of one size would have had on a fleet with a log of faults."""

import numpy as np
import polars as pl

from checkpace._core.endings import AttemptEnd
from checkpace._failures.events import TOGETHER_S
from checkpace._schedulers.history import Fleet


def as_jobs(spells: pl.DataFrame, fleet: Fleet, nodes: int) -> pl.DataFrame:
    """Fill the fleet with jobs that restart at once, and deal each fault to one of them.

    Faults are dealt at random, not by node, as a job does not get its failed node back. Each job
    but the first enters the period at a random moment and wraps around, so that a bad week does
    not pass for a bad age. A job on the whole fleet sees exactly the gaps between its faults.
    """
    nodes = min(nodes, fleet.nodes)
    jobs, period = fleet.nodes // nodes, fleet.until_s - fleet.since_s
    random = np.random.default_rng(0)
    faults = spells.filter(pl.col("ended") <= AttemptEnd.CRASH).sort("end", "ended")
    # Faults beyond the last whole job fall on idle nodes.
    job = random.integers(fleet.nodes, size=len(faults)) // nodes
    phase = np.r_[0, random.random(jobs) * period]
    time = faults["end"].to_numpy() - fleet.since_s + phase[job]
    hits = pl.DataFrame(
        {"job": job, "end": np.where(time > period, time - period, time), "ended": faults["ended"]}
    )
    gap = pl.col("end").diff().over("job")
    hits = hits.filter(job < jobs).sort("job", "end").filter((gap > TOGETHER_S).fill_null(True))
    closes = pl.DataFrame({"job": np.arange(jobs)}).with_columns(
        end=pl.lit(period, pl.Float64), ended=pl.lit(AttemptEnd.CENSORED, pl.UInt8)
    )
    return (
        pl.concat([hits, closes])
        .sort("job", "end", "ended")
        .select(
            "ended",
            duration=gap.fill_null(pl.col("end")),
            start=pl.lit(None, pl.Float64),
            end=pl.lit(None, pl.Float64),
            nodes=pl.lit(nodes, pl.Float32),
            gpus=pl.lit(None, pl.Float32),
        )
    )
