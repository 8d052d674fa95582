"""What a log's lines and a table's rows both say, assembled into attempts."""

from collections.abc import Iterable
from statistics import median
from typing import Any, Literal, NamedTuple

import numpy as np

from checkpace._runlogs.timeline import RunAttempt, RunSave

Kind = Literal[
    "launch", "started", "fact", "restored", "ready", "step", "saving", "blocked", "resumed",
    "saved", "notice", "traceback", "end",
]  # fmt: skip
"""`resumed` is training's, while an asynchronous save is still being written. `blocked` has a
save's own count of seconds as its value, `fact` a field of the attempt with its value, and `end`
an `Ending`. `started` gives the time of a `launch` that had none."""

_IN_FLIGHT = 4
_TELLS_MOST = ("finished", "hardware", "preemption", "crash", "stopped", "signal", "silent")


class Event(NamedTuple):
    kind: Kind
    time_s: float | None
    step: float | None = None
    value: Any = None


def assemble(events: Iterable[Event]) -> list[RunAttempt]:
    """With no word of its end, an attempt is `silent`, and the last one `running`."""
    drafts: list[_Draft] = []
    for event in events:
        if event.kind == "launch" or not drafts:
            drafts.append(_Draft())
        drafts[-1].take(event)
    attempts = [draft.finish() for draft in drafts if draft.is_timed]
    for attempt in attempts[:-1]:
        attempt.ended = "silent" if attempt.ended == "running" else attempt.ended
    return attempts


class _Draft:
    def __init__(self) -> None:
        self._attempt = RunAttempt(0, 0, "running", launch_seen=False)
        self.is_timed = False
        self._times: list[float] = []
        self._steps: list[float] = []
        self._unmarked: float | None = None
        """A step of the same second as the last mark, which would make a window of no time."""
        self._logged: list[tuple[float, float]] = []
        self._announced = False

    def take(self, event: Event) -> None:
        kind, time_s, step, value = event
        attempt = self._attempt
        if time_s is not None:
            if not self.is_timed:
                attempt.start_s, attempt.launch_seen = time_s, kind in ("launch", "started")
            attempt.end_s, self.is_timed = time_s, True
        if kind == "fact":
            setattr(attempt, *value)
        elif kind == "restored":
            attempt.restored, attempt.ready_s = step, time_s or attempt.ready_s
        elif kind == "ready":
            attempt.ready_s = time_s
        elif kind == "notice":
            attempt.noticed = True
        elif kind == "traceback" and attempt.ended == "running":
            attempt.ended = "crash"
        elif kind == "end":
            attempt.said_end |= value != "silent"
            attempt.ended = min(attempt.ended, value, key=(*_TELLS_MOST, "running").index)
            if step is not None:
                self._mark(step)
        elif self.is_timed:
            self._take_progress(kind, time_s, step, value)

    def _take_progress(
        self, kind: Kind, time_s: float | None, step: float | None, value: Any
    ) -> None:
        if kind == "step" and step is not None:
            # A traceback that training outlived was only a warning.
            self._attempt.ended = "running"
            self._logged.append((self._attempt.end_s, step))
            if self._times and self._times[-1] == time_s:
                self._unmarked = step
            else:
                self._mark(step)
        elif kind == "saving":
            self._begin_save(step, exactly=True)
        elif kind == "blocked" and self._attempt.saves:
            self._note_blocked(self._attempt.saves[-1], value)
        elif kind in ("resumed", "saved"):
            self._note_save(kind, time_s, step, value)

    def _mark(self, step: float) -> None:
        self._times.append(self._attempt.end_s)
        self._steps.append(max([step, *self._steps[-1:]]))
        self._unmarked = None

    def _step(self) -> float:
        known = (self._unmarked, *self._steps[-1:], self._attempt.restored, 0)
        return next(each for each in known if each is not None)

    def _begin_save(self, step: float | None, *, exactly: bool) -> RunSave:
        step = self._step() if step is None else step
        if exactly or not self._steps:
            self._mark(step)
        mark = len(self._steps) - 1
        while mark and self._steps[mark] > step:
            mark -= 1
        self._announced = exactly
        self._attempt.saves.append(RunSave(step, mark))
        return self._attempt.saves[-1]

    def _note_blocked(self, save: RunSave, blocked_s: float) -> None:
        save.blocked_s = blocked_s
        if not save.asynchronous:
            save.added_s = blocked_s
            save.durable_s = None if save.durable_s is None else blocked_s
        self._attempt.end_s = max(self._attempt.end_s, self._times[save.mark] + blocked_s)

    def _note_save(self, kind: Kind, time_s: float | None, step: float | None, size: Any) -> None:
        recent = self._attempt.saves[-_IN_FLIGHT:]
        if step is None:
            save = next((each for each in recent[::-1] if each.durable_s is None), None)
            save = save if kind == "saved" or (save and not save.asynchronous) else None
            save = save or next((each for each in recent if each.step == self._step()), None)
        else:
            save = next((each for each in recent[::-1] if each.step == step), None)
        if save and save.durable_s is not None:
            # Every rank may say so.
            return
        save = save or self._begin_save(step, exactly=False)
        since_s = max(self._attempt.end_s - self._times[save.mark], 0)
        # Otherwise the steps since the mark are in that time too.
        logged = bool(self._logged) and step == self._steps[save.mark]
        exact = time_s is not None and (self._announced or logged)
        if save.step > self._step():
            self._mark(save.step)
        if kind == "resumed":
            save.asynchronous, save.blocked_s = True, since_s if exact else None
            return
        save.asynchronous |= self._step() > save.step
        save.durable_s, save.bytes = since_s, size
        if exact and not save.asynchronous:
            save.blocked_s = save.added_s = since_s

    def finish(self) -> RunAttempt:
        attempt = self._attempt
        if self._unmarked is not None:
            self._times.append(self._times[-1])
            self._steps.append(self._unmarked)
        attempt.times, attempt.steps = np.array(self._times, float), np.array(self._steps, float)
        gaps = np.diff(self._logged, axis=0) if len(self._logged) > 1 else np.empty((0, 2))
        attempt.quiet_s = median(gaps[:, 0].tolist() or [np.inf])
        attempt.stride = median(gaps[:, 1].tolist() or [0])
        return attempt
