"""Find the other ways to read a log that does not settle what counts as an interruption."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from checkpace._core.endings import AttemptEnd, StopReason
from checkpace._core.errors import quote
from checkpace._core.vocabulary import Cause
from checkpace._core.wording import listing
from checkpace._failures.dataset import Dataset
from checkpace._failures.lifetimes import like_sized
from checkpace._failures.relaunches import LIMIT_SLACK, find_time_limit
from checkpace._schedulers.registry import usual_end

_FEWEST_CRASHES = 5
_UNCLEAR: dict[StopReason, tuple[str, Cause, str]] = {
    StopReason.REQUEUED: ("REQUEUED", "preemption", "the requeues"),
    StopReason.VANISHED: ("Vanished", "preemption", "the vanished pods"),
    StopReason.DRAINED: ("DRAIN", "hardware", "the unexplained drains"),
}
"""Each unclear end has a state for `--treat`, a cause that it may have had, and a name."""


@dataclass(frozen=True)
class OtherReading:
    """Another way to read the log. It and the usual way are each given in words and as flags."""

    dataset: Dataset
    causes: tuple[Cause, ...]
    """The causes whose fit differs from the usual reading's."""
    assumes: str
    flags: str
    usual_assumes: str
    usual_flags: str


def unclear_ends(dataset: Dataset) -> OtherReading | None:
    """Read as interruptions the ends that may or may not have been planned."""
    stop = dataset.attempts["stop"].to_numpy()
    if stop.max(initial=0) < StopReason.REQUEUED:
        return None
    ended, found = dataset.attempts["ended"].to_numpy().copy(), []
    for reason, (state, cause, name) in _UNCLEAR.items():
        rows = stop == reason
        if reason == StopReason.REQUEUED and rows.any():
            # A job that requeues itself at its time limit was not interrupted, however it is read.
            rows &= ~_at_time_limit(dataset)
        if cause in dataset.inputs.causes and rows.any():
            ended[rows] = AttemptEnd.of(cause)
            found.append((state, cause, name))
    if not found:
        return None
    names = listing(name for _, _, name in found)
    return OtherReading(
        dataset.with_attempts(dataset.attempts.with_columns(ended=pl.Series(ended))),
        causes=tuple(dict.fromkeys(cause for _, cause, _ in found)),
        assumes=f"{names} were interruptions",
        flags=" ".join(f"--treat {state}={cause}" for state, cause, _ in found),
        usual_assumes=f"{names} were planned",
        usual_flags=" ".join(f"--treat {state}=censored" for state, _, _ in found),
    )


def _at_time_limit(dataset: Dataset) -> NDArray[np.bool_]:
    ages = dataset.attempts["duration"].to_numpy()
    limit = find_time_limit(like_sized(dataset.attempts, dataset.inputs.job))
    if limit is None:
        return np.zeros(len(ages), bool)
    return np.asarray(np.abs(ages - limit.limit_s) <= LIMIT_SLACK * limit.limit_s)


@dataclass(frozen=True)
class CrashSource:
    """A user or a job name that has most of the crashes."""

    column: str
    key: int
    """The hash that stands for `value` in the table of attempts."""
    value: str
    crashes: int
    time_share: float

    @property
    def noun(self) -> str:
        return "user" if self.column == "user" else "job name"

    @property
    def flag(self) -> str:
        """The flag that leaves these attempts out."""
        return f"--where {quote(f'{self.column}!={self.value}', 200)}"


def crash_sources(dataset: Dataset) -> Iterator[CrashSource]:
    """Yield the user, and then the job name, that has over half of the crashes."""
    attempts, rows = dataset.attempts, dataset.crash_rows
    if len(rows) < _FEWEST_CRASHES:
        return
    for column in ("user", "name"):
        if column not in attempts:
            continue
        keys = attempts[column].to_numpy()
        distinct, counts = np.unique(keys[rows], return_counts=True)
        key, count = distinct[counts.argmax()], int(counts.max())
        if 2 * count <= len(rows) or (keys == key).all():
            continue
        if (value := dataset.history.name(key)) is not None:
            time = attempts["duration"].to_numpy()
            share = time.sum(where=keys == key) / (time.sum() or 1)
            yield CrashSource(column, int(key), value, count, float(share))


def without_crash_source(dataset: Dataset) -> OtherReading | None:
    """Read the log without the user, or else the job name, that has most of its crashes."""
    inputs = dataset.inputs
    is_settled = any(
        usual_end(state) == AttemptEnd.CRASH and cause == "crash"
        for state, cause in inputs.treat.items()
    )
    if dataset.fleet or "crash" not in inputs.causes or is_settled:
        return None
    if (source := next(crash_sources(dataset), None)) is None:
        return None
    return OtherReading(
        dataset.with_attempts(dataset.attempts.filter(pl.col(source.column) != source.key)),
        causes=inputs.causes,
        assumes=f"your job does not crash as those of the {source.noun} {quote(source.value)} do",
        flags=source.flag,
        usual_assumes="every crash counts",
        usual_flags="--treat FAILED=crash",
    )
