"""Short ways to make logs and to look at what was read."""

import numpy as np
import polars as pl

from benchmarks.synthetic import EPOCH
from checkpace._api.options import read_log_options
from checkpace._core.documents.logs import LogInputs
from checkpace._core.endings import AttemptEnd
from checkpace._schedulers.read import read_history


def read(*paths, **options):
    history = read_history(LogInputs(**read_log_options(LogInputs, paths, options)))
    rows = history.rows
    assert rows.read == rows.used + sum(rows.left_out.values())
    return history


def attempts(*paths, **options):
    """(end, duration, GPUs, nodes) of each attempt, in a fixed order."""
    table = read(*paths, **options).attempts.select("ended", "duration", "gpus", "nodes")
    return sorted(((AttemptEnd(end).name.lower(), *rest) for end, *rest in table.rows()), key=str)


def codes(document):
    return {finding.code for finding in document.findings}


def message(document, code):
    return next(finding.message for finding in document.findings if finding.code == code)


def lives(seconds, limit=np.inf, state="preempted"):
    """One node's attempts, one after another. Any that would outlive `limit` is cancelled then."""
    duration = np.ceil(np.minimum(seconds, limit))
    return pl.DataFrame(
        {
            "start": EPOCH + np.cumsum(duration) - duration,
            "duration": duration.astype(int),
            "nodes": 1,
            "state": np.where(np.asarray(seconds) < limit, state, "cancelled"),
        }
    ).with_columns(pl.col("start").cast(int))


def spread(mean_s, count, seed=0):
    """Exponential lives at evenly spaced quantiles, so that their mean is right, in any order."""
    quantiles = -np.log1p(-(np.arange(count) + 0.5) / count)
    return np.random.default_rng(seed).permutation(quantiles * mean_s / quantiles.mean())


def chain(seconds, states="NODE_FAIL", wait_s=300, start=EPOCH, **columns):
    """One 256-GPU job's attempts as sacct lists them, each launched `wait_s` after the last."""
    duration = np.ceil(seconds).astype(int)
    starts = start + np.cumsum(duration + wait_s) - duration - wait_s
    table = {"JobID": 1, "State": states, "Start": starts, "ElapsedRaw": duration}
    return pl.DataFrame(table | {"AllocTRES": "gres/gpu=256,node=32"} | columns).with_columns(
        pl.col("JobID").cast(int)
    )
