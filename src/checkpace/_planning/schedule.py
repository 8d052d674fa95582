"""Find the intervals that suit each age of an attempt, by dynamic programming."""

import math
from dataclasses import replace

import numpy as np

from checkpace._core import intervals
from checkpace._core.vocabulary import DAY, MINUTE
from checkpace._planning.choice import rounded
from checkpace._planning.constraints import Constraints
from checkpace._planning.losses import (
    ROUND_INTERVALS_S,
    LossModel,
    Schedule,
    fallback_share,
    rescued_share,
)
from checkpace._planning.survival import Floats, Survival

_MOST_SAVES = 1500
"""The schedule's last interval repeats after about this many, or once few attempts are left."""
_NEGLIGIBLE_HAZARD = math.log(1e5)
"""The cumulative hazard that leaves one attempt in 100,000."""
_FEW_LEFT = 0.005
_GRID_POINTS_IN_INTERVAL = 10
_REACH = 8 * _GRID_POINTS_IN_INTERVAL
"""How many points of the grid ahead the next save may be."""
_RISK_OF_ANY_AGE = 0.1
_INFANCY_S = 20 * MINUTE
"""With `_RISK_OF_ANY_AGE`, a growing schedule allows for a hazard of 0.1 / (age + 20 minutes)."""
_OLDEST_S = 90 * DAY


def best_schedule(model: LossModel, shortest_s: float, longest_s: float) -> Schedule | None:
    """Maximise the sum of (work of segment k) x S(time at which checkpoint k is durable).

    S counts the attempts that will be interrupted. For the others a save only costs its time.
    A state is the age at which training resumes after a save. Under a constant hazard the best
    interval never changes, so past the last change of hazard one interval repeats.
    """
    # The job may outlive every attempt in the log, so the schedule must not wind down there.
    model = replace(model, survival=model.survival.until(math.inf).hedged(model.cliffs))
    costs, survival = model.costs, model.survival
    ages, horizon = _grid(model, shortest_s, longest_s)
    rescued = rescued_share(costs)
    risk = fallback_share(costs)
    cut_short = survival.interrupted

    def reward(work: Floats, alive: Floats, at_risk: Floats, next_at_risk: Floats) -> Floats:
        """Give what a save is worth: the work that it keeps, less its cost to other attempts.

        `alive` is the chance that it becomes durable, and `at_risk` that an interruption follows.
        """
        exposed = (1 - rescued) * at_risk
        kept = work * exposed - costs.save_s * (alive - exposed)
        return kept - risk * work * (at_risk - next_at_risk)

    def repeating(age: Floats, work: Floats) -> Floats:
        """Give the worth of all the saves from this age on, at one interval."""
        period = work + costs.save_s
        first = age + period + costs.lag_s
        saves = cut_short.series(first, period)
        return reward(work, survival.series(first, period), saves, saves - cut_short(first))

    # From the horizon on, one interval repeats.
    usual = _interval_at_hazard(model, float(survival.hazard(ages[horizon] + costs.lag_s)))
    options = np.clip(usual * np.geomspace(1 / 16, 16, 161), shortest_s, longest_s)
    last_s = options[repeating(ages[horizon], options).argmax()]
    value = np.zeros(len(ages))
    value[horizon:] = repeating(ages[horizon:], last_s)

    # Before it, each state has a row of the states that the next save could lead to.
    following = np.minimum(np.arange(horizon)[:, None] + np.arange(1, _REACH + 1), len(ages) - 1)
    work = ages[following] - ages[:horizon, None] - costs.save_s
    durable = ages[following] + costs.lag_s
    next_at_risk = cut_short(durable + work + costs.save_s) if risk else work
    rewards = reward(work, survival(durable), cut_short(durable), next_at_risk)
    rewards[(work < shortest_s - 1e-6) | (work > longest_s + 1e-6) | (work <= 0)] = -np.inf
    choice = np.zeros(horizon, int)
    for state in range(horizon - 1, -1, -1):
        totals = rewards[state] + value[following[state]]
        choice[state] = best = totals.argmax()
        value[state] = totals[best]
    if not np.isfinite(value[0]):
        return None

    schedule, state = [], 0
    while state < horizon:
        schedule.append(work[state, choice[state]])
        state = following[state, choice[state]]
    intervals_s = _rounded(_with_safe_end(model, schedule, last_s))
    return _without_repeats(np.clip(intervals_s, shortest_s, longest_s).tolist())


