"""Attempts as arrays, and their exposure by size and age."""

from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from checkpace._core.vocabulary import SizeUnit

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

_PART = 2**16


class Sample:
    """The attempts of a table, sized in one unit. One with no such size carries no weight."""

    def __init__(self, attempts: pl.DataFrame, unit: SizeUnit) -> None:
        self.attempts = attempts
        self.unit: SizeUnit = unit
        self.exit: Floats = attempts["duration"].to_numpy()
        self.entry: Floats | None = attempts["entry"].to_numpy() if "entry" in attempts else None
        self.sizes, self.code = _coded(attempts[unit].to_numpy())
        self._totals: dict[float, Floats] = {}

    def parts(self) -> list[slice]:
        """Runs of attempts whose working arrays fit the cache, and not a copy of a large table."""
        return [slice(first, first + _PART) for first in range(0, len(self.exit), _PART)]

    def last_end(self, start: Floats) -> float:
        return float(
            max(np.fmax.reduce(start[p] + self.exit[p], initial=-np.inf) for p in self.parts())
        )

    def sized(self, rows: Indices) -> NDArray[np.bool_]:
        return self.code[rows] < len(self.sizes)

    def count(self, rows: Indices) -> Floats:
        """How many of these attempts have each size."""
        return np.bincount(self.code[rows], minlength=len(self.sizes) + 1)[:-1].astype(float)

    def total_past(self, age: float) -> Floats:
        """Time under observation beyond an age, for each size."""
        if age not in self._totals:
            totals = np.zeros(len(self.sizes) + 1)
            for part in self.parts():
                since = age if self.entry is None else np.maximum(self.entry[part], age)
                time = np.maximum(self.exit[part] - since, 0)
                totals += np.bincount(self.code[part], time, len(totals))
            self._totals[age] = totals[:-1]
        return self._totals[age]

    def time_between(self, edges: Floats) -> Floats:
        """Time under observation for each size (rows) between neighbouring ages (columns)."""
        lived = self._exits.time_before(edges)
        if self._entries:
            lived -= self._entries.time_before(edges)
        return np.maximum(np.diff(lived), 0)

    def at_risk(self, ages: Floats) -> Indices:
        """How many attempts of each size were under observation at each age."""
        count = self._exits.reaching(ages)
        return count - self._entries.reaching(np.maximum(ages, 1e-3)) if self._entries else count

    @cached_property
    def _exits(self) -> "_SortedAges":
        return _SortedAges(self.exit, self.code, len(self.sizes))

    @cached_property
    def _entries(self) -> "_SortedAges | None":
        return None if self.entry is None else _SortedAges(self.entry, self.code, len(self.sizes))


def _coded(sizes: NDArray[np.float32]) -> tuple[Floats, NDArray[np.int32]]:
    """The distinct sizes, and each attempt's index into them: just past their end if unsized."""
    with np.errstate(invalid="ignore"):
        whole = sizes.astype(np.int32)
    if (whole == sizes).all() and whole.max(initial=0) < len(sizes):
        # Whole numbers need no sort and no search.
        present = np.zeros(whole.max() + 1, bool)
        present[whole] = True
        distinct = np.flatnonzero(present[1:]) + 1
        codes = np.full(len(present), len(distinct), np.int32)
        codes[distinct] = np.arange(len(distinct))
        return distinct.astype(float), codes[whole]
    known = np.unique(sizes[sizes > 0])
    places = known.searchsorted(np.where(sizes > 0, sizes, np.inf).astype(sizes.dtype))
    return known.astype(float), places.astype(np.int32)


class _SortedAges:
    """Ages sorted once, each size on its own stretch of one axis. A query is then a search."""

    def __init__(self, ages: Floats, code: NDArray[np.int32], sizes: int) -> None:
        self._longest = float(ages.max())
        stretch = 2.0 ** np.ceil(np.log2(self._longest + 2))
        self._keys = code * stretch
        self._keys += ages
        self._keys.sort()
        self._offsets = np.arange(sizes)[:, None] * stretch
        self._firsts: Indices = np.searchsorted(self._keys, self._offsets)
        self._ends: Indices = np.searchsorted(self._keys, self._offsets + stretch)
        self._sums = np.zeros(len(ages) + 1)
        for first, end, offset in zip(
            self._firsts.flat, self._ends.flat, self._offsets.flat, strict=True
        ):
            np.subtract(self._keys[first:end], offset, out=self._sums[first + 1 : end + 1])
        np.cumsum(self._sums, out=self._sums)

    def reaching(self, ages: Floats) -> Indices:
        return self._ends - self._find(ages)

    def time_before(self, ages: Floats) -> Floats:
        found = self._find(ages)
        ended = self._sums[found] - self._sums[self._firsts]
        return np.asarray(ended + (self._ends - found) * np.minimum(ages, self._longest))

    def _find(self, ages: Floats) -> Indices:
        return np.asarray(
            self._keys.searchsorted(self._offsets + np.minimum(ages, self._longest + 1))
        )
