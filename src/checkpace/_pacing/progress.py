"""Follow the steps as they go by: how long they take, and their metrics."""

import math
from collections import deque
from statistics import median
from typing import Any

from checkpace._core import drilling
from checkpace._core.ledger import HEARTBEAT_S, Heartbeat, Step
from checkpace._pacing.ledger import LedgerWriter, plain_metrics
from checkpace._pacing.resume_check import ResumeCheck


class StepProgress:
    """Keeps the recent steps' durations and the latest metrics, and writes the heartbeats."""

    def __init__(self, ledger: LedgerWriter, resume_check: ResumeCheck) -> None:
        self.durations: deque[float] = deque(maxlen=64)
        """The durations of recent steps that no save disturbed."""
        self.longest_s = 0.0
        self.metrics: dict[str, Any] = {}
        self.loss_turned_nonfinite = False
        """Whether the recorded loss has stopped being finite since the last save began."""
        self.resume_check = resume_check
        self.in_drill = drilling.in_drill()
        self._ledger = ledger
        self._loss_was_finite = True
        self._last_heartbeat = -math.inf

    @property
    def step_s(self) -> float | None:
        """The mean duration, without the rare step that includes an evaluation."""
        if not self.durations:
            return None
        limit = 5 * median(self.durations)
        usual = [duration for duration in self.durations if duration <= limit]
        return sum(usual) / len(usual)

    def note(self, step: int, now: float) -> None:
        """Write a heartbeat if one is due. In a drill, also record every step."""
        if self.resume_check.steps_to_trace:
            self.resume_check.step_ended(step)
        if self.in_drill:
            self._ledger.add(Step(step, plain_metrics(self.metrics)))
        if now >= self._last_heartbeat + HEARTBEAT_S:
            self._last_heartbeat = now
            self.heartbeat(step)

    def heartbeat(self, step: int) -> None:
        """Write the step time and the metrics to the ledger, and look at the loss."""
        # Reading a metric waits for the accelerator, so it is done only to write it.
        if not self._ledger.takes_all_records:
            return
        metrics = plain_metrics(self.metrics)
        self._ledger.add(Heartbeat(step, self.step_s, metrics))
        is_finite = metrics.get("loss") not in ("nan", "inf", "-inf")
        if self._loss_was_finite and not is_finite:
            self.loss_turned_nonfinite = True
        self._loss_was_finite = is_finite
