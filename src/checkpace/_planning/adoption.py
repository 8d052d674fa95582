"""What a plan adopts: a fixed interval, and a schedule where one is better."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from checkpace._core.documents.plan import PlanInputs, ScenarioName
from checkpace._planning.choice import Case, Choice, choose_for_all
from checkpace._planning.constraints import Constraints
from checkpace._planning.losses import LossModel
from checkpace._planning.outlook import Outlook
from checkpace._planning.replay import Schedule
from checkpace._planning.schedule import best_schedule, in_whole_steps
from checkpace._planning.sensitivity import case_of, ends_of

_GROWING = 1.5
"""A schedule grows if it ends on an interval of this many times its first."""
_ROUNDING = 1e-9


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
    if central.model.name != "empirical" or inputs.fixed or inputs.candidates_s:
        return fixed
    return replace(fixed, schedule=_better_schedule(fixed, inputs))


def _better_schedule(fixed: Adoption, inputs: PlanInputs) -> Schedule | None:
    """Prefer a growing schedule that is no worse. Any other must gain more than the tolerance."""
    if (interval_s := fixed.choice.interval_s) is None:
        return None
    constraints, found = fixed.constraints, []
    for model in _models_to_try(fixed):
        ideal = best_schedule(model, constraints.shortest_s, constraints.longest_s)
        if ideal and len(schedule := in_whole_steps(ideal, constraints)) > 1:
            found.append((fixed.worst_excess(schedule), schedule))
    if not found:
        return None
    worst_excess, schedule = min(found)
    if worst_excess > fixed.worst_excess((interval_s,)):
        return None
    if schedule[-1] >= _GROWING * schedule[0] and interval_s != inputs.current_s:
        return schedule
    gain = fixed.central.excess((interval_s,)) - fixed.central.excess(schedule)
    return schedule if gain > inputs.tolerance + _ROUNDING else None


def _models_to_try(fixed: Adoption) -> Iterator[LossModel]:
    """Give the central model, and for each other reading some that lie between the two."""
    model = fixed.central.model
    yield model
    for other in fixed.readings:
        edges = np.unique(np.r_[model.survival.edges, other.model.survival.edges])
        ours, theirs = model.survival.hazard(edges), other.model.survival.hazard(edges)
        for share in (0.5, 0.85):
            hazards = (1 - share) * ours + share * theirs
            yield replace(model, survival=model.survival.with_hazards(edges, hazards))
