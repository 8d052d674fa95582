"""Say which steps, saves and losses to expect of a script, from its uninterrupted runs."""

from bisect import bisect
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import median

from checkpace._drill.watching.trace import LaunchTrace, SeenSave, SeenWrite

_ENOUGH_SAVES = 4
_FORCED_SAVES = 8
_BUFFERED_GAP_S = 0.025


@dataclass
class Reference:
    """The uninterrupted runs. Every field after `runs` was taken from the first."""

    runs: list[LaunchTrace]
    steps: list[int]
    """The steps that the script shows, in order, up to --steps."""
    commands: list[list[str]]
    """The command lines of its processes on this machine."""
    slurm_job: dict[str, str]
    """Slurm's record of the job. It is empty outside Slurm."""
    ranks: int | None
    status_files: set[str]
    """The names of files that are rewritten all the time, and so are no sign of a save."""
    overwritten_file: str | None
    """The checkpoint, if the script has only one and overwrites it in place."""
    checkpoint_bytes: int | None
    largest_file_bytes: int

    @property
    def has_ledger(self) -> bool:
        return bool(self.runs[0].records)

    @property
    def sees_saves(self) -> bool:
        """Tell whether the script announces its saves. If not, only its files hint at them."""
        return self.has_ledger or bool(self.runs[0].saves)

    @property
    def last_step(self) -> int:
        return self.steps[-1]

    @property
    def counts_from_zero(self) -> bool:
        return self.steps[0] == 0

    @cached_property
    def shows_steps_by_time(self) -> bool:
        """Tell whether the script prints every few seconds, so that each run shows other steps."""
        shown = [{step for step in run.steps.seen if step < self.last_step} for run in self.runs]
        return any(steps != shown[0] for steps in shown)

    @cached_property
    def stride(self) -> int:
        """Give the usual number of steps from one that is shown to the next."""
        return int(median(later - step for step, later in pairwise(self.steps)))

    @cached_property
    def step_s(self) -> float:
        """Give the mean step time, without the fastest tenth or the slowest, which holds saves."""
        times = sorted(
            (run.steps.seen[later] - run.steps.seen[step]) / (later - step)
            for run in self.runs
            for step, later in pairwise(sorted(run.steps.seen))
        )
        tenth = len(times) // 10
        usual = times[tenth : len(times) - tenth]
        if not any(usual):
            # The steps are so much faster than the drill's polling that most seem to take no time.
            usual = times
        return sum(usual) / len(usual)

    @property
    def forced_interval(self) -> int | None:
        """Give the steps between saves to impose on a Pacer that saves too seldom for a drill."""
        if not self.has_ledger or len(self.runs[0].saves) >= _ENOUGH_SAVES:
            return None
        return max(self.last_step // _FORCED_SAVES, 1)

    @cached_property
    def fixed_saves(self) -> list[int]:
        """List the steps at which every run saved. It is empty if the script saves by time."""
        first, *others = ([self.step_of(save) for save in run.saves] for run in self.runs)
        runs_agree = all(other[: len(first)] == first[: len(other)] for other in others)
        return first if runs_agree else []

    @property
    def output_is_buffered(self) -> bool:
        """Tell whether steps arrive many at a time, though the drill polls more often than that."""
        run = self.runs[0]
        arrivals = sorted(set(run.steps.seen.values()))
        if len(run.steps.seen) < 10 * len(arrivals):
            return False
        if len(arrivals) <= 2:
            return run.ended - run.began > _BUFFERED_GAP_S
        return (run.ended - arrivals[0]) / len(arrivals) > _BUFFERED_GAP_S

    def is_fresh_start(self, first_step: int) -> bool:
        """Tell whether a launch that showed this step first began with no checkpoint."""
        return first_step <= (self.step_at(0.1) if self.shows_steps_by_time else self.steps[0])

    def step_after(self, step: int) -> int | None:
        """Give the first step that a run shows when it goes on from `step`."""
        index = bisect(self.steps, step)
        return self.steps[index] if index < len(self.steps) else None

    def step_at(self, share: float) -> int:
        """Give the step that is shown at this share of the run. It is never the last."""
        return self.steps[min(int(share * len(self.steps)), len(self.steps) - 2)]

    def step_of(self, save: SeenSave) -> int:
        """Give a save's step as the script shows it.

        A script that counts from 0 may name a save by the number of finished steps, one higher.
        """
        if self.counts_from_zero and save.step > save.shown:
            return save.step - 1
        return save.step

    def last_saved_range(self, trace: LaunchTrace) -> tuple[int, int] | None:
        """Give the lowest and the highest step that a launch's last finished save can hold."""
        saves = sorted({save.step: save for save in trace.saves}.values())
        if not saves:
            return None
        last = saves[-1]
        if last.has_own_step:
            return self.step_of(last), last.step
        # The save's line may come before that of its own step.
        highest = last.step + self.stride
        if not self._announces_saves_late():
            return last.step, highest
        return (saves[-2].step + 1 if len(saves) > 1 else 0), highest

    def save_writes(self, trace: LaunchTrace) -> list[SeenWrite]:
        """List the files that a launch began for its saves."""
        return [
            write
            for write in trace.writes
            if write.shown >= 0 and write.name not in self.status_files
        ]

    def write_steps(self, trace: LaunchTrace) -> set[int]:
        """Give the steps at which a launch began a file for a save."""
        return {write.shown for write in self.save_writes(trace)}

    def _announces_saves_late(self) -> bool:
        """Tell whether steps go by between a save's files and its line, as in a background save."""
        run = self.runs[0]
        return not self.write_steps(run) <= {save.shown for save in run.saves}
