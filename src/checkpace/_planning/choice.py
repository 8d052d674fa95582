"""The rule that picks a fixed interval: constraints first, and then the tolerance."""

import math
from dataclasses import dataclass

import numpy as np

from checkpace._core.documents.plan import PlanInputs
from checkpace._core.solve import boundary
from checkpace._core.vocabulary import HOUR, MINUTE
from checkpace._planning.constraints import Constraints
from checkpace._planning.losses import LossModel

ROUND_INTERVALS_S = (
    *(unit * count for unit in (1.0, MINUTE) for count in (1, 2, 5, 10, 15, 20, 30, 45)),
    *(HOUR * count for count in (1, 1.5, 2, 3, 4, 6, 8, 12, 24)),
)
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


def _within_limits(model: LossModel, constraints: Constraints, tolerance: float) -> list[float]:
    """The default candidates, and the limit itself where that is clearly better than they are."""
    step_s = constraints.limits.step_time_s

    def in_steps(interval_s: float) -> float:
        if not step_s:
            return interval_s
        whole_s = constraints.in_steps(interval_s)
        if model.name == "empirical" and interval_s == model.optimum_s:
            # Rounding up could carry a save past a lifetime cap.
            return min(whole_s, max(interval_s // step_s, 1) * step_s, key=model.total)
        return interval_s if abs(whole_s / interval_s - 1) < _SAME_IN_STEPS else whole_s

    candidates = set(map(in_steps, default_candidates(model.optimum_s)))
    if step_s and len(candidates) < 3:
        candidates |= {step_s, 2 * step_s, 3 * step_s}
    if constraints.feasible and constraints.rejected_by(model.optimum_s):
        nearest_s = in_steps(constraints.nearest(model.optimum_s))
        feasible = np.array([each for each in candidates if not constraints.rejected_by(each)])
        if model.total(nearest_s) + tolerance < model.fixed(feasible).total.min(initial=np.inf):
            candidates.add(nearest_s)
    return list(candidates)


def choose(model: LossModel, constraints: Constraints, inputs: PlanInputs) -> Choice:
    candidates = list(inputs.candidates_s) or _within_limits(model, constraints, inputs.tolerance)
    candidates = sorted({*candidates, *filter(None, [inputs.current_s])})
    feasible = np.array([each for each in candidates if not constraints.rejected_by(each)])
    if not len(feasible):
        return Choice(candidates, None, math.inf)
    losses = model.fixed(feasible).total
    near = feasible[losses <= losses.min() + inputs.tolerance + _ROUNDING].tolist()
    # The tolerance exists to avoid churn, so an interval that is good enough stays.
    interval_s = inputs.current_s if inputs.current_s in near else max(near)
    return Choice(candidates, interval_s, float(losses.min()))


def tolerated_range(model: LossModel, tolerance: float) -> tuple[float, float | None]:
    """The intervals on either side of the optimum that are within the tolerance of it."""
    best_s = model.optimum_s
    ceiling = model.total(best_s) + tolerance

    def end(factor: float) -> float | None:
        # The grid finds the first crossing, as a jagged loss may cross more than once.
        grid = best_s * np.geomspace(1, factor, 400)
        outside = np.flatnonzero(model.fixed(grid).total[1:] > ceiling)
        if not len(outside):
            return None
        inside_s, outside_s = grid[outside[0] : outside[0] + 2]
        return boundary(lambda each: model.total(each) <= ceiling, inside_s, outside_s, 10)

    return end(1e-4) or best_s * 1e-4, end(1e4)
