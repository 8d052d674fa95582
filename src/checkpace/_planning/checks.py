"""Findings about a plan and the costs that it was given."""

from collections.abc import Iterator

from checkpace._core.documents.plan import Candidate, Decision, PlanInputs
from checkpace._core.findings import Finding
from checkpace._core.wording import exact_span, flag_span, span, volume
from checkpace._planning.losses import LossModel

_SLIP = 1.02
_WORTH_SAYING = 0.005
_FIRST_ORDER_LOSS = 0.2
_LOW_GOODPUT = 0.5


def check_inputs(inputs: PlanInputs) -> Iterator[Finding]:
    size, bandwidth = inputs.size_bytes, inputs.bandwidth_bytes_per_s
    if size and bandwidth and size / bandwidth > 1.01 * (inputs.save_s + inputs.lag_s):
        yield Finding(
            code="save_outruns_bandwidth",
            message=f"Writing {volume(size)} at {volume(bandwidth)}/s takes "
            f"{span(size / bandwidth)}, longer than --save and --lag together, so the loss is "
            "understated. If the save is asynchronous: "
            f"--lag {flag_span(size / bandwidth - inputs.save_s)}",
        )
    if inputs.capacity_bytes and not (inputs.keep or inputs.retain_s):
        yield Finding(
            code="retention_assumed",
            message="--capacity was checked against the least that can be held: one checkpoint "
            "and the one being written. If you keep more: --keep or --retain",
        )


def check_cliff(model: LossModel, adopted: Candidate) -> Iterator[Finding]:
    if model.name != "empirical":
        return
    longer_s, shorter_s = adopted.interval_s * _SLIP, adopted.interval_s / _SLIP**1.5
    if (excess := model.total(longer_s) - adopted.total_loss) > _WORTH_SAYING:
        yield Finding(
            code="near_a_cliff",
            message=f"The fixed interval of {exact_span(adopted.interval_s)} puts a save just "
            "before the age at which many attempts end. Running 2% late would lose "
            f"{excess * 100:.1f} points more. If your timing varies, use {exact_span(shorter_s)}, "
            f"which loses {model.total(shorter_s):.1%} and not {adopted.total_loss:.1%}.",
        )


def check_decision(decision: Decision, inputs: PlanInputs) -> Iterator[Finding]:
    if not (decision.expected and decision.interval_s):
        return
    loss = decision.expected.total_loss
    if decision.model == "first-order" and loss > _FIRST_ORDER_LOSS:
        yield Finding(
            code="first_order_inaccurate",
            message=f"The first-order model holds only for small losses, and this one is "
            f"{loss:.0%}. Use --model exact.",
        )
    elif 1 - loss < _LOW_GOODPUT:
        yield Finding(
            code="low_goodput",
            message=f"Even so, {loss:.0%} of the time is lost, which no interval can mend. "
            "Make saves and restarts faster, or the job smaller.",
        )
    if decision.load_risk and decision.load_risk.keep == 1:
        yield Finding(
            code="no_fallback",
            message="With one checkpoint kept, a failed load loses the whole run, and the losses "
            "shown assume an older one to fall back on. Keep another: --keep 2",
        )
    if limit_s := inputs.time_limit_s:
        if decision.last_save_s is None:
            yield Finding(
                code="time_limit_too_short",
                message=f"A time limit of {span(limit_s)} leaves no safe time for a restore, a "
                "step and a save. Ask for a longer one.",
            )
            return
        relaunch = 1 - (decision.last_save_s - inputs.restore_s) / limit_s
        if relaunch > _WORTH_SAYING:
            yield Finding(
                code="time_limit_loss",
                message=f"The goodput shown is for a job with no time limit. Stopping and "
                f"restoring every {span(limit_s)} costs up to {relaunch:.1%} more, and any wait "
                "in the queue besides. A longer limit would lower that.",
            )
        if inputs.restore_s + decision.interval_s >= decision.last_save_s:
            yield Finding(
                code="only_last_save",
                message="The time limit comes before the first periodic save, so the last save "
                "is the only one. Without it the job never advances: make sure that it happens.",
            )
