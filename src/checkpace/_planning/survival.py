"""Describe how long a job's attempts run, by hazards that are constant between some ages."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from checkpace._core.documents.fit import AgeFit, CauseFit
from checkpace._core.documents.plan import AgePiece, Ages

Floats = NDArray[np.float64]

_NO_HAZARD = 1e-15
"""This stands for zero, which the closed forms would divide by."""
_AT_ONCE = 1e3
"""This hazard ends an attempt within milliseconds."""
_WEIBULL_PIECES = 48
_AGEING_SPEEDS = {
    **dict.fromkeys((0.91, 0.93, 0.95, 0.97, 0.99), 0.01),
    1.0: 0.67,
    **dict.fromkeys((1.01, 1.02, 1.03, 1.04, 1.05, 1.06), 0.04),
    **dict.fromkeys((1.08, 1.11, 1.15, 1.22), 0.01),
}
"""How fast an attempt may age towards a cliff, with the chance of each."""


class Curve(Protocol):
    """A share of all attempts that falls with age."""

    def __call__(self, ages: Floats) -> Floats: ...
    def mean_until(self, age: float = ...) -> float: ...
    def series(self, first: Floats, step: Floats) -> Floats: ...


class Survival:
    """The chance that an attempt still runs at each age.

    From `edges[j]` on, attempts are interrupted at the rate `hazards[j]`, and end as planned at
    the rate `planned[j]`. Any that reaches `until_s` ends there as planned.
    """

    def __init__(
        self,
        edges: Floats,
        hazards: Floats,
        planned: Floats | None = None,
        until_s: float = math.inf,
    ) -> None:
        self.edges = edges
        self.hazards = hazards
        self.planned = np.zeros(len(edges)) if planned is None else planned
        self.until_s = until_s
        reached = edges < until_s
        self._starts, self._rates = edges[reached], (hazards + self.planned)[reached]
        self._interrupted_share = hazards[reached] / self._rates
        if until_s < math.inf:
            self._starts = np.append(self._starts, until_s)
            self._rates = np.append(self._rates, _AT_ONCE)
            self._interrupted_share = np.append(self._interrupted_share, 0.0)
        self._widths = np.diff(self._starts, append=np.inf)
        self._cumulative = np.append(0, np.cumsum(self._rates[:-1] * self._widths[:-1]))

    @classmethod
    def constant(cls, mtbf_s: float) -> "Survival":
        return cls(np.zeros(1), np.array([1 / mtbf_s]))

    @classmethod
    def of_causes(
        cls, causes: Iterable[CauseFit], *, force: bool, with_burn_in: bool = True
    ) -> "Survival | None":
        """Add up the causes' hazards, or return None if no cause has an event.

        With `force`, a cause's hazard by age is used even if a constant one was not rejected.
        A crash's first hazard stands for the burn-in too, unless `with_burn_in` is false.
        """
        parts = []
        for cause in causes:
            if cause.age and (cause.age.best != "constant" or (force and cause.age.piecewise)):
                part = _by_age(cause.age)
            elif cause.mtbf and cause.mtbf.mtbf_s:
                part = cls.constant(cause.mtbf.mtbf_s)
            else:
                continue
            if cause.age and cause.age.from_s and not with_burn_in:
                edges = np.r_[0, cause.age.from_s, part.edges[1:]]
                part = cls(edges, np.r_[_NO_HAZARD, part.hazards])
            parts.append(part)
        if not parts:
            return None
        edges = np.unique(np.concatenate([part.edges for part in parts]))
        return cls(edges, np.sum([part.hazard(edges) for part in parts], axis=0))

    @classmethod
    def of_ages(cls, ages: Ages) -> "Survival":
        """Read the curve that `as_ages` stored in a plan."""
        rows = [
            (piece.from_s, piece.interruptions_per_s, piece.planned_ends_per_s)
            for piece in ages.pieces
        ]
        edges, hazards, planned = np.transpose(rows)
        return cls(edges, hazards, planned, ages.until_s or math.inf)

    def as_ages(self) -> Ages:
        rows = np.transpose([self.edges, self.hazards, self.planned]).tolist()
        pieces = tuple(
            AgePiece(from_s=edge, interruptions_per_s=hazard, planned_ends_per_s=planned)
            for edge, hazard, planned in rows
        )
        return Ages(pieces=pieces, until_s=self.until_s if self.until_s < math.inf else None)

    def scaled(self, factor: float) -> "Survival":
        return Survival(self.edges, self.hazards * factor, self.planned, self.until_s)

    def until(self, age_s: float) -> "Survival":
        """Let every attempt that reaches this age end there as planned."""
        return Survival(self.edges, self.hazards, self.planned, age_s)

    def with_hazards(self, edges: Floats, hazards: Floats) -> "Survival":
        """Replace the interruptions' hazard. `edges` must hold all of the present ones."""
        planned = self.planned[_piece_at(self.edges, edges)]
        return Survival(edges, np.maximum(hazards, _NO_HAZARD), planned, self.until_s)

    def hedged(self, cliffs: Floats) -> "Survival":
        """Allow for cliffs that come sooner or later, as when saves run slow or a cap moves.

        Otherwise a schedule stakes hours of work on the last few seconds before one.
        """
        if not len(cliffs):
            return self
        edges = np.unique(
            np.r_[self.edges, np.outer(cliffs, 1 / np.array([*_AGEING_SPEEDS])).ravel()]
        )
        alone = Survival(self.edges, self.hazards)
        cumulative = -np.logaddexp.reduce(
            [
                np.log(chance) - alone.cumulative(edges * speed)
                for speed, chance in _AGEING_SPEEDS.items()
            ]
        )
        hazards = np.r_[np.diff(cumulative) / np.diff(edges), self.hazards[-1]]
        return self.with_hazards(edges, hazards)

    def falling(self) -> "Survival":
        """Give the nearest hazard that never rises with age, weighing each age by the time lived.

        This is the isotonic regression in its min-max form (Robertson, Wright and Dykstra, 1988).
        """
        reached = self.edges < self.until_s
        time = np.maximum(self._time_in_pieces(np.inf)[0][: reached.sum()], 1e-9)
        lived = np.append(0, np.cumsum(time))
        events = np.append(0, np.cumsum(time * self.hazards[reached]))
        # Row j and column k have the mean hazard from piece j to piece k.
        means = (events[1:] - events[:-1, None]) / np.maximum(lived[1:] - lived[:-1, None], 1e-9)
        highest_later = np.maximum.accumulate(np.triu(means)[:, ::-1], axis=1)[:, ::-1]
        hazards = np.where(np.tri(len(time), dtype=bool).T, highest_later, np.inf).min(axis=0)
        hazards = np.maximum(hazards, self.hazards.min())
        return Survival(self.edges[reached], hazards, self.planned[reached], self.until_s)

    @cached_property
    def interrupted(self) -> Curve:
        """The chance that an attempt still runs at each age, and will end in an interruption."""
        if self.until_s == math.inf and not self.planned.any():
            return self
        return _InterruptedCurve(self)

    def hazard(self, ages: Floats) -> Floats:
        return self.hazards[_piece_at(self.edges, ages)]

    def cumulative(self, ages: Floats) -> Floats:
        """Give the cumulative hazard of any end, planned or not."""
        piece = _piece_at(self._starts, ages)
        return np.asarray(
            self._cumulative[piece] + self._rates[piece] * (ages - self._starts[piece])
        )

    def __call__(self, ages: Floats) -> Floats:
        return np.asarray(np.exp(-self.cumulative(ages)))

    def mean_until(self, age: float = np.inf) -> float:
        """Give the mean time that an attempt runs before this age."""
        return float(self._time_in_pieces(age)[0].sum())

    def series(self, first: Floats, step: Floats) -> Floats:
        """Sum S(first + k step) over k >= 0, which is a geometric series within each piece."""
        if len(self._starts) == 1:
            # This gives the same sum five times as fast, which matters with a thousand segments.
            rate = float(self._rates[0])
            return np.asarray(np.exp(-rate * first) / -np.expm1(-rate * step))
        return np.asarray(self._series_in_pieces(first, step)[0].sum(axis=-1))

    def _time_in_pieces(self, age: float) -> tuple[Floats, Floats]:
        """Give the mean time lived in each piece before this age, and each piece's width so far."""
        widths = np.clip(age - self._starts, 0, self._widths)
        return np.exp(-self._cumulative) * -np.expm1(-self._rates * widths) / self._rates, widths

    def _series_in_pieces(self, first: Floats, step: Floats) -> tuple[Floats, Floats]:
        """Give each piece's part of the series, and how many terms fall in it."""
        first, step = (array[..., None] for array in np.broadcast_arrays(first, step))
        before = np.maximum(np.ceil((self._starts - first) / step), 0)
        terms = np.diff(before, append=np.inf)
        into_piece = np.maximum(first + before * step - self._starts, 0)
        opening, decay = self._cumulative + self._rates * into_piece, self._rates * step
        return np.exp(-opening) * np.expm1(-decay * terms) / np.expm1(-decay), terms


