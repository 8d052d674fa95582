"""What one launch was seen to do. Times are when the drill saw it, on its own monotonic clock."""

from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from checkpace._core import ledger

R = TypeVar("R")


@dataclass
class Steps:
    seen: dict[int, float] = field(default_factory=dict)
    losses: dict[int, list[float]] = field(default_factory=dict)
    """Several for a step, if every rank prints its own."""
    last: int = -1
    first_line: str = ""
    _repeats: int = 0
    """Of earlier steps, since the first came again and no later one did."""

    @property
    def first(self) -> int | None:
        return next(iter(self.seen), None)

    @property
    def started_over(self) -> bool:
        return self._repeats > 3

    def add(
        self, step: int, at: float, loss: float | None = None, *, redrawn: bool = False
    ) -> None:
        if step > self.last:
            self._repeats = 0
        elif self._repeats or (step == self.first and len(self.seen) > 3):
            self._repeats += 1
        self.seen.setdefault(step, at)
        self.last = max(self.last, step)
        if loss is not None:
            earlier = [] if redrawn else self.losses.get(step, [])
            self.losses[step] = sorted([*earlier, loss])


class Save(NamedTuple):
    """One that finished."""

    step: int
    at: float
    shown: int
    """The last step that had been shown by then."""
    named: bool = True
    """False if its step was not told, and is taken to be `shown`."""


class Write(NamedTuple):
    """A file was begun, or begun again."""

    name: str
    at: float
    shown: int


@dataclass
class Trace:
    source: str = ""
    steps: Steps = field(default_factory=Steps)
    saves: list[Save] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    files: list[tuple[float, int]] = field(default_factory=list)
    """When each that was left at the end was begun, and its size."""
    records: list[ledger.Record] = field(default_factory=list)
    """Rank 0's, without the steps and the digests."""
    digests: dict[tuple[str, int, int], dict[str, str]] = field(default_factory=dict)
    """By `at`, step and rank."""
    hashing: list[tuple[float, float]] = field(default_factory=list)
    """When rank 0 had made a digest, and how long that took."""
    began: float = 0.0
    ended: float = 0.0
    status: int | None = None
    """None if the drill ended it."""
    hung: bool = False
    lines: tuple[str, ...] = ()
    """The last of its output."""
    workers_died: bool = False
    job_id: str | None = None

    @property
    def output(self) -> str:
        """For the end of an error's message."""
        return (
            "\n  ".join(["Its last output:", *self.lines]) if self.lines else "It printed nothing."
        )

    def between(self, start: float, end: float) -> float:
        """The time, less that of the digests, which a run outside a drill does not make."""
        return max(
            end - start - sum(took for at, took in self.hashing if start < at - took and at <= end),
            0,
        )

    def all(self, kind: type[R]) -> list[R]:
        return [each for each in self.records if isinstance(each, kind)]
