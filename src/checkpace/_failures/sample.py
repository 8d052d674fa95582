"""Hold attempts as arrays, and measure their exposure by size and by age."""

from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from checkpace._core.vocabulary import SizeUnit

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

_CHUNK_ROWS = 2**16


class Sample:
    """The attempts of a table, sized in GPUs or in nodes.

    An attempt was observed from the age `entry_s` until the age `exit_s`. `entry_s` is None if all
    were observed from their launch. `sizes` has the distinct sizes in order, and `size_index` each
    attempt's place in them. An attempt with no size gets the place past the end, and no weight.
    """

    def __init__(self, attempts: pl.DataFrame, unit: SizeUnit) -> None:
        self.attempts = attempts
        self.unit: SizeUnit = unit
        self.exit_s: Floats = attempts["duration"].to_numpy()
        self.entry_s: Floats | None = attempts["entry"].to_numpy() if "entry" in attempts else None
        self.sizes, self.size_index = _index_sizes(attempts[unit].to_numpy())
        self._time_past: dict[float, Floats] = {}

    def chunks(self) -> list[slice]:
        """Split the rows, so that working arrays fit the cache and no large table is copied."""
        firsts = range(0, len(self.exit_s), _CHUNK_ROWS)
        return [slice(first, first + _CHUNK_ROWS) for first in firsts]

    def last_end(self, start: Floats) -> float:
        """Return the date of the latest end, given the date of each attempt's start."""
        ends = (start[chunk] + self.exit_s[chunk] for chunk in self.chunks())
        return float(max(np.fmax.reduce(end, initial=-np.inf) for end in ends))

    def has_size(self, rows: Indices) -> NDArray[np.bool_]:
        return self.size_index[rows] < len(self.sizes)

    def count_by_size(self, rows: Indices) -> Floats:
        counts = np.bincount(self.size_index[rows], minlength=len(self.sizes) + 1)
        return counts[:-1].astype(float)

    def time_past(self, age_s: float) -> Floats:
        """Return each size's time under observation beyond this age."""
        if age_s not in self._time_past:
            totals = np.zeros(len(self.sizes) + 1)
            for chunk in self.chunks():
                since_s = age_s if self.entry_s is None else np.maximum(self.entry_s[chunk], age_s)
                time = np.maximum(self.exit_s[chunk] - since_s, 0)
                totals += np.bincount(self.size_index[chunk], time, len(totals))
            self._time_past[age_s] = totals[:-1]
        return self._time_past[age_s]

    def time_between(self, edges: Floats) -> Floats:
        """Return the time under observation by size (rows) and between these ages (columns)."""
        observed = self._exits.time_before(edges)
        if self._entries:
            observed -= self._entries.time_before(edges)
        return np.maximum(np.diff(observed), 0)

    def at_risk(self, ages: Floats) -> Indices:
        """Count the attempts of each size that were under observation at each age."""
        count = self._exits.count_reaching(ages)
        if self._entries:
            return count - self._entries.count_reaching(np.maximum(ages, 1e-3))
        return count

    @cached_property
    def _exits(self) -> "_SortedAges":
        return _SortedAges(self.exit_s, self.size_index, len(self.sizes))

    @cached_property
    def _entries(self) -> "_SortedAges | None":
        if self.entry_s is None:
            return None
        return _SortedAges(self.entry_s, self.size_index, len(self.sizes))


def _index_sizes(sizes: NDArray[np.float32]) -> tuple[Floats, NDArray[np.int32]]:
    """Return the distinct sizes, and each attempt's index into them."""
    with np.errstate(invalid="ignore"):
        whole = sizes.astype(np.int32)
    if (whole == sizes).all() and whole.max(initial=0) < len(sizes):
        # A lookup table spares millions of small whole numbers the sort and the search.
        present = np.zeros(whole.max() + 1, bool)
        present[whole] = True
        distinct = np.flatnonzero(present[1:]) + 1
        index_of = np.full(len(present), len(distinct), np.int32)
        index_of[distinct] = np.arange(len(distinct))
        return distinct.astype(float), index_of[whole]
    known = np.unique(sizes[sizes > 0])
    places = known.searchsorted(np.where(sizes > 0, sizes, np.inf).astype(sizes.dtype))
    return known.astype(float), places.astype(np.int32)


class _SortedAges:
    """Answers questions about each size's ages by binary search, after one sort.

    Each size's ages are shifted by an offset that is larger than any age, so that one sorted array
    holds the sizes one after another. Results have a row for each size and a column for each age.
    """

    def __init__(self, ages: Floats, size_index: NDArray[np.int32], size_count: int) -> None:
        self._longest = float(ages.max())
        spacing = 2.0 ** np.ceil(np.log2(self._longest + 2))
        self._keys = size_index * spacing
        self._keys += ages
        self._keys.sort()
        self._offsets = np.arange(size_count)[:, None] * spacing
        self._firsts: Indices = np.searchsorted(self._keys, self._offsets)
        self._ends: Indices = np.searchsorted(self._keys, self._offsets + spacing)
        self._sums = np.zeros(len(ages) + 1)
        for first, end, offset in zip(
            self._firsts.flat, self._ends.flat, self._offsets.flat, strict=True
        ):
            np.subtract(self._keys[first:end], offset, out=self._sums[first + 1 : end + 1])
        np.cumsum(self._sums, out=self._sums)

    def count_reaching(self, ages: Floats) -> Indices:
        return self._ends - self._find(ages)

    def time_before(self, ages: Floats) -> Floats:
        """Sum the time that the attempts ran before each age."""
        found = self._find(ages)
        ended_sooner = self._sums[found] - self._sums[self._firsts]
        return np.asarray(ended_sooner + (self._ends - found) * np.minimum(ages, self._longest))

    def _find(self, ages: Floats) -> Indices:
        keys = self._offsets + np.minimum(ages, self._longest + 1)
        return np.asarray(self._keys.searchsorted(keys))