class _InterruptedCurve:
    """The curve of the attempts that will be interrupted. In each piece it is base + share x S."""

    def __init__(self, survival: Survival) -> None:
        self._survival = survival
        self._share = survival._interrupted_share
        at_start = np.exp(-survival._cumulative)
        at_end = np.append(at_start[1:], 0)
        in_piece = self._share * (at_start - at_end)
        later = np.append(np.cumsum(in_piece[::-1])[::-1][1:], 0)
        # The last piece's base is zero, so sums leave it out rather than multiply it by infinity.
        self._base = later - self._share * at_end

    def __call__(self, ages: Floats) -> Floats:
        piece = _piece_at(self._survival._starts, ages)
        return np.asarray(self._base[piece] + self._share[piece] * self._survival(ages)).clip(0)

    def mean_until(self, age: float = np.inf) -> float:
        time, widths = self._survival._time_in_pieces(age)
        return float(time @ self._share + widths[:-1] @ self._base[:-1])

    def series(self, first: Floats, step: Floats) -> Floats:
        sums, terms = self._survival._series_in_pieces(first, step)
        return np.asarray(sums @ self._share + terms[..., :-1] @ self._base[:-1]).clip(0)


def _piece_at(edges: Floats, ages: Floats) -> NDArray[np.intp]:
    return np.maximum(np.searchsorted(edges, ages, "right") - 1, 0)


def _by_age(age: AgeFit) -> Survival:
    """Turn a fitted hazard into a curve. A Weibull becomes many narrow pieces."""
    edges: Sequence[float] | Floats
    if age.best == "weibull" and age.weibull:
        youngest = max(age.from_s, min(age.longest_s, age.weibull.scale_s) / 1e4)
        edges = np.unique(np.r_[age.from_s, np.geomspace(youngest, age.longest_s, _WEIBULL_PIECES)])
        hazards = np.diff((edges / age.weibull.scale_s) ** age.weibull.shape) / np.diff(edges)
        edges = edges[:-1]
    else:
        edges = [piece.from_s for piece in age.piecewise]
        hazards = np.array([piece.hazard_per_s for piece in age.piecewise])
    return Survival(np.r_[0, edges[1:]], np.maximum(hazards, _NO_HAZARD))
