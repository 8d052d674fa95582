"""Megatron-LM's log, in the wordings of its releases since 2021."""

from collections.abc import Iterable, Iterator

from checkpace._core.findings import Finding
from checkpace._runlogs.events import Event
from checkpace._runlogs.frameworks.megatron import PARALLEL_SIZE
from checkpace._runlogs.lines import Line

_SAVE_INCLUDED = 0.5
REBUILT = Finding(
    code="times_rebuilt",
    message="This Megatron prints no time beside an iteration, so each was added up from the "
    "durations that it states. A pause that it did not time counts as downtime.",
)


class Megatron:
    """Few of its lines have a time, so a clock runs on from the durations that they state."""

    def __init__(self) -> None:
        self.rebuilt = False
        """Whether an iteration's time had to be added up."""
        self._is_recent = False
        """Whether it saves asynchronously, which none of the older releases can."""
        self._begin()

    def _begin(self) -> None:
        self._clock: float | None = None
        self._step_at: float | None = None
        self._step: float | None = None
        self._sent: float | None = None
        """The step of the last asynchronous save."""
        self._step_s = self._start_up_s = self._before_saving = 0.0
        self._waiting: list[Event] = []

    def events(self, lines: Iterable[Line]) -> Iterator[Event]:
        for line in lines:
            if self._opens(line):
                yield from self._waiting
                self._begin()
                yield Event("launch", None)
            if line.kind == "initializing":
                self._start_up_s = float(line["took"] or 0)
            elif line.kind == "initialized" and line.time_s is not None:
                self._clock = line.time_s
                yield Event("started", line.time_s - self._start_up_s)
                yield Event("ready", line.time_s)
            elif line.kind == "step":
                yield from self._iteration(line)
            else:
                yield from self._other(line)
        yield from self._waiting

    def _opens(self, line: Line) -> bool:
        if line.kind in ("world", "initializing", "restored", "fresh", "ready"):
            began = self._clock is not None and line.kind in ("world", "initializing")
            return began or self._step_at is not None
        # The start-up's lines can be in another rank's file.
        went_back = line.kind == "step" and (line.step or 0) < (self._step or 0)
        return went_back and self._step_at is not None

    def _iteration(self, line: Line) -> Iterator[Event]:
        step, time_s = line.step or 0, line.time_s
        if step == self._step:
            return
        each_s = float(line["duration"] or 0) / (1000 if line["unit"] == "ms" else 1)
        if time_s is None and self._clock is not None:
            self.rebuilt = True
            steps, since = step - (self._step or 0), self._step_at or self._clock
            # Older releases let the iteration's timer run through saves and evaluations.
            stated_s = self._clock - since
            included = steps * (each_s - self._step_s) > _SAVE_INCLUDED * stated_s
            included &= not self._is_recent
            time_s = max(since + steps * each_s + stated_s * (not included), self._clock)
            self._step_s = self._step_s if stated_s and included else each_s
        if time_s is not None:
            self._clock = self._step_at = time_s
            self._step = step
            yield Event("step", time_s, step)
            # Somewhere since the iteration before, so this is the latest that they can be.
            yield from self._waiting
            self._waiting = []

    def _other(self, line: Line) -> Iterator[Event]:
        kind, time_s = line.kind, line.time_s
        self._clock = self._clock if time_s is None else time_s
        if kind == "world":
            yield Event("fact", None, value=("gpus", int(line["size"] or 0)))
            layout = ", ".join(f"{name} {size}" for name, size in PARALLEL_SIZE.findall(line.text))
            yield Event("fact", None, value=("layout", layout or None))
        elif kind in ("restored", "fresh"):
            self._step = line.step or 0
            yield Event("restored", time_s, self._step)
        elif kind == "ready":
            yield Event("ready", time_s)
        elif kind == "saving":
            self._before_saving = self._clock or 0
            yield Event("saving", self._clock, line.step)
            yield from [Event("fact", None, value=("format", line["format"]))] * bool(
                line["format"]
            )
        elif kind == "resumed":
            self._is_recent, self._sent = True, line.step
            yield Event("resumed", time_s, line.step)
        elif kind == "saved":
            saved = Event("saved", time_s, line.step)
            is_late = time_s is None and (
                line.step == self._sent or (line.step or 0) < (self._step or 0)
            )
            self._waiting += [saved] * is_late
            yield from [saved] * (not is_late)
        elif kind in ("blocked", "evaluated") and self._clock is not None:
            took_s = float(line["ms"] or 0) / 1000
            if kind == "blocked":
                self._clock = max(self._clock, self._before_saving + took_s)
                yield Event("blocked", None, value=took_s)
            elif time_s is None:
                self._clock += took_s
        elif kind in ("finished", "exiting"):
            yield from self._waiting
            self._waiting = []
            yield from [Event("notice", None)] * bool(line["signal"])
            how = "finished" if kind == "finished" else "signal" if line["signal"] else "stopped"
            yield Event("end", time_s, value=how)
        else:
            yield from line.ending()
