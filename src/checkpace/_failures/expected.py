"""How many events the fitted hazard expects of each attempt, and of each stretch of time."""

from dataclasses import dataclass

import numpy as np

from checkpace._failures.pieces import Pieces
from checkpace._failures.sample import Floats, Sample


@dataclass(frozen=True)
class Expected:
    sample: Sample
    pieces: Pieces

    def by_attempt(self) -> Floats:
        sample, pieces = self.sample, self.pieces
        longest_s = float(sample.exit.max())
        hazard = pieces.cumulative(sample.exit, longest_s)
        if sample.entry is not None:
            hazard -= pieces.cumulative(sample.entry, longest_s)
        hazard *= sample.each(pieces.rates)
        return hazard

    def by_bin(self, start: Floats, origin_s: float, width_s: float, bins: int) -> Floats:
        """For bins of calendar time. Attempts whose `start` is unknown are left out."""
        total = np.zeros(bins)
        # In parts, so that the working arrays stay small beside a large table.
        for first in range(0, len(start), _PART):
            part = slice(first, first + _PART)
            total += self._part_by_bin(part, (start[part] - origin_s) / width_s, width_s, bins)
        return np.maximum(total * width_s, 0)

    def _part_by_bin(self, part: slice, start: Floats, width_s: float, bins: int) -> Floats:
        sample, pieces = self.sample, self.pieces
        weight = np.append(pieces.rates, 0.0)[sample.code[part]]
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


_PART = 2**18


def _from_then_on(times: Floats, weights: Floats, bins: int) -> Floats:
    """The integral over each unit bin of weights that switch on at these times."""
    index = times.astype(np.intp)
    missed = np.bincount(index, weights * (times - index), bins)
    return np.asarray(np.cumsum(np.bincount(index, weights, bins)) - missed)
