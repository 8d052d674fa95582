"""How many events the fitted hazard expects of each attempt, and of each stretch of time."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from checkpace._failures.pieces import Pieces
from checkpace._failures.sample import Floats, Indices, Sample

_PART = 2**18
_FEWEST_DRAWS = 50_000
_DRAWS_FOR_EVENT = 25


@dataclass(frozen=True)
class Thinned:
    rows: Indices
    due: Floats
    """The expected events that each row stands for."""
    weight: Floats
    """The attempts that each row stands for."""
    one_draw: float


@dataclass(frozen=True)
class Expected:
    sample: Sample
    pieces: Pieces

    def by_attempt(self) -> Floats:
        sample, pieces = self.sample, self.pieces
        longest_s = float(sample.exit.max())
        hazard, rates = np.empty(len(sample.exit)), np.append(pieces.rates, 0.0)
        for part in sample.parts():
            lived = pieces.cumulative(sample.exit[part], longest_s)
            if sample.entry is not None:
                lived -= pieces.cumulative(sample.entry[part], longest_s)
            hazard[part] = lived * rates[sample.code[part]]
        return hazard

    @cached_property
    def thinned(self) -> Thinned:
        """All attempts, or for a large log a sample in proportion to their expected events.

        It has so many draws for each event that its noise is lost in theirs.
        """
        due = self.by_attempt()
        draws = max(_FEWEST_DRAWS, _DRAWS_FOR_EVENT * int(self.pieces.events.sum()))
        if len(due) <= 2 * draws:
            return Thinned(np.arange(len(due)), due, np.ones(len(due)), 0.0)
        total = np.cumsum(due, out=due)
        each = float(total[-1]) / draws
        # A random point in each stratum, as a fixed step could fall in with a scheduler's rotation.
        points = (np.arange(draws) + np.random.default_rng(0).random(draws)) * each
        rows, times = np.unique(np.searchsorted(total[:-1], points, "right"), return_counts=True)
        stands_for = np.asarray(times * each, float)
        theirs = total[rows] - np.where(rows > 0, total[rows - 1], 0)
        return Thinned(rows, stands_for, stands_for / theirs, each)

    def by_bin(self, start: Floats, origin_s: float, width_s: float, bins: int) -> Floats:
        """For bins of calendar time. Attempts whose `start` is unknown are left out."""
        total, thinned = np.zeros(bins), self.thinned
        # In parts, so that the working arrays stay small beside a large table.
        for first in range(0, len(thinned.rows), _PART):
            part, weight = thinned.rows[first:][:_PART], thinned.weight[first:][:_PART]
            total += self._part_by_bin(
                part, weight, (start[part] - origin_s) / width_s, width_s, bins
            )
        return np.maximum(total * width_s, 0)

    def _part_by_bin(
        self, part: Indices, weight: Floats, start: Floats, width_s: float, bins: int
    ) -> Floats:
        sample, pieces = self.sample, self.pieces
        weight = weight * np.append(pieces.rates, 0.0)[sample.code[part]]
        exit_ = sample.exit[part]
        entry = np.zeros(len(start)) if sample.entry is None else sample.entry[part]
        total = np.zeros(bins)
        alive = (exit_ > pieces.edges[0]) & ~np.isnan(start)
        # The hazard is a sum of steps, each of which lasts from its age to the attempt's end.
        for edge, step in zip(pieces.edges[:-1], np.diff(pieces.shape, prepend=0), strict=True):
            alive &= exit_ > edge
            if not alive.all():
                start, entry, exit_, weight = (x[alive] for x in (start, entry, exit_, weight))
                alive = alive[alive]
            began = _from_then_on(start + np.maximum(entry, edge) / width_s, weight, bins)
            total += step * (began - _from_then_on(start + exit_ / width_s, weight, bins))
        return total


def _from_then_on(times: Floats, weights: Floats, bins: int) -> Floats:
    """The integral over each unit bin of weights that switch on at these times."""
    index = times.astype(np.intp)
    missed = np.bincount(index, weights * (times - index), bins)
    return np.asarray(np.cumsum(np.bincount(index, weights, bins)) - missed)
