"""Follow a script's steps and losses through its output, by the user's pattern or by a preset.

`_runlogs.frameworks` parses single lines. A reader adds what takes several lines to know, such as
which step a logged loss belongs to.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from checkpace._core.errors import InputError
from checkpace._core.patterns import loss_of, step_of
from checkpace._drill.watching.trace import ShownSteps
from checkpace._runlogs import frameworks
from checkpace._runlogs.frameworks import lightning, plain, transformers

DRAW_EVERY_STEP = {
    "TQDM_MININTERVAL": "0",
    "TQDM_MINITERS": "1",
    "TTY_COMPATIBLE": "1",
    "TTY_INTERACTIVE": "1",
    "COLUMNS": "250",
}
"""With these variables, tqdm and Rich draw every step on one line, though they have no terminal."""


@dataclass
class Epochs:
    """What a drill's launches have shown so far about turning an epoch into a step."""

    steps_per_epoch: float | None = None
    logging_steps: int = 1
    batches: dict[int, int] = field(default_factory=dict)
    """The number of batches in each epoch."""
    last_position: tuple[int, int] = (0, 0)
    """The epoch and the batch that were shown last."""


class StepReader:
    """Collects the steps that one launch shows in one stream of output."""

    saved_line: re.Pattern[str] | None = None
    """Matches a line that announces a finished save."""
    saved_file: re.Pattern[str] | None = None
    """Matches the path of the file that a save writes last."""

    def __init__(self) -> None:
        self.steps = ShownSteps()

    def read_line(self, line: str, at: float) -> None:
        """Take in a line that appeared at the time `at`."""
        raise NotImplementedError

    def read_saved_file(self, path: Path) -> None:
        """Take in a new file that matches `saved_file`."""


class PatternReader(StepReader):
    """Reads a script that prints a line for each step."""

    def __init__(self, step: re.Pattern[str], saved: re.Pattern[str] | None = None) -> None:
        super().__init__()
        self._step, self.saved_line = step, saved

    def read_line(self, line: str, at: float) -> None:
        # Ranks that share a stream can print two steps on one line.
        for match in self._step.finditer(line):
            if self._step is plain.STEP and plain.only_mentions_a_step(match):
                return
            step = step_of(match, "--progress")
            if step is not None:
                self.steps.first_line = self.steps.first_line or line
                self.steps.add(step, at, loss_of(match, "--progress"))


class TrainerReader(StepReader):
    """Reads Transformers' Trainer, whose bar has the step and whose logged lines have the loss.

    A logged line belongs to the bar that is drawn next. With the bar off, only its epoch places it,
    so it waits until a checkpoint's state has told how many steps an epoch has.
    """

    saved_file = transformers.STATE_FILE

    def __init__(self, epochs: Epochs) -> None:
        super().__init__()
        self._epochs = epochs
        self._training_total: int | None = None
        self._unplaced: list[tuple[transformers.TrainerLog, float]] = []

    def read_line(self, line: str, at: float) -> None:
        if log := transformers.parse_log(line):
            self._unplaced.append((log, at))
            self._place_by_epoch()
        elif bar := transformers.parse_bar(line):
            self._read_bar(bar, at)

    def read_saved_file(self, path: Path) -> None:
        if self._epochs.steps_per_epoch is None and (state := transformers.read_state(path)):
            self._epochs.steps_per_epoch = state.global_step / state.epoch
            self._epochs.logging_steps = max(int(state.logging_steps), 1)
        self._place_by_epoch()

    def _read_bar(self, bar: transformers.TrainerBar, at: float) -> None:
        # Training's bar is the last to start before a step is seen. An evaluation's bar, which
        # comes later, is told apart by its total.
        if self._training_total is None or (bar.done == 0 and not self.steps.seen):
            self._training_total = bar.total
        if bar.total == self._training_total and bar.done > 0:
            loss = self._unplaced[-1][0].loss if self._unplaced else None
            self.steps.add(bar.done, at, loss)
            self._unplaced.clear()

    def _place_by_epoch(self) -> None:
        steps_per_epoch, every = self._epochs.steps_per_epoch, self._epochs.logging_steps
        if self._training_total is not None or not steps_per_epoch:
            return
        for log, at in self._unplaced:
            rough_step = log.epoch * steps_per_epoch
            if not 0 <= rough_step <= transformers.MAX_STEP:
                raise InputError(
                    f"The Trainer logged the epoch {log.epoch:g}, which gives no step. Turn its "
                    "progress bar on, or give a pattern for a step's line: --progress REGEX"
                )
            # The epoch is rounded, but a line comes only at step 1 or at a multiple of `every`.
            self.steps.add(max(round(rough_step / every) * every, 1), at, log.loss)
        self._unplaced.clear()


class LightningReader(StepReader):
    """Reads Lightning's bar. It counts batches within an epoch, so here a step is a batch.

    After a resume, the bar names no epoch until the next one begins. Until then the epoch is
    guessed from where the last launch stopped, and afterwards those batches are counted again.
    """

    def __init__(self, epochs: Epochs) -> None:
        super().__init__()
        self._epochs = epochs
        self._without_epoch: list[tuple[lightning.LightningBar, float]] = []
        self._guessed_epoch = 0

    def read_line(self, line: str, at: float) -> None:
        bar = lightning.parse_bar(line)
        if bar is None or bar.batch == 0:
            return
        if bar.epoch is None:
            if not self._without_epoch:
                self._guessed_epoch = self._guess_epoch(bar.batch)
            self._without_epoch.append((bar, at))
            self._add(self._guessed_epoch, bar, at)
            return
        if self._without_epoch:
            self.steps = ShownSteps()
            for earlier_bar, earlier_at in self._without_epoch:
                self._add(bar.epoch - 1, earlier_bar, earlier_at)
            self._without_epoch.clear()
        batches = self._epochs.batches
        batches[bar.epoch] = max(batches.get(bar.epoch, 0), bar.batch)
        self._add(bar.epoch, bar, at)

    def _guess_epoch(self, first_batch: int) -> int:
        epoch, last_batch = self._epochs.last_position
        if first_batch > last_batch + 1:
            # The last launch never got this far in its last epoch.
            epoch -= 1
        return max(epoch, 0)

    def _add(self, epoch: int, bar: lightning.LightningBar, at: float) -> None:
        before = sum(count for earlier, count in self._epochs.batches.items() if earlier < epoch)
        self._epochs.last_position = (epoch, bar.batch)
        self.steps.add(before + bar.batch, at, bar.loss, redrawn=True)


BAR_READERS: dict[str, Callable[[Epochs], StepReader]] = {
    "lightning": LightningReader,
    "trainer": TrainerReader,
}
PRESETS = (*(name for name in frameworks.PRESETS if name != "plain"), *BAR_READERS, "plain")
"""They are tried in this order when the user names none, so the least particular comes last."""


def preset_reader(name: str, epochs: Epochs) -> StepReader:
    """Make a reader for one of the `PRESETS`."""
    if name in BAR_READERS:
        return BAR_READERS[name](epochs)
    return PatternReader(*frameworks.PRESETS[name])
