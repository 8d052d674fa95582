"""The attempts that stand for a job in a replay."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from checkpace._core.documents.logs import LogInputs
from checkpace._core.errors import InputError
from checkpace._core.findings import Finding
from checkpace._core.wording import counted, job_size
from checkpace._failures.downtime import with_gaps
from checkpace._failures.events import interrupted
from checkpace._failures.fleet_jobs import as_jobs
from checkpace._failures.sample import Floats
from checkpace._failures.subject import Subject
from checkpace._history.history import History

_SIMILAR = 2.0


@dataclass(frozen=True)
class Lives:
    length_s: Floats
    interrupted: NDArray[np.bool_]
    downtime_s: float | None
    findings: tuple[Finding, ...]


def lives(history: History, inputs: LogInputs) -> Lives:
    """In order of time. With a job, only the attempts of about its size."""
    subject = Subject(history, inputs)
    subject.require_job_size()
    attempts, findings = with_gaps(history.attempts), []
    if history.fleet:
        nodes = inputs.nodes or -(-(inputs.gpus or 0) // (inputs.gpus_per_node or 1))
        if nodes > history.fleet.nodes:
            raise InputError("The job is larger than --fleet, so no attempt is like it. Lower it.")
        attempts = as_jobs(attempts, history.fleet, nodes or history.fleet.nodes)
    elif inputs.job:
        size, unit = inputs.job
        attempts = attempts.filter(pl.col(unit).is_between(size / _SIMILAR, size * _SIMILAR))
        near = f"within a factor of {_SIMILAR:g} of {job_size(size, unit)}"
        if attempts.is_empty():
            raise InputError(
                f"No attempt in the log is {near}, and a replay cannot extrapolate. "
                f"Give a size that it has with --{unit}."
            )
        if len(attempts) < len(history.attempts):
            message = (
                f"Only {len(attempts):,} of {counted(len(history.attempts), 'attempt')} were "
                f"replayed: those {near}. Others fail at other rates. To choose others: --{unit}"
            )
            findings.append(Finding(code="similar_sizes_only", message=message))
    elif (sample := subject.samples.get(subject.unit)) and sample.sizes[
        -1
    ] > _SIMILAR**2 * sample.sizes[0]:
        message = (
            f"The attempts ran on {sample.sizes[0]:g} to {job_size(sample.sizes[-1], sample.unit)}"
            f", so this replay describes no one job. To choose a size: --{sample.unit}"
        )
        findings.append(Finding(code="mixed_sizes", message=message))
    if not history.fleet:
        attempts = attempts.sort("start", maintain_order=True)
    ended = [interrupted(attempts, cause, subject.burn_in_s) for cause in inputs.causes]
    # What ran before --since is not replayed, so such an attempt counts as launched then.
    length = attempts["duration"] - attempts.get_column("entry", default=pl.Series([0.0]))
    if not length.sum():
        raise InputError("The attempts took no time, so there is nothing to replay. Export more.")
    gap = attempts["gap"].cast(float).mean() if "gap" in attempts else None
    return Lives(
        length.to_numpy(),
        np.logical_or.reduce(ended),
        gap if isinstance(gap, float) else None,
        tuple(findings),
    )
