"""The share of wall time that a way of checkpointing loses.

An attempt restores for R, then repeats T of work and C of saving, and a checkpoint is durable L
after its save. An interruption loses the work since the last durable one, and then D passes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from checkpace._core import intervals
from checkpace._core.documents.plan import Costs
from checkpace._core.vocabulary import MINUTE, Model
from checkpace._planning.survival import Floats, Survival

_MOST_DIPS = 12


class Losses(NamedTuple):
    save: Floats
    rework: Floats
    restart: Floats

    @property
    def total(self) -> Floats:
        return self.save + self.rework + self.restart


def rescued_share(costs: Costs) -> float:
    """The interruptions that lose no work: a notice led to a save, and that save loads."""
    return costs.notice_share * (1 - costs.load_risk)


def fallback_share(costs: Costs) -> float:
    """The interruptions that lose one more interval: their newest periodic save does not load."""
    return (1 - costs.notice_share) * costs.load_risk


def restore_mix(costs: Costs, within: Callable[[float], Floats]) -> list[tuple[float, Floats]]:
    """Each restore time with its probability.

    `within(t)` is the chance that an interruption comes at most t after a durable save. A
    checkpoint's age at the next launch is that time plus the downtime.
    """
    mix = [(t.restore_s, np.array(t.share)) for t in costs.restore_tiers if t.share is not None]
    rest = 1 - sum(float(share) for _, share in mix)
    ages = sorted((t.up_to_age_s, t.restore_s) for t in costs.restore_tiers if t.up_to_age_s)
    younger, rescued = np.array(0.0), rescued_share(costs)
    for age_s, restore_s in ages:
        if (spare := age_s - (costs.downtime_s or 0)) >= 0:
            share = rescued + (1 - rescued) * within(spare)
            mix.append((restore_s, rest * (share - younger)))
            younger = share
    return [*mix, (costs.restore_s, rest * (1 - younger))]


@dataclass(frozen=True)
class _Pace:
    """Some opening intervals, and then one that repeats (for each element of `repeating`)."""

    opening: Floats
    repeating: Floats
    costs: Costs
    survival: Survival

    def reached(self, shift: float) -> tuple[Floats, Floats]:
        """The chance of living until `shift` past each opening save's end, and the sum of that
        over all later saves."""
        period = self.repeating + self.costs.save_s
        if not len(self.opening):
            return self.opening, self.survival.series(period + shift, period)
        ends = np.cumsum(self.opening + self.costs.save_s)
        later = self.survival.series(ends[-1] + period + shift, period)
        return self.survival(ends + shift), later

    def count(self, shift: float) -> Floats:
        opening, later = self.reached(shift)
        return later + float(opening.sum())

    def within(self, time_s: float) -> Floats:
        """The chance that the interruption comes at most this long after a durable save."""
        costs, survival = self.costs, self.survival
        period = self.repeating + costs.save_s
        durable = costs.restore_s + costs.lag_s + np.cumsum(self.opening + costs.save_s)
        following = np.diff(durable, append=durable[-1:] + period[:1]) if len(durable) else durable
        opening = survival(durable) - survival(durable + np.minimum(time_s, following))
        first = costs.restore_s + costs.lag_s + (self.opening + costs.save_s).sum() + period
        later = survival.series(first, period) - survival.series(
            first + np.minimum(time_s, period), period
        )
        return later + float(opening.sum())


@dataclass(frozen=True)
class LossModel:
    name: Model
    costs: Costs
    mtbf_s: float
    survival: Survival

    def at_mtbf(self, mtbf_s: float) -> "LossModel":
        return LossModel(self.name, self.costs, mtbf_s, self.survival.scaled(self.mtbf_s / mtbf_s))

    def fixed(self, interval_s: Floats) -> Losses:
        if self.name == "first-order":
            return self._first_order(interval_s)
        return self._renewal(_Pace(np.empty(0), interval_s, self.costs, self.survival))

    def total(self, interval_s: float) -> float:
        return float(self.fixed(np.array([interval_s])).total[0])

    def scheduled(self, schedule_s: Sequence[float]) -> tuple[Losses, float]:
        """The losses, and the mean interval."""
        pace = _Pace(
            np.array(schedule_s[:-1]), np.array(schedule_s[-1:]), self.costs, self.survival
        )
        opening, later = pace.reached(self.costs.restore_s + self.costs.lag_s)
        saves = float(opening.sum() + later[0])
        work = float(opening @ pace.opening + later[0] * schedule_s[-1])
        return self._renewal(pace), work / saves if saves else schedule_s[0]

    @cached_property
    def optimum_s(self) -> float:
        costs = self.costs
        plain = not (costs.notice_share or costs.load_risk or costs.restore_tiers)
        if plain and self.name != "empirical":
            closed_form = intervals.exact if self.name == "exact" else intervals.young
            return closed_form(costs.save_s, self.mtbf_s)
        young = intervals.young(costs.save_s, self.mtbf_s)
        longest_s = 30 * young / max(1 - rescued_share(costs), 0.1) ** 0.5
        best_s = self.best_between(min(young, self.mtbf_s) / 30, longest_s)
        if self.name != "empirical" or best_s < MINUTE:
            return best_s
        # Beside a lifetime cap even a second matters, so this must be exactly what is printed.
        return min((best_s // 1, best_s // 1 + 1), key=self.total)

    def best_between(self, shortest_s: float, longest_s: float) -> float:
        """By grids, not by descent: a lifetime cap makes the loss jagged."""
        grid = np.geomspace(shortest_s, longest_s, 600)
        loss = self.fixed(grid).total
        dips = np.flatnonzero(np.diff(np.sign(np.diff(np.r_[np.inf, loss, np.inf]))) > 0)
        centres, reach = grid[dips[np.argsort(loss[dips])[:_MOST_DIPS]]], grid[1] / grid[0]
        for _ in range(3):
            grids = np.outer(centres, np.geomspace(1 / reach, reach, 21)).clip(
                shortest_s, longest_s
            )
            losses = self.fixed(grids.ravel()).total.reshape(grids.shape)
            centres, reach = grids[np.arange(len(grids)), losses.argmin(axis=1)], reach**0.1
        return float(centres[losses.min(axis=1).argmin()])

    def _first_order(self, interval_s: Floats) -> Losses:
        """C/T + (T/2 + L)/M + (R + D)/M (Young 1974)."""
        costs = self.costs
        mix = restore_mix(costs, lambda time_s: np.minimum(time_s / interval_s, 1))
        restore = sum((time_s * share for time_s, share in mix), np.zeros_like(interval_s))
        lost = (1 - rescued_share(costs)) * (interval_s / 2 + costs.lag_s)
        lost += fallback_share(costs) * interval_s
        return Losses(
            costs.save_s / interval_s + costs.notice_share * costs.save_s / self.mtbf_s,
            lost / self.mtbf_s,
            (restore + (costs.downtime_s or 0)) / self.mtbf_s,
        )

    def _renewal(self, pace: _Pace) -> Losses:
        """1 - sum of T S(R + L + k(T + C)) / (E[X] + D), split into its parts."""
        costs, survival = self.costs, self.survival
        life = survival.mean_until()
        notice_saves = costs.notice_share * costs.save_s
        save, rework, restart = np.zeros((3, len(pace.repeating)))
        for restore_s, share in restore_mix(costs, pace.within):
            opening, later = pace.reached(restore_s + costs.lag_s)
            kept = float(opening @ pace.opening) + later * pace.repeating
            # Simpson's rule over each save, which may be cut short.
            begun, halfway, ended = (pace.count(restore_s - x * costs.save_s) for x in (1, 0.5, 0))
            restoring = survival.mean_until(restore_s)
            # The rule overshoots where a save outlasts most attempts.
            saving = costs.save_s * (begun + 4 * halfway + ended) / 6
            saving = np.minimum(saving, np.maximum(life - restoring - kept, 0))
            lost = (1 - rescued_share(costs)) * (life - restoring - saving - kept)
            if costs.load_risk:
                lost += fallback_share(costs) * _newest_work(pace, restore_s, opening)
            save += share * (saving + notice_saves)
            rework += share * np.maximum(lost, 0)
            restart += share * (restoring + (costs.downtime_s or 0))
        cycle = life + (costs.downtime_s or 0) + notice_saves
        return Losses(save / cycle, rework / cycle, restart / cycle)


def _newest_work(pace: _Pace, restore_s: float, opening: Floats) -> Floats:
    """The expected work in the newest checkpoint that an attempt leaves, if it leaves any."""
    costs = pace.costs
    first = restore_s + costs.lag_s + (pace.opening + costs.save_s).sum() + costs.save_s
    repeats = pace.survival(first + pace.repeating)
    is_last = -np.diff(opening, append=repeats[:1]) if len(opening) else opening
    return float(is_last @ pace.opening) + repeats * pace.repeating
