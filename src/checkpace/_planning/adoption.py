"""What a plan adopts: a fixed interval, and a schedule where one is better."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from checkpace._core import intervals
from checkpace._core.documents.plan import PlanInputs, ScenarioName
from checkpace._planning.choice import Case, Choice, choose_for_all
from checkpace._planning.constraints import Constraints
from checkpace._planning.losses import LossModel
from checkpace._planning.outlook import Outlook
from checkpace._planning.replay import Schedule
from checkpace._planning.schedule import best_schedule, growing_schedule, in_whole_steps
from checkpace._planning.sensitivity import case_of, ends_of

_CLEAR_FALL = 2.0
_WORTH_THE_BUMPS = 0.1
"""The share of the loss that a schedule must save to replace a growing one."""
_Finder = Callable[[LossModel, float, float], Schedule | None]


@dataclass(frozen=True)
class Adoption:
    central: Case
    ends: dict[ScenarioName, Case]
    readings: Sequence[Case]
    """The other readings of the log."""
    constraints: Constraints
    choice: Choice
    schedule: Schedule | None = None

    @property
    def adopted(self) -> Schedule | None:
        return self.schedule or ((self.choice.interval_s,) if self.choice.interval_s else None)

    def worst_excess(self, schedule: Schedule) -> float:
        cases = (self.central, *self.ends.values(), *self.readings)
        return max(case.excess(schedule) for case in cases)


def adopt(outlooks: Sequence[Outlook], inputs: PlanInputs) -> Adoption:
    """The first outlook is the one with the most interruptions."""
    central, *readings = (case_of(outlook.model(inputs), inputs) for outlook in outlooks)
    constraints = Constraints(inputs, central.model.costs)
    ends = ends_of(central.model, outlooks[0].mtbf, inputs)
    if not inputs.logs:
        return Adoption(central, ends, readings, constraints, central.choice)
    choice = choose_for_all(central, [*ends.values()], readings, constraints, inputs)
    fixed = Adoption(central, ends, readings, constraints, choice)
    if central.model.name != "empirical" or inputs.candidates_s:
        return fixed
    schedule = None if inputs.fixed else _better_schedule(fixed, inputs)
    is_set_by_hand = (schedule or inputs.fixed) and choice.interval_s != inputs.current_s
    if is_set_by_hand and not central.model.cap_s and _hazard_falls(central.model):
        choice = replace(choice, interval_s=choice.safest_s)
    return replace(fixed, choice=choice, schedule=schedule)


def _better_schedule(fixed: Adoption, inputs: PlanInputs) -> Schedule | None:
    """Give the schedule to adopt, unless the fixed interval should stand."""
    if (interval_s := fixed.choice.interval_s) is None:
        return None
    model = fixed.central.model
    # What a schedule that follows every bump in the hazard must gain. It may only have learnt
    # this log's luck, except at a cap, where it is safer than any fixed interval.
    margin = 0.0 if model.cap_s else inputs.tolerance
    adopted: Schedule = (interval_s,)
    if not model.cap_s and _hazard_falls(model):
        growing = _least_excess(fixed, growing_schedule)
        allowed = max(fixed.worst_excess(adopted), inputs.tolerance)
        if growing and fixed.worst_excess(growing) <= allowed:
            adopted = growing
            margin = max(margin, _WORTH_THE_BUMPS * fixed.central.choice.lowest_loss)
    free = _least_excess(fixed, best_schedule)
    if free and fixed.worst_excess(free) + margin < fixed.worst_excess(adopted):
        adopted = free
    if interval_s == inputs.current_s:
        gain = fixed.central.excess((interval_s,)) - fixed.central.excess(adopted)
        if gain <= inputs.tolerance:
            return None
    return adopted if len(adopted) > 1 else None


def _hazard_falls(model: LossModel) -> bool:
    hazards = model.survival.falling().hazards
    return bool(hazards[0] > _CLEAR_FALL * hazards[-1])


def _least_excess(fixed: Adoption, find: _Finder) -> Schedule | None:
    """Find a schedule for each model, and keep the one whose worst excess loss is least."""
    constraints, found = fixed.constraints, []
    for model in _models_to_try(fixed):
        ideal = find(model, constraints.shortest_s, constraints.longest_s)
        if ideal and len(schedule := in_whole_steps(ideal, constraints)) > 1:
            found.append((fixed.worst_excess(schedule), schedule))
    return min(found)[1] if found else None


def _models_to_try(fixed: Adoption) -> Iterator[LossModel]:
    """Give the central model, and for each other reading some that lie between the two."""
    model = fixed.central.model
    yield model
    young_s = 2 * intervals.young(model.costs.save_s, model.mtbf_s)
    for other in fixed.readings:
        edges = np.unique(np.r_[model.survival.edges, other.model.survival.edges, young_s])
        ours, theirs = model.survival.hazard(edges), other.model.survival.hazard(edges)
        for share in (0.5, 0.85):
            # Early saves are few and cheap, so the young ages keep the higher hazard.
            hazards = np.where(edges < young_s, ours, (1 - share) * ours + share * theirs)
            yield replace(model, survival=model.survival.with_hazards(edges, hazards))