def growing_schedule(model: LossModel, shortest_s: float, longest_s: float) -> Schedule | None:
    """Find a schedule of round intervals that never shorten.

    The bumps in one log's hazard belong to its users' bugs, and the next month has others. So the
    hazard is made to fall steadily, and every doubling of age keeps some risk.
    """
    survival = model.survival.falling()
    oldest_s = min(survival.until_s, _OLDEST_S)
    ages = np.geomspace(_INFANCY_S, max(oldest_s, _INFANCY_S), 24)
    edges = np.unique(np.r_[survival.edges, ages])
    least = _RISK_OF_ANY_AGE / (edges + _INFANCY_S)
    survival = survival.with_hazards(edges, np.maximum(survival.hazard(edges), least))
    ideal = best_schedule(replace(model, survival=survival), shortest_s, longest_s)
    if ideal is None:
        return None
    rounds = np.array(ROUND_INTERVALS_S)
    nearest = rounds[np.abs(np.log(np.array(ideal)[:, None] / rounds)).argmin(axis=1)]
    # The lowest from each save on, so that one long interval does not lengthen all that follow.
    growing = np.minimum.accumulate(nearest[::-1])[::-1]
    return _without_repeats(np.clip(growing, shortest_s, longest_s).tolist())


def _rounded(schedule: list[float]) -> list[float]:
    """Round each interval, and carry the difference so that no save drifts from its age."""
    result, carried_s = [], 0.0
    for interval_s in schedule[:-1]:
        result.append(rounded(max(interval_s + carried_s, interval_s / 2)))
        carried_s += interval_s - result[-1]
    return [*result, rounded(schedule[-1])]


def _without_repeats(schedule: list[float]) -> Schedule | None:
    """Drop the repeats of the last interval. If no other is left, there is no schedule."""
    while len(schedule) > 1 and schedule[-1] == schedule[-2]:
        schedule.pop()
    return tuple(schedule) if len(schedule) > 1 else None


def _with_safe_end(model: LossModel, schedule: list[float], last_s: float) -> list[float]:
    """End a schedule with the mean rate's interval, if its own last one is much shorter.

    An attempt that outlives nearly all others shows that the model does not hold for it. At a
    cap's hazard it would do nothing but save.
    """
    usual = _interval_at_hazard(model, 1 / model.mtbf_s)
    if last_s > 0.7 * usual:
        return [*schedule, last_s]
    costs = model.costs
    work = np.r_[schedule, np.full(_MOST_SAVES, last_s)]
    durable = costs.restore_s + costs.lag_s + np.cumsum(work + costs.save_s)
    lasting = Survival(model.survival.edges, model.survival.hazards)
    worthwhile = lasting(durable) > _FEW_LEFT * lasting(durable[:1])
    return [*work[worthwhile].tolist(), usual]


def in_whole_steps(schedule: Schedule, constraints: Constraints) -> Schedule:
    """Put each save on the last step before its planned age, so that rounding never adds up."""
    if not (step_s := constraints.limits.step_time_s):
        return schedule
    save_s, whole, spare_s = constraints.costs.save_s, [], 0.0
    for interval_s in schedule[:-1]:
        spare_s += interval_s + save_s
        work_s = min(spare_s - save_s, constraints.longest_s) // step_s * step_s
        if work_s > 0 and not constraints.rejected_by(work_s):
            whole.append(work_s)
            spare_s -= work_s + save_s
    return (*whole, constraints.in_steps(schedule[-1]))


def _interval_at_hazard(model: LossModel, hazard: float) -> float:
    """Give the best interval for a constant hazard."""
    exposed = max(1 - rescued_share(model.costs), 0.01)
    return intervals.exact(model.costs.save_s, 1 / (hazard * exposed))


def _grid(model: LossModel, shortest_s: float, longest_s: float) -> tuple[Floats, int]:
    """Lay out the ages at which a save may end, and find the index from which one interval repeats.

    The ages are a tenth of the local best period apart. Each change of hazard, less the lag, is
    among them, so that a save can land just before a cliff.
    """
    costs, survival = model.costs, model.survival
    bounds = np.unique(np.maximum(survival.edges - costs.lag_s, costs.restore_s))
    hazards = survival.hazard(bounds + costs.lag_s + 1e-6)
    best_s = np.clip(
        [_interval_at_hazard(model, hazard) for hazard in hazards], shortest_s, longest_s
    )
    steps = (best_s + costs.save_s) / _GRID_POINTS_IN_INTERVAL
    most = _MOST_SAVES * _GRID_POINTS_IN_INTERVAL
    # The last piece runs on a little, so that saves before it can choose where to land in it.
    ends = np.r_[bounds[1:], bounds[-1] + steps[-1] * (_REACH + 0.5)]
    ages = np.concatenate(
        [
            start + step * np.arange(min(math.ceil((end - start) / step), most + _REACH))
            for start, end, step in zip(bounds, ends, steps, strict=True)
        ]
    )[: most + _REACH]
    spent = survival.cumulative(ages) - survival.cumulative(ages[:1])
    horizon = min(
        int(np.searchsorted(ages, bounds[-1])),
        int(np.searchsorted(spent, _NEGLIGIBLE_HAZARD)),
        most,
    )
    return ages[: horizon + _REACH + 1], horizon
