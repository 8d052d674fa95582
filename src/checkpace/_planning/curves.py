"""Computes a stored plan's curves, which its document is too small to hold.

The model is built again from the plan's inputs and its fit, so a plan of any age has them.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from checkpace._core.documents.plan import Plan, Scenario
from checkpace._core.vocabulary import DAY
from checkpace._planning.constraints import Constraints
from checkpace._planning.failure_model import stored_model
from checkpace._planning.losses import Losses, LossModel
from checkpace._planning.survival import Floats

_POINTS = 800
_REACH = 8
"""The curves go at least this many times below and above the best interval."""
_NEVER = 1e6
"""A mean time this many times its lower bound stands for a job that is never interrupted."""


class RuledOut(NamedTuple):
    """A limit rules out the intervals in this range."""

    limit: str
    from_s: float
    to_s: float


@dataclass(frozen=True)
class PlanCurves:
    """Each array has a value for each of `intervals_s`."""

    intervals_s: Floats
    losses: Losses
    least_loss: Floats
    worst_loss: Floats
    """With `least_loss`, this is the total at the two ends of the failure rate's range."""
    saves_per_day: Floats
    bytes_per_day: Floats | None
    bytes_held: Floats | None
    ruled_out: list[RuledOut]
    other_loss_at_optimum: float | None
    """This is the model's loss at the best interval, where that differs from the plan's."""


def plan_curves(plan: Plan) -> PlanCurves:
    """Compute the loss and the storage over a range that holds every interval the plan names."""
    model = stored_model(plan)
    constraints = Constraints(plan.inputs, model.costs)
    intervals_s = _intervals(plan, model, constraints)
    shortest_mtbf_s, longest_mtbf_s = _mtbf_range(plan, model)
    bytes_per_day = bytes_held = None
    if size := plan.inputs.size_bytes:
        bytes_per_day = size * DAY / intervals_s
        bytes_held = np.array([constraints.retained(interval_s) for interval_s in intervals_s])
    return PlanCurves(
        intervals_s=intervals_s,
        losses=model.fixed(intervals_s),
        least_loss=model.at_mtbf(longest_mtbf_s).fixed(intervals_s).total,
        worst_loss=model.at_mtbf(shortest_mtbf_s).fixed(intervals_s).total,
        saves_per_day=DAY / intervals_s,
        bytes_per_day=bytes_per_day,
        bytes_held=bytes_held,
        ruled_out=_ruled_out(constraints, intervals_s[0], intervals_s[-1]),
        other_loss_at_optimum=_other_loss_at_optimum(plan, model),
    )


def _intervals(plan: Plan, model: LossModel, constraints: Constraints) -> Floats:
    best_s = plan.optimum_s or model.optimum_s
    marked_s = [time_s for time_s in (best_s, plan.interval_s, plan.inputs.current_s) if time_s]
    named_s = [*marked_s, *plan.inputs.candidates_s]
    if not plan.interval_s:
        # With no feasible interval, the limits that clash are what there is to see.
        limits_s = (constraints.shortest_s, constraints.longest_s)
        named_s += [limit_s for limit_s in limits_s if 0 < limit_s < math.inf]
    from_s = min(best_s / _REACH, min(named_s) / 1.5)
    to_s = max(best_s * _REACH, max(named_s) * 1.5)
    # With the marked intervals among its points, the curve meets them even beside a lifetime cap.
    return np.unique([*np.geomspace(from_s, to_s, _POINTS), *marked_s])


def _mtbf_range(plan: Plan, model: LossModel) -> tuple[float, float]:
    """Give the mean time's 95% interval, or half and twice a mean time that was typed."""
    if not (plan.mtbf and plan.mtbf.low_s):
        return model.mtbf_s / 2, model.mtbf_s * 2
    return plan.mtbf.low_s, plan.mtbf.high_s or plan.mtbf.low_s * _NEVER


def _ruled_out(constraints: Constraints, from_s: float, to_s: float) -> list[RuledOut]:
    ranges = []
    if constraints.shortest_s > from_s:
        limit = max(constraints.floors, key=lambda name: constraints.floors[name])
        ranges.append(RuledOut(limit, from_s, min(constraints.shortest_s, to_s)))
    if constraints.longest_s < to_s:
        ranges.append(RuledOut("rpo", max(constraints.longest_s, from_s), to_s))
    return ranges


def _other_loss_at_optimum(plan: Plan, model: LossModel) -> float | None:
    if not plan.optimum:
        return None
    loss = model.total(plan.optimum.interval_s)
    stored = plan.optimum.total_loss - plan.optimum.added_loss
    return None if math.isclose(loss, stored, rel_tol=1e-3) else loss


def end_scenarios(plan: Plan) -> list[Scenario]:
    """Give the plan's scenarios at a higher and at a lower failure rate, if it has both."""
    scenarios = plan.sensitivity.scenarios if plan.sensitivity else ()
    by_name = {scenario.name: scenario for scenario in scenarios}
    if "low" in by_name and "high" in by_name:
        return [by_name["low"], by_name["high"]]
    if "half" in by_name and "double" in by_name:
        return [by_name["half"], by_name["double"]]
    return []


def gains_at_the_ends(plan: Plan, current_s: float) -> list[float]:
    """Compute the share of wall time that leaving `current_s` gains, in each of `end_scenarios`."""
    model = stored_model(plan)
    current = plan.candidate(current_s)
    added_loss = current.added_loss if current else 0.0
    return [
        model.at_mtbf(scenario.mtbf_s).total(current_s) + added_loss - scenario.total_loss
        for scenario in end_scenarios(plan)
    ]
