"""Hold what one launch was seen to do.

Every time is the moment at which the drill saw the thing, on its own monotonic clock. A step is
"shown" once the script has printed it or written it to its ledger.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from checkpace._core import ledger

R = TypeVar("R")

LEDGER, PATTERN = "ledger", "pattern"
"""With the names of the presets, these are the sources from which steps are read."""
_MAX_REPEATS = 3
"""Ranks that print out of turn repeat a few steps. More than this many is a count begun anew."""


@dataclass
class ShownSteps:
    """The steps that one source has shown, with their losses."""

    seen: dict[int, float] = field(default_factory=dict)
    """The time at which each step was first shown, in the order of showing."""
    losses: dict[int, list[float]] = field(default_factory=dict)
    """A step has several, sorted, if every rank prints its own."""
    last: int = -1
    first_line: str = ""
    repeats: int = 0
    """The number of old steps shown in a row, counted from when the first one came again."""

    @property
    def first(self) -> int | None:
        return next(iter(self.seen), None)

    @property
    def started_over(self) -> bool:
        """Tell whether the count went back to its start, as a count within an epoch does."""
        return self.repeats > _MAX_REPEATS

    def add(
        self, step: int, at: float, loss: float | None = None, *, redrawn: bool = False
    ) -> None:
        """Note a step. A `redrawn` progress bar replaces the loss, where a line adds a rank's."""
        if step > self.last:
            self.repeats = 0
        elif self.repeats or (step == self.first and len(self.seen) > _MAX_REPEATS):
            self.repeats += 1
        self.seen.setdefault(step, at)
        self.last = max(self.last, step)
        if loss is not None:
            earlier = [] if redrawn else self.losses.get(step, [])
            self.losses[step] = sorted([*earlier, loss])


class SeenSave(NamedTuple):
    """A save that was announced as finished."""

    step: int
    at: float
    shown: int
    """The last step that had been shown by then."""
    has_own_step: bool = True
    """It is False if the announcement named no step, so that `step` is only `shown`."""


class SeenWrite(NamedTuple):
    """A file that the script began to write, or to write again."""

    name: str
    at: float
    shown: int
    """The last step that had been shown by then."""


class SeenDigests(NamedTuple):
    """One rank's digests of its state, at a save or after a restore."""

    rank: int
    at: float
    record: ledger.Digests


@dataclass
class LaunchTrace:
    """All that a drill knows about one launch."""

    source: str = ""
    """Where the steps were read. It is empty until one has been shown."""
    steps: ShownSteps = field(default_factory=ShownSteps)
    saves: list[SeenSave] = field(default_factory=list)
    writes: list[SeenWrite] = field(default_factory=list)
    final_files: list[tuple[float, int]] = field(default_factory=list)
    """For each file but the logs that was left at the end: when it was begun, and its size."""
    records: list[ledger.Record] = field(default_factory=list)
    """Rank 0's ledger, without the steps and the digests."""
    digests: list[SeenDigests] = field(default_factory=list)
    began: float = 0.0
    ended: float = 0.0
    status: int | None = None
    """The exit status. It is None if the drill killed the launch."""
    hung: bool = False
    last_lines: tuple[str, ...] = ()
    workers_died: bool = False
    """Whether PyTorch reported the death of a data loader's worker."""
    job_id: str | None = None

    def records_of(self, kind: type[R]) -> list[R]:
        return [record for record in self.records if isinstance(record, kind)]

    def elapsed_s(self, start: float, end: float) -> float:
        """Return the time between two moments, less that of digests, which only a drill needs."""
        hashing_s = sum(
            record.took_s
            for rank, at, record in self.digests
            if rank == 0 and start < at - record.took_s and at <= end
        )
        return max(end - start - hashing_s, 0)

    def quote_output(self) -> str:
        """Word the last lines for the end of an error's message."""
        if not self.last_lines:
            return "It printed nothing."
        return "\n  ".join(["Its last output:", *self.last_lines])
