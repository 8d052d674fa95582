"""Work out how many events a fitted hazard expects of each attempt, and of each span of dates."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from checkpace._failures.piecewise import PiecewiseHazard
from checkpace._failures.sample import Floats, Indices, Sample

_CHUNK_ROWS = 2**18
_FEWEST_DRAWS = 50_000
_DRAWS_PER_EVENT = 25


@dataclass(frozen=True)
class Subsample:
    """Some attempts that stand for all of them."""

    rows: Indices
    expected: Floats
    """The expected events that each row stands for."""
    weight: Floats
    """The attempts that each row stands for."""
    expected_per_draw: float
    """Zero where every attempt is included."""


@dataclass(frozen=True)
class ExpectedEvents:
    """The events that this hazard would give these attempts."""

    sample: Sample
    hazard: PiecewiseHazard

    def by_attempt(self) -> Floats:
        sample, hazard = self.sample, self.hazard
        longest_s = float(sample.exit_s.max())
        expected, rates = np.empty(len(sample.exit_s)), np.append(hazard.rates, 0.0)
        for chunk in sample.chunks():
            exposure = hazard.cumulative(sample.exit_s[chunk], longest_s)
            if sample.entry_s is not None:
                exposure -= hazard.cumulative(sample.entry_s[chunk], longest_s)
            expected[chunk] = exposure * rates[sample.size_index[chunk]]
        return expected

    @cached_property
    def subsample(self) -> Subsample:
        """All attempts, or for a large log some that are drawn by their expected events.

        There are so many draws for each event that their noise is lost in the events' own.
        """
        expected = self.by_attempt()
        draws = max(_FEWEST_DRAWS, _DRAWS_PER_EVENT * int(self.hazard.events.sum()))
        if len(expected) <= 2 * draws:
            return Subsample(np.arange(len(expected)), expected, np.ones(len(expected)), 0.0)
        total = np.cumsum(expected, out=expected)
        per_draw = float(total[-1]) / draws
        # Draw at random in each stratum, as a fixed step could fall in with a scheduler's rotation.
        points = (np.arange(draws) + np.random.default_rng(0).random(draws)) * per_draw
        rows, times = np.unique(np.searchsorted(total[:-1], points, "right"), return_counts=True)
        stands_for = np.asarray(times * per_draw, float)
        own = total[rows] - np.where(rows > 0, total[rows - 1], 0)
        return Subsample(rows, stands_for, stands_for / own, per_draw)

    def by_date(self, start: Floats, origin_s: float, width_s: float, bins: int) -> Floats:
        """Give the expected events in each bin of dates. Attempts with no `start` are left out."""
        total, subsample = np.zeros(bins), self.subsample
        # Chunks keep the working arrays small beside a large table.
        for first in range(0, len(subsample.rows), _CHUNK_ROWS):
            chunk = slice(first, first + _CHUNK_ROWS)
            rows = subsample.rows[chunk]
            start_bin = (start[rows] - origin_s) / width_s
            total += self._mean_hazards(rows, subsample.weight[chunk], start_bin, width_s, bins)
        return np.maximum(total * width_s, 0)

    def _mean_hazards(
        self, rows: Indices, weight: Floats, start_bin: Floats, width_s: float, bins: int
    ) -> Floats:
        """Add up these attempts' hazards, averaged over each bin."""
        sample, hazard = self.sample, self.hazard
        weight = weight * np.append(hazard.rates, 0.0)[sample.size_index[rows]]
        exit_s = sample.exit_s[rows]
        entry_s = np.zeros(len(rows)) if sample.entry_s is None else sample.entry_s[rows]
        total = np.zeros(bins)
        alive = (exit_s > hazard.edges[0]) & ~np.isnan(start_bin)
        # The hazard is a sum of steps, each of which lasts from its age to the attempt's end.
        for edge, step in zip(hazard.edges[:-1], np.diff(hazard.shape, prepend=0), strict=True):
            alive &= exit_s > edge
            if not alive.all():
                start_bin, weight = start_bin[alive], weight[alive]
                entry_s, exit_s = entry_s[alive], exit_s[alive]
                alive = alive[alive]
            began = _switched_on(start_bin + np.maximum(entry_s, edge) / width_s, weight, bins)
            ended = _switched_on(start_bin + exit_s / width_s, weight, bins)
            total += step * (began - ended)
        return total


def _switched_on(times: Floats, weights: Floats, bins: int) -> Floats:
    """Integrate over each bin of width 1 the weights, which switch on at these times."""
    index = times.astype(np.intp)
    missed = np.bincount(index, weights * (times - index), bins)
    return np.asarray(np.cumsum(np.bincount(index, weights, bins)) - missed)
