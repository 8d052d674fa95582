"""Work out what the job would gain from a faster save, a faster restart, or saves on notices."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from checkpace._core.documents.plan import Decision, Improvement
from checkpace._core.documents.plan_inputs import PlanInputs
from checkpace._core.units import SHORTEST_S, read_duration
from checkpace._core.wording import format_duration, format_duration_for_flag
from checkpace._planning.adoption import adopt
from checkpace._planning.bill import job_gpus
from checkpace._planning.failure_model import FailureModel
from checkpace._planning.promise import promises

_ASYNCHRONOUS_COST = 0.15
"""As a share of a synchronous save's. CoreWeave's white paper has 17 s against 129 s."""
_NOTICES_SAVED = 0.9
_PREEMPTED_IF_UNKNOWN = 0.5


@dataclass(frozen=True)
class _JobChange:
    """A change to the job, in words, as flags, and as the inputs to plan with."""

    name: Literal["asynchronous_save", "faster_restart", "notices"]
    assumes: str
    flags: str = ""
    inputs: PlanInputs | None = None
    """None where there is nothing to change."""


def improvements(
    readings: Sequence[FailureModel], decision: Decision, inputs: PlanInputs
) -> tuple[Improvement, ...]:
    """Plan again with each change, by the same rule, and give what it gains over this plan."""
    if decision.expected is None:
        return ()
    estimate = readings[0].estimate
    gpus = job_gpus(inputs, estimate.gpus_per_node if estimate else None)
    found = []
    for change in _changes(readings[0], decision, inputs):
        gain = 0.0
        if change.inputs and (loss := _planned_loss(readings, change.inputs)) is not None:
            gain = max(min(decision.expected.total_loss, 1) - loss, 0.0)
        found.append(
            Improvement(
                name=change.name,
                assumes=change.assumes,
                flags=change.flags,
                gain=gain,
                gpu_hours_per_day=24 * gpus * gain if gpus else None,
                node_hours_per_day=24 * inputs.nodes * gain if inputs.nodes else None,
            )
        )
    return tuple(sorted(found, key=lambda improvement: -improvement.gain))


def _planned_loss(readings: Sequence[FailureModel], inputs: PlanInputs) -> float | None:
    adoption = adopt(readings, inputs)
    if adoption.adopted is None:
        return None
    model = adoption.central.model
    return promises(readings[0], model, adoption.constraints, [adoption.adopted])[0].total_loss


def _changes(
    failures: FailureModel, decision: Decision, inputs: PlanInputs
) -> Iterator[_JobChange]:
    yield _asynchronous_save(inputs)
    yield _faster_restart(failures, decision, inputs)
    yield _notices(failures, decision, inputs)


def _with_times(inputs: PlanInputs, **times_s: float) -> tuple[str, PlanInputs]:
    """Give the flags for these times, and the inputs that typing those flags would give."""
    texts = {name: format_duration_for_flag(time_s) for name, time_s in times_s.items()}
    flags = " ".join(f"--{name} {text}" for name, text in texts.items())
    update = {f"{name}_s": read_duration(text) for name, text in texts.items()}
    return flags, inputs.model_copy(update=update)


def _asynchronous_save(inputs: PlanInputs) -> _JobChange:
    if inputs.lag_s:
        return _JobChange("asynchronous_save", "the save is asynchronous already")
    save_s = max(_ASYNCHRONOUS_COST * inputs.save_s, SHORTEST_S)
    flags, changed = _with_times(inputs, save=save_s, lag=inputs.save_s)
    assumes = (
        f"a save then adds {_ASYNCHRONOUS_COST:.0%} of its present "
        f"{format_duration(inputs.save_s)}, and takes as long as now to become durable"
    )
    return _JobChange("asynchronous_save", assumes, flags, changed)


def _faster_restart(failures: FailureModel, decision: Decision, inputs: PlanInputs) -> _JobChange:
    wait_s, limit = decision.downtime_s or 0.0, decision.time_limit
    if limit and limit.limit_s < failures.mtbf.planning_s:
        # Most relaunches then follow the time limit, and not an interruption.
        wait_s = limit.wait_s
    halved = {}
    parts = []
    if inputs.restore_s:
        halved["restore"] = inputs.restore_s / 2
        parts.append(f"the restore ({format_duration(inputs.restore_s)})")
    if wait_s:
        halved["downtime"] = wait_s / 2
        parts.append(f"the wait for a relaunch ({format_duration(wait_s)})")
    if not halved:
        return _JobChange("faster_restart", "the plan has no --restore or --downtime to shorten")
    flags, changed = _with_times(inputs, **halved)
    verb = "are" if len(parts) > 1 else "is"
    return _JobChange("faster_restart", f"{' and '.join(parts)} {verb} halved", flags, changed)


def _notices(failures: FailureModel, decision: Decision, inputs: PlanInputs) -> _JobChange:
    preempted = _preempted_share(failures)
    share = round(_NOTICES_SAVED * (_PREEMPTED_IF_UNKNOWN if preempted is None else preempted), 2)
    if not share:
        return _JobChange("notices", "preemptions give notice, and the log has next to none")
    if decision.notices and decision.notices.share >= share:
        return _JobChange("notices", "the plan counts them already")
    needed_s = (inputs.step_time_s or 0) + inputs.save_s + inputs.lag_s
    flags, changed = _with_times(inputs, grace=max(needed_s, inputs.grace_s or 0))
    source = "a guess, as there is no log" if preempted is None else "as in the log"
    assumes = (
        f"{share / _NOTICES_SAVED:.0%} of interruptions are preemptions ({source}), each gives "
        f"{format_duration(needed_s, up=True)} of notice, and {_NOTICES_SAVED:.0%} of those saves "
        "succeed"
    )
    changed = changed.model_copy(update={"notice_share": share})
    return _JobChange("notices", assumes, f"--notice-share {share:.0%} {flags}", changed)


def _preempted_share(failures: FailureModel) -> float | None:
    """Give the share of interruptions that are preemptions, or None if there is no log."""
    estimate = failures.estimate
    if estimate is None:
        return None
    preemption = estimate.causes.get("preemption")
    if not (estimate.mtbf and preemption and preemption.mtbf and preemption.mtbf.mtbf_s):
        return 0.0
    return min(estimate.mtbf.planning_s / preemption.mtbf.mtbf_s, 1.0)
