"""Steps and losses from a script's lines: by the user's pattern, or by a trainer's preset."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec

from checkpace._core import patterns
from checkpace._core.errors import InputError
from checkpace._core.patterns import NUMBER, misread, step_of
from checkpace._drill.watching.trace import Steps

_COUNT = "[0-9]{1,18}"
_MOST = 1e18


@dataclass
class Memory:
    """What earlier launches showed about turning epochs into steps."""

    steps_per_epoch: float | None = None
    logging_steps: int = 1
    epoch_lengths: dict[int, int] = field(default_factory=dict)
    last_batch: tuple[int, int] = (0, 0)


class Reader:
    saved: re.Pattern[str] | None = None
    """A line that says that a save has finished."""
    saved_file: re.Pattern[str] | None = None
    """A file that is a save's last."""

    def __init__(self, memory: Memory) -> None:
        self.steps, self._memory = Steps(), memory

    def feed(self, line: str, at: float) -> None:
        raise NotImplementedError

    def note_saved_file(self, path: Path) -> None:
        return


class Pattern(Reader):
    unless: re.Pattern[str] | None = None
    """Before a match, it marks a line that only speaks of a step."""

    def __init__(self, progress: str, saved: str | None, memory: Memory) -> None:
        super().__init__(memory)
        self._progress = re.compile(progress)
        self.saved = re.compile(saved) if saved else None

    def feed(self, line: str, at: float) -> None:
        # Ranks that share a stream can print two steps on one line.
        for match in self._progress.finditer(line):
            if self.unless and self.unless.search(line, 0, match.start()):
                return
            if (step := step_of(match, "--progress")) is not None:
                self.steps.first_line = self.steps.first_line or line
                self.steps.add(step, at, _loss(match))


class Plain(Pattern):
    unless = patterns.ABOUT_A_STEP

    def __init__(self, memory: Memory) -> None:
        super().__init__(*patterns.PLAIN, memory)


def _loss(match: re.Match[str]) -> float | None:
    text = match.groupdict().get("loss")
    try:
        return None if text is None else float(text.strip().rstrip(",;|").removesuffix("."))
    except ValueError:
        raise InputError(misread("--progress", "loss", match)) from None


class _TrainerState(msgspec.Struct):
    global_step: Annotated[float, msgspec.Meta(ge=0, le=_MOST)]
    epoch: Annotated[float, msgspec.Meta(gt=0)]
    logging_steps: Annotated[float, msgspec.Meta(ge=0, le=_MOST)] = 1


class Trainer(Reader):
    """Its bar has the step, and the logged line before a redraw has the loss.

    With the bar off, a line has only the epoch, and a checkpoint's state says how long that is.
    """

    saved_file = re.compile(r"checkpoint-(?P<step>[0-9]+)/trainer_state\.json$")
    _BAR = re.compile(rf"\s*[0-9]+%\|[^|]*\| *({_COUNT})/({_COUNT}) \[")
    _LOG = re.compile(rf"\{{'loss': '?({NUMBER})(?:[^{{]*'epoch': '?({NUMBER}))?")

    def __init__(self, memory: Memory) -> None:
        super().__init__(memory)
        self._total: str | None = None
        self._waiting: list[tuple[float, float, float]] = []

    def feed(self, line: str, at: float) -> None:
        if log := self._LOG.search(line):
            self._waiting.append((float(log[2] or 0), at, float(log[1])))
            self._place_by_epoch()
        elif bar := self._BAR.match(line):
            # An evaluation's bar has another total, and a finished one was not training's.
            self._total = bar[2] if bar[1] == "0" and not self.steps.seen else self._total or bar[2]
            if bar[2] == self._total and (step := int(bar[1])):
                self.steps.add(step, at, self._waiting[-1][2] if self._waiting else None)
                self._waiting.clear()

    def note_saved_file(self, path: Path) -> None:
        with suppress(OSError, ValueError, RecursionError, msgspec.ValidationError):
            if self._memory.steps_per_epoch is None:
                # Its history of losses may hold NaN, which only this parser takes.
                state = msgspec.convert(json.loads(path.read_bytes()), _TrainerState)
                self._memory.steps_per_epoch = state.global_step / state.epoch
                self._memory.logging_steps = max(int(state.logging_steps), 1)
        self._place_by_epoch()

    def _place_by_epoch(self) -> None:
        if self._total is None and (length := self._memory.steps_per_epoch):
            every = self._memory.logging_steps
            for epoch, at, loss in self._waiting:
                if not 0 <= epoch * length <= _MOST:
                    raise InputError(
                        f"The Trainer logged the epoch {epoch:g}, which gives no step. Turn its "
                        "progress bar on, or give a pattern for a step's line: --progress REGEX"
                    )
                # The epoch is rounded, and a line comes only every so many steps.
                self.steps.add(round(epoch * length / every) * every or 1, at, loss)
            self._waiting.clear()


class Lightning(Reader):
    """Either of its bars. They count batches within an epoch, so a step here is a batch."""

    _BAR = re.compile(
        rf"\s*(?:Epoch ({_COUNT})(?:/\S+|:)|Training:)[^/]*?[ |]({_COUNT})/(?:[0-9]+|\?|-)"
    )
    _LOSS = re.compile(rf"(?<![\w/])(?:train[_/]?)?loss(?:_step)?(?:=|: )({NUMBER})")

    def __init__(self, memory: Memory) -> None:
        super().__init__(memory)
        self._unlabelled: list[tuple[int, float, float | None]] = []
        self._guess = 0

    def feed(self, line: str, at: float) -> None:
        if not ((bar := self._BAR.match(line)) and (batch := int(bar[2]))):
            return None
        loss = float(found[1]) if (found := self._LOSS.search(line)) else None
        if bar[1] is None:
            # After a resume the epoch is not named until the next one begins.
            if not self._unlabelled:
                epoch, reached = self._memory.last_batch
                self._guess = max(epoch - (batch > reached + 1), 0)
            self._unlabelled.append((batch, at, loss))
            return self._add(self._guess, batch, at, loss)
        if self._unlabelled:
            self.steps = Steps()
            for each in self._unlabelled:
                self._add(int(bar[1]) - 1, *each)
            self._unlabelled.clear()
        lengths = self._memory.epoch_lengths
        lengths[int(bar[1])] = max(lengths.get(int(bar[1]), 0), batch)
        return self._add(int(bar[1]), batch, at, loss)

    def _add(self, epoch: int, batch: int, at: float, loss: float | None) -> None:
        before = sum(size for each, size in self._memory.epoch_lengths.items() if each < epoch)
        self._memory.last_batch = (epoch, batch)
        self.steps.add(before + batch, at, loss, redrawn=True)


PRESETS: dict[str, Callable[[Memory], Reader]] = {
    "megatron": partial(Pattern, *patterns.MEGATRON),
    "torchtitan": partial(Pattern, *patterns.TORCHTITAN),
    "lightning": Lightning,
    "trainer": Trainer,
    "plain": Plain,
}
"""In the order in which they are tried when none is named."""

BARS_IN_A_FILE = {
    "TQDM_MININTERVAL": "0",
    "TQDM_MINITERS": "1",
    "TTY_COMPATIBLE": "1",
    "TTY_INTERACTIVE": "1",
    "COLUMNS": "250",
}
"""With these, tqdm and Rich draw every step, on one line, though they have no terminal."""
