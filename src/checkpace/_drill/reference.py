"""What the uninterrupted runs showed: what the steps, the saves and the losses should be."""

from bisect import bisect
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from statistics import median

from checkpace._drill.watching.trace import Save, Trace

_ENOUGH_SAVES = 4
_FORCED_SAVES = 8
_BUNCHED_S = 0.025


@dataclass
class Reference:
    runs: list[Trace] = field(default_factory=list)
    grid: list[int] = field(default_factory=list)
    """The steps that the script shows."""
    commands: list[list[str]] = field(default_factory=list)
    """Of its processes on this machine."""
    slurm: dict[str, str] = field(default_factory=dict)
    ranks: int | None = None
    chatter: set[str] = field(default_factory=set)
    """Files that are rewritten all the time, and so are no sign of a save."""
    only_copy: str | None = None
    bytes: int | None = None
    bulk_bytes: int = 0
    """Of a checkpoint's largest file."""

    @property
    def has_ledger(self) -> bool:
        return bool(self.runs[0].records)

    @property
    def sees_saves(self) -> bool:
        return self.has_ledger or bool(self.runs[0].saves)

    @cached_property
    def is_sampled(self) -> bool:
        """Whether it shows steps by the clock, so that each run shows other ones."""
        shown = {frozenset(s for s in run.steps.seen if s < self.grid[-1]) for run in self.runs}
        return len(shown) > 1

    @cached_property
    def start(self) -> int:
        """A run whose first step is no later than this has started afresh."""
        return self.at(0.1) if self.is_sampled else self.grid[0]

    @cached_property
    def stride(self) -> int:
        return int(median(later - step for step, later in pairwise(self.grid)))

    @cached_property
    def step_s(self) -> float:
        """The mean, without the slowest and the fastest tenth, which hold saves and pauses."""
        paces = sorted(
            (run.steps.seen[later] - run.steps.seen[step]) / (later - step)
            for run in self.runs
            for step, later in pairwise(sorted(run.steps.seen))
        )
        usual = paces[len(paces) // 10 : len(paces) - len(paces) // 10]
        # Steps that are faster than the drill looks come in bunches.
        return sum(usual) / len(usual) or sum(paces) / len(paces)

    @property
    def every(self) -> int | None:
        """How often a Pacer is made to save, if it would not by itself."""
        rare = self.has_ledger and len(self.runs[0].saves) < _ENOUGH_SAVES
        return max(self.grid[-1] // _FORCED_SAVES, 1) if rare else None

    @cached_property
    def fixed_saves(self) -> list[int]:
        """The steps at which it always saves, if it goes by steps."""
        first, *others = ([self.saved_step(each) for each in run.saves] for run in self.runs)
        return first if all(each[: len(first)] == first[: len(each)] for each in others) else []

    def saved_step(self, save: Save) -> int:
        """A script that counts from 0 may name a save by the count of finished steps."""
        return save.step - (self.grid[0] == 0 and save.step > save.shown)

    def last_saved(self, trace: Trace) -> tuple[int, int] | None:
        """The lowest and the highest step that the last finished save can be of."""
        if not (saves := sorted({each.step: each for each in trace.saves}.values())):
            return None
        last = saves[-1]
        if last.named:
            return self.saved_step(last), last.step
        # Its line may come before the step's own, or after a write in the background.
        marks = {each.shown for each in self.runs[0].saves}
        lags = any(shown not in marks for shown, _ in self.writes(self.runs[0]))
        before = saves[-2].step + 1 if len(saves) > 1 else 0
        return before if lags else last.step, last.step + self.stride

    @property
    def is_bunched(self) -> bool:
        """Whether the steps arrive many at a time, though the drill looks more often."""
        run = self.runs[0]
        times = sorted(set(run.steps.seen.values()))
        pause_s = (run.ended - times[0]) / len(times) if len(times) > 2 else run.ended - run.began
        return len(run.steps.seen) >= 10 * len(times) and pause_s > _BUNCHED_S

    def after(self, step: int) -> int | None:
        """The first step that a run shows when it goes on from there."""
        index = bisect(self.grid, step)
        return self.grid[index] if index < len(self.grid) else None

    def at(self, share: float) -> int:
        return self.grid[min(int(share * len(self.grid)), len(self.grid) - 2)]

    def writes(self, trace: Trace) -> list[tuple[int, float]]:
        """When the script began a file of a save: the step shown, and the time."""
        return [
            (each.shown, each.at)
            for each in trace.writes
            if each.shown >= 0 and each.name not in self.chatter
        ]
