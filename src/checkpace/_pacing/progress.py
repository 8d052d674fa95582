"""The steps as they go by: how long they take, and their metrics."""

import math
from collections import deque
from statistics import median
from typing import Any

from checkpace._core import drilling
from checkpace._core.ledger import HEARTBEAT_S, Heartbeat, Step
from checkpace._pacing import facts
from checkpace._pacing.ledger import Writer


class Progress:
    def __init__(self, ledger: Writer) -> None:
        self.durations: deque[float] = deque(maxlen=64)
        """Of recent steps that no save disturbed."""
        self.longest_s = 0.0
        self.metrics: dict[str, Any] = {}
        self.loss_turned = False
        """Whether the recorded loss has stopped being finite since the last save began."""
        self._loss_was_finite = True
        self.drill = drilling.in_drill()
        self._ledger = ledger
        self._beat = -math.inf

    @property
    def step_s(self) -> float | None:
        """The mean, without the rare step that holds an evaluation."""
        if not self.durations:
            return None
        limit = 5 * median(self.durations)
        usual = [each for each in self.durations if each <= limit]
        return sum(usual) / len(usual)

    def note(self, step: int, now: float) -> None:
        if self.drill:
            self._ledger.add(Step(step, facts.metrics(self.metrics)))
        if now >= self._beat + HEARTBEAT_S:
            self._beat = now
            self.beat(step)

    def beat(self, step: int) -> None:
        # Reading a metric waits for the accelerator, so it is done only to write it.
        if self._ledger.is_kept:
            metrics = facts.metrics(self.metrics)
            self._ledger.add(Heartbeat(step, self.step_s, metrics))
            is_finite = metrics.get("loss") not in ("nan", "inf", "-inf")
            self.loss_turned |= self._loss_was_finite and not is_finite
            self._loss_was_finite = is_finite
