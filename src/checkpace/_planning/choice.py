"""The rule that picks a fixed interval: constraints first, and then the tolerance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from checkpace._core.documents.plan import PlanInputs
from checkpace._core.solve import boundary
from checkpace._core.vocabulary import MINUTE
from checkpace._planning.constraints import Constraints
from checkpace._planning.losses import ROUND_INTERVALS_S, LossModel
from checkpace._planning.survival import Floats

_ROUNDING = 1e-12
_SAME_IN_STEPS = 0.005


def default_candidates(optimum_s: float) -> list[float]:
    """The optimum and the round intervals up to twice it.

    Without that cap, the tolerance would adopt 8h where 85m is best (C = 5s, M = 30d).
    """
    found = {optimum_s, *(each for each in ROUND_INTERVALS_S if each <= 2 * optimum_s)}
    return sorted(found if len(found) >= 3 else found | {optimum_s / 4, optimum_s / 2})


@dataclass(frozen=True)
class Choice:
    candidates_s: list[float]
    interval_s: float | None
    lowest_loss: float
    """Of the feasible candidates."""
    safest_s: float | None = None


def rounded(interval_s: float) -> float:
    """Round to what a person would set: whole minutes from five on, or else two digits."""
    if interval_s >= 5 * MINUTE:
        return round(interval_s / MINUTE) * MINUTE
    return float(f"{interval_s:.2g}")


def _within_limits(model: LossModel, constraints: Constraints, inputs: PlanInputs) -> list[float]:
    """The default candidates, and the limit itself where that is clearly better than they are."""
    step_s = constraints.limits.step_time_s
    # A log never gives the rate well enough for the optimum's seconds to mean anything.
    optimum_s = rounded(model.optimum_s) if inputs.logs else model.optimum_s
    candidates = {_in_steps(constraints, t) for t in default_candidates(optimum_s)}
    if step_s and len(candidates) < 3:
        candidates |= {step_s, 2 * step_s, 3 * step_s}
    if constraints.feasible and constraints.rejected_by(optimum_s):
        nearest_s = _in_steps(constraints, constraints.nearest(model.optimum_s))
        losses = model.steady(np.array([nearest_s, *_feasible(constraints, [*candidates])]))
        if losses[0] + inputs.tolerance < losses[1:].min(initial=np.inf):
            candidates.add(nearest_s)
    return list(candidates)


def _in_steps(constraints: Constraints, interval_s: float) -> float:
    whole_s = constraints.in_steps(interval_s)
    return interval_s if abs(whole_s / interval_s - 1) < _SAME_IN_STEPS else whole_s


def _feasible(constraints: Constraints, candidates: Sequence[float]) -> list[float]:
    return [interval_s for interval_s in candidates if not constraints.rejected_by(interval_s)]


def choose(model: LossModel, constraints: Constraints, inputs: PlanInputs) -> Choice:
    """Choose for one failure rate, taken as known."""
    candidates = list(inputs.candidates_s) or _within_limits(model, constraints, inputs)
    candidates = sorted({*candidates, *filter(None, [inputs.current_s])})
    feasible = np.array(_feasible(constraints, candidates))
    if not len(feasible):
        return Choice(candidates, None, math.inf)
    losses = model.steady(feasible)
    interval_s = _adopt(feasible, losses - losses.min(), inputs)
    return Choice(candidates, interval_s, float(losses.min()))


def _adopt(feasible: Floats, excess: Floats, inputs: PlanInputs) -> float:
    """Take the longest interval whose excess loss is within the tolerance, or else the least."""
    near: list[float] = feasible[excess <= inputs.tolerance + _ROUNDING].tolist()
    if not near:
        return float(feasible[excess.argmin()])
    # The tolerance exists to avoid churn, so an interval that is good enough stays.
    return inputs.current_s if inputs.current_s and inputs.current_s in near else max(near)


@dataclass(frozen=True)
class Case:
    """One thing that the truth may be, with the choice that would be made if that were known."""

    model: LossModel
    choice: Choice
    _losses: dict[tuple[float, ...], float] = field(default_factory=dict)

    def excess(self, schedule_s: tuple[float, ...]) -> float:
        """Give the loss beyond the best fixed candidate's. A schedule's may be below zero."""
        if schedule_s not in self._losses:
            self._losses[schedule_s] = self.model.steady_scheduled(schedule_s)
        return self._losses[schedule_s] - self.choice.lowest_loss


def choose_for_all(
    central: Case,
    ends: Sequence[Case],
    readings: Sequence[Case],
    constraints: Constraints,
    inputs: PlanInputs,
) -> Choice:
    """Choose by each candidate's worst excess loss, over all that the log allows."""
    candidates = set(central.choice.candidates_s)
    if not inputs.candidates_s:
        # The best compromise lies between the readings' own optima, however far apart they are.
        longest_s = max((case.model.optimum_s for case in readings), default=0)
        candidates |= {_in_steps(constraints, t) for t in ROUND_INTERVALS_S if t <= longest_s}
    feasible = np.array(_feasible(constraints, sorted(candidates)))
    if not len(feasible):
        return central.choice
    cases = (central, *ends, *readings)
    excess = np.max([c.model.steady(feasible) - c.choice.lowest_loss for c in cases], axis=0)
    interval_s, safest_s = _adopt(feasible, excess, inputs), float(feasible[excess.argmin()])
    return Choice(sorted(candidates), interval_s, central.choice.lowest_loss, safest_s)


def tolerated_range(model: LossModel, tolerance: float) -> tuple[float, float | None]:
    """The intervals on either side of the optimum that are within the tolerance of it."""
    best_s = model.optimum_s
    if model.is_jagged:
        rounds = np.array(default_candidates(best_s)[-8:])
        losses = model.steady(rounds)
        near = rounds[losses <= losses.min() + tolerance]
        return float(near.min()), float(near.max())
    ceiling = model.total(best_s) + tolerance

    def end(factor: float) -> float | None:
        # The grid finds the first crossing, as the loss may cross more than once.
        grid = best_s * np.geomspace(1, factor, 200)
        outside = np.flatnonzero(model.fixed(grid).total[1:] > ceiling)
        if not len(outside):
            return None
        inside_s, outside_s = grid[outside[0] : outside[0] + 2]
        return boundary(lambda each: model.total(each) <= ceiling, inside_s, outside_s, 10)

    return end(1e-4) or best_s * 1e-4, end(1e4)
