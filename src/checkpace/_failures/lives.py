"""The attempts that stand for a job, in a replay and in a plan."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from checkpace._core.endings import AttemptEnd
from checkpace._core.errors import InputError
from checkpace._core.findings import Finding
from checkpace._core.vocabulary import SizeUnit
from checkpace._core.wording import counted, format_job_size
from checkpace._failures.downtime import downtimes
from checkpace._failures.events import interrupted
from checkpace._failures.fleet_jobs import as_jobs
from checkpace._failures.sample import Floats
from checkpace._failures.subject import Subject
from checkpace._failures.time_limit import NEAR, find_limit

SIMILAR = 2.0
_SAME = 1.4

Job = tuple[int, SizeUnit]


@dataclass(frozen=True)
class Lives:
    """Attempts in order of time. Each was seen from the age `entry_s` until the age `exit_s`."""

    entry_s: Floats
    exit_s: Floats
    interrupted: NDArray[np.bool_]
    running: NDArray[np.bool_]
    at_limit: NDArray[np.bool_]
    """Which ended at a time limit, and were then launched again."""
    size_ratio: Floats
    """Each one's size over the job's."""
    limit_s: float | None = None
    wait_s: float | None = None
    """From the time limit until the next launch."""
    downtime_s: float | None = None

    def __len__(self) -> int:
        return len(self.exit_s)

    @property
    def length_s(self) -> Floats:
        """What ran before the log opens is not replayed, so it counts as launched then."""
        return self.exit_s - self.entry_s

    @property
    def same_size(self) -> Self:
        """Those of the job's own size, and not only of one near it."""
        return self.only((self.size_ratio >= 1 / _SAME) & (self.size_ratio <= _SAME))

    def only(self, rows: NDArray[np.bool_] | NDArray[np.intp]) -> Self:
        return replace(
            self,
            entry_s=self.entry_s[rows],
            exit_s=self.exit_s[rows],
            interrupted=self.interrupted[rows],
            running=self.running[rows],
            at_limit=self.at_limit[rows],
            size_ratio=self.size_ratio[rows],
        )

    def cut_at(self, limit_s: float) -> Self:
        """Give these attempts as they would have run under this time limit, and no other."""
        length_s = self.length_s
        # No more pieces than fit in memory, however short the limit is.
        limit_s = max(limit_s, float(length_s.sum()) / 5e6)
        pieces = np.maximum(np.ceil(length_s / limit_s - NEAR), 1).astype(np.intp)
        cut = self.only(np.repeat(np.arange(len(self)), pieces))
        is_last = np.zeros(len(cut), bool)
        is_last[np.cumsum(pieces) - 1] = True
        exit_s = np.full(len(cut), limit_s)
        exit_s[is_last] = length_s - (pieces - 1) * limit_s
        return replace(
            cut,
            entry_s=np.zeros(len(cut)),
            exit_s=exit_s,
            interrupted=cut.interrupted & is_last,
            running=cut.running & is_last,
            at_limit=~is_last | (~cut.interrupted & (exit_s >= (1 - NEAR) * limit_s)),
            limit_s=limit_s,
        )


def like_sized(attempts: pl.DataFrame, job: Job | None) -> pl.DataFrame:
    if job is None:
        return attempts
    size, unit = job
    return attempts.filter(pl.col(unit).is_between(size / SIMILAR, size * SIMILAR))


def lives_like(subject: Subject, job: Job | None) -> Lives | None:
    """Gather the attempts of about this size, unless they took no time."""
    limit = None
    if fleet := subject.fleet:
        nodes = _fleet_nodes(subject, job)
        if nodes > fleet.nodes:
            return None
        attempts = as_jobs(subject.attempts, fleet, nodes)
        size_ratio = np.ones(len(attempts))
        # The imaginary jobs never end as planned: the log ends.
        running = attempts["ended"].to_numpy() > AttemptEnd.CRASH
        gaps = np.empty(0)
    else:
        needed = ["ended", "stop", "start", "end", "duration", "entry", "gap", "gpus", "nodes"]
        needed = [name for name in (*needed, "user", "name") if name in subject.attempts]
        attempts = like_sized(subject.attempts.select(needed), job)
        attempts = attempts.sort("start", maintain_order=True)
        size_ratio = attempts[job[1]].to_numpy() / job[0] if job else np.ones(len(attempts))
        running = attempts["ended"].to_numpy() == AttemptEnd.RUNNING
        gaps, limit = downtimes(attempts), find_limit(attempts)
    exit_s = attempts["duration"].to_numpy()
    entry_s = attempts["entry"].to_numpy() if "entry" in attempts else np.zeros(len(attempts))
    if not (exit_s - entry_s).sum():
        return None
    hit = np.logical_or.reduce(
        [interrupted(attempts, cause, subject.burn_in_s) for cause in subject.inputs.causes]
    )
    return Lives(
        entry_s,
        exit_s,
        hit,
        running,
        at_limit=limit.reached & ~hit if limit else np.zeros(len(attempts), bool),
        size_ratio=size_ratio.astype(float),
        limit_s=limit.limit_s if limit else None,
        wait_s=limit.wait_s if limit else None,
        downtime_s=float(gaps.mean()) if len(gaps) else None,
    )


def _fleet_nodes(subject: Subject, job: Job | None) -> int:
    assert subject.fleet
    if job is None:
        return subject.fleet.nodes
    size, unit = job
    return size if unit == "nodes" else math.ceil(size / (subject.inputs.gpus_per_node or 1))


def lives_to_replay(subject: Subject) -> tuple[Lives, list[Finding]]:
    """Gather the attempts for `checkpace replay`, and say which they are."""
    subject.require_job_size()
    job, total = subject.inputs.job, len(subject.attempts)
    if subject.fleet and _fleet_nodes(subject, job) > subject.fleet.nodes:
        raise InputError("The job is larger than --fleet, so no attempt is like it. Lower it.")
    near = f"within a factor of {SIMILAR:g} of {format_job_size(*job)}" if job else ""
    if job and not subject.fleet and like_sized(subject.attempts, job).is_empty():
        raise InputError(
            f"No attempt in the log is {near}, and a replay cannot extrapolate. "
            f"Give a size that it has with --{job[1]}."
        )
    if (lives := lives_like(subject, job)) is None:
        raise InputError("The attempts took no time, so there is nothing to replay. Export more.")
    if subject.fleet:
        return lives, []
    if job and len(lives) < total:
        message = (
            f"Only {len(lives):,} of {counted(total, 'attempt')} were replayed: those {near}. "
            f"Others fail at other rates. To choose others: --{job[1]}"
        )
        return lives, [Finding(code="similar_sizes_only", message=message)]
    sample = subject.samples.get(subject.unit)
    if not job and sample and sample.sizes[-1] > SIMILAR**2 * sample.sizes[0]:
        message = (
            f"The attempts ran on {sample.sizes[0]:g} to "
            f"{format_job_size(sample.sizes[-1], sample.unit)}, so this replay describes no one "
            f"job. To choose a size: --{sample.unit}"
        )
        return lives, [Finding(code="mixed_sizes", message=message)]
    return lives, []
