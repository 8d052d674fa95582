"""The ways to read a log that does not settle what counts as an interruption."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from checkpace._core.endings import AttemptEnd, StopReason
from checkpace._core.errors import quote
from checkpace._core.vocabulary import Cause
from checkpace._core.wording import listing
from checkpace._failures.lives import like_sized
from checkpace._failures.subject import Subject
from checkpace._failures.time_limit import NEAR, find_limit
from checkpace._schedulers.states import usual_end

_FEWEST_CRASHES = 5
_UNCLEAR: dict[StopReason, tuple[str, Cause, str]] = {
    StopReason.REQUEUED: ("REQUEUED", "preemption", "requeues"),
    StopReason.VANISHED: ("Vanished", "preemption", "vanished pods"),
    StopReason.DRAINED: ("DRAIN", "hardware", "unexplained drains"),
}
"""For each such end, its state in `--treat`, the cause that it may have had, and its name."""


@dataclass(frozen=True)
class Doubt:
    """Another way to read the log than the usual one. Both are in words, and as flags."""

    subject: Subject
    causes: tuple[Cause, ...]
    """The causes whose fit differs."""
    assumes: str
    flags: str
    usual_assumes: str
    usual_flags: str


def unclear_ends(subject: Subject) -> Doubt | None:
    """Read as interruptions the ends that may or may not have been planned."""
    stop = subject.attempts["stop"].to_numpy()
    if stop.max(initial=0) < StopReason.REQUEUED:
        return None
    ended, found = subject.attempts["ended"].to_numpy().copy(), []
    for kind, (state, cause, noun) in _UNCLEAR.items():
        rows = stop == kind
        if kind == StopReason.REQUEUED and rows.any():
            rows &= ~_at_time_limit(subject)
        if cause in subject.inputs.causes and rows.any():
            ended[rows] = AttemptEnd.of(cause)
            found.append((state, cause, f"the {noun}"))
    if not found:
        return None
    attempts = subject.attempts.with_columns(ended=pl.Series(ended))
    names = listing(name for _, _, name in found)
    return Doubt(
        Subject(replace(subject.history, attempts=attempts), subject.inputs),
        causes=tuple(dict.fromkeys(cause for _, cause, _ in found)),
        assumes=f"{names} were interruptions",
        flags=" ".join(f"--treat {state}={cause}" for state, cause, _ in found),
        usual_assumes=f"{names} were planned",
        usual_flags=" ".join(f"--treat {state}=censored" for state, _, _ in found),
    )


def _at_time_limit(subject: Subject) -> NDArray[np.bool_]:
    """A job that requeues itself at its time limit was not interrupted, however it is read."""
    ages = subject.attempts["duration"].to_numpy()
    limit = find_limit(like_sized(subject.attempts, subject.inputs.job))
    if limit is None:
        return np.zeros(len(ages), bool)
    return np.asarray(np.abs(ages - limit.limit_s) <= NEAR * limit.limit_s)


@dataclass(frozen=True)
class CrashSource:
    """A user or a job name that has most of the crashes."""

    field: str
    key: int
    value: str
    crashes: int
    time_share: float

    @property
    def noun(self) -> str:
        return "user" if self.field == "user" else "job name"

    @property
    def flag(self) -> str:
        return f"--where {quote(f'{self.field}!={self.value}', 200)}"


def crash_sources(subject: Subject) -> Iterator[CrashSource]:
    attempts, rows = subject.attempts, subject.crashes
    if len(rows) < _FEWEST_CRASHES:
        return
    for field in ("user", "name"):
        if field not in attempts:
            continue
        keys = attempts[field].to_numpy()
        values, counts = np.unique(keys[rows], return_counts=True)
        key, count = values[counts.argmax()], int(counts.max())
        if 2 * count <= len(rows) or (keys == key).all():
            continue
        if (value := subject.history.name(key)) is not None:
            time = attempts["duration"].to_numpy()
            share = time.sum(where=keys == key) / (time.sum() or 1)
            yield CrashSource(field, int(key), value, count, float(share))


def without_crash_source(subject: Subject) -> Doubt | None:
    """Read the log without the user, or else the job name, that has most of its crashes."""
    inputs = subject.inputs
    is_settled = any(
        usual_end(state) == AttemptEnd.CRASH and cause == "crash"
        for state, cause in inputs.treat.items()
    )
    if subject.fleet or "crash" not in inputs.causes or is_settled:
        return None
    if (source := next(crash_sources(subject), None)) is None:
        return None
    attempts = subject.attempts.filter(pl.col(source.field) != source.key)
    whose = f"the {source.noun} {quote(source.value)}"
    return Doubt(
        Subject(replace(subject.history, attempts=attempts), inputs),
        causes=inputs.causes,
        assumes=f"your job does not crash as those of {whose} do",
        flags=source.flag,
        usual_assumes="every crash counts",
        usual_flags="--treat FAILED=crash",
    )
