"""Check each resume against what the last attempt did, and leave the result in the ledger.

The first few steps after every save and every restore are traced: their batch, learning rates and
loss. A resume that repeats traced steps compares them. One that repeats none, as after a notice,
compares its loss with the losses before the save. Between those steps it only keeps the loss.
"""

import math
from collections import deque
from collections.abc import Sequence
from statistics import mean
from typing import Any

from checkpace._core import ledger
from checkpace._core.digests import digest, field_digests
from checkpace._core.findings import Finding, FindingLog
from checkpace._core.vocabulary import ResumeVerdict
from checkpace._core.wording import counted, listing
from checkpace._pacing.ledger import EarlierSave, LedgerWriter

_TRACED_STEPS = 3
_RECENT_LOSSES = 20
_FEWEST_LOSSES = 5
_CLOSE = 0.02
"""An accelerator's kernels may add in another order, which moves a loss by less than this share."""


class ResumeCheck:
    """Traces steps on rank 0, and judges the first ones after a restore."""

    def __init__(self, writer: LedgerWriter, log: FindingLog) -> None:
        self.optimizers: Sequence[Any] = ()
        """Those whose learning rates are traced."""
        self.expects_change = False
        """Whether the user has asked for other settings, so that a difference is no surprise."""
        self.steps_to_trace = 0
        self.result: ledger.Resumed | None = None
        self._writer, self._log = writer, log
        self._losses: deque[Any] = deque(maxlen=_RECENT_LOSSES)
        self._loss: Any = None
        self._batches: list[list[str]] = []
        self._rates: list[float] | None = None
        self._resumed_step: int | None = None
        self._earlier = EarlierSave()
        self._traces: list[ledger.Trace] = []

    def restored(self, step: int, earlier: EarlierSave) -> None:
        """Begin to check a resume from `step`."""
        self._resumed_step, self._earlier = step, earlier
        self._losses.extend(earlier.losses)
        self.trace_next_steps()

    def trace_next_steps(self) -> None:
        if self._writer.takes_all_records:
            self.steps_to_trace, self._loss = _TRACED_STEPS, None

    def note_batch(self, batch: Any) -> None:
        """Take a batch of the step that is beginning, or None if the loop fetches its own."""
        if not self.steps_to_trace:
            return
        if batch is not None:
            self._batches.append(field_digests(batch))
        if self._rates is None:
            groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
            self._rates = _finite_numbers([group.get("lr") for group in groups[:16]])

    def note_loss(self, loss: Any) -> None:
        """Keep a step's loss. Reading it would wait for the accelerator, so that comes later."""
        self._loss = loss
        self._losses.append(loss)

    def recent_losses(self) -> list[float]:
        return _finite_numbers(self._losses) if self._writer.takes_all_records else []

    def step_ended(self, step: int) -> None:
        """Write the trace of a step, while there are steps to trace."""
        self.steps_to_trace -= 1
        loss = _number(self._loss)
        trace = ledger.Trace(
            step=step,
            batch=digest(self._batches) if self._batches else None,
            rates=self._rates or [],
            loss=loss if loss is None or math.isfinite(loss) else repr(loss),
        )
        self._batches, self._rates, self._loss = [], None, None
        if trace.batch or trace.rates or trace.loss is not None:
            self._writer.add(trace)
        if self._resumed_step is not None:
            self._traces.append(trace)
            if len(self._traces) == _TRACED_STEPS:
                self.conclude()

    def conclude(self) -> None:
        """Judge the resume by the steps that have been traced, if there are any."""
        step, traces = self._resumed_step, self._traces
        if step is None or not traces:
            return
        self._resumed_step = None
        result = _compare(step, traces, self._earlier.traces)
        self.result = result = result or _judge_loss(step, traces, self._earlier.losses)
        self._writer.add(result)
        if result.verdict in ("differs", "implausible") and not self.expects_change:
            self._log.add(
                Finding(
                    code="resume_differs",
                    message=f"{result.detail} Something that training depends on was not restored, "
                    "or the script has changed. `checkpace drill` can show which part.",
                )
            )


def _compare(
    step: int, traces: list[ledger.Trace], earlier: dict[int, ledger.Trace]
) -> ledger.Resumed | None:
    """Compare the steps that both attempts took. Return None if they have nothing to compare."""
    compared: dict[str, None] = {}
    repeated = [trace for trace in traces if trace.step in earlier]
    verdict: ResumeVerdict = "same"
    for now in repeated:
        then = earlier[now.step]
        for name, before, after in (
            ("batch", then.batch, now.batch),
            ("learning rate", then.rates or None, now.rates or None),
            ("loss", then.loss, now.loss),
        ):
            if before is None or after is None:
                continue
            compared[name] = None
            if before == after:
                continue
            if isinstance(before, float) and isinstance(after, float):
                if math.isclose(before, after, rel_tol=_CLOSE):
                    verdict = "close"
                    continue
                before, after = f"{before:.6g}", f"{after:.6g}"
            values = "" if name == "batch" else f": {after}, where it was {before}"
            detail = f"Step {now.step} has another {name} than in the last attempt{values}."
            return ledger.Resumed(step, "differs", len(repeated), detail)
    if not compared:
        return None
    nearly = f", the loss to within {_CLOSE:.0%}" if verdict == "close" else ""
    steps = counted(len(repeated), "step")
    detail = f"In {steps} it repeated the last attempt's {listing(compared)}{nearly}."
    return ledger.Resumed(step, verdict, len(repeated), detail)


def _judge_loss(step: int, traces: list[ledger.Trace], before: list[float]) -> ledger.Resumed:
    """Tell whether the first losses could have followed those before the save."""
    losses = [float(trace.loss) for trace in traces if trace.loss is not None]
    if not losses or len(before) < _FEWEST_LOSSES:
        return ledger.Resumed(
            step, "unchecked", 0, "No step was repeated, and too few losses were recorded."
        )
    low, high, now = min(before), max(before), mean(losses)
    # A lost weight sends the loss far up. Noise, or a harder stretch of data, moves it far less.
    limit = high + max(2 * (high - low), 0.25 * abs(high))
    detail = f"The loss is {now:.4g}, and was {low:.4g} to {high:.4g} before the save."
    return ledger.Resumed(step, "plausible" if now <= limit else "implausible", 0, detail)


def _number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        return None


def _finite_numbers(values: Any) -> list[float]:
    return [
        number for number in map(_number, values) if number is not None and math.isfinite(number)
    ]
