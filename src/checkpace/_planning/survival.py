"""How long a job's attempts live, as a piecewise-constant hazard."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from checkpace._core.documents.fit import AgeFit, CauseFit

Floats = NDArray[np.float64]

_WEIBULL_PIECES = 48
_SPEEDS = {1.0: 0.7, 1.005: 0.15, 1.025: 0.15}
"""How fast an attempt may age, with the chance of each."""


class Survival:
    """The hazard is `hazards[j]` from `edges[j]` on, and the last one continues for ever."""

    def __init__(self, edges: Floats, hazards: Floats) -> None:
        self.edges = edges
        self.hazards = hazards
        self._widths = np.diff(edges, append=np.inf)
        self._cumulative = np.r_[0, np.cumsum(hazards[:-1] * self._widths[:-1])]

    @classmethod
    def constant(cls, mtbf_s: float) -> "Survival":
        return cls(np.zeros(1), np.array([1 / mtbf_s]))

    @classmethod
    def of_causes(cls, causes: Iterable[CauseFit], *, force: bool) -> "Survival | None":
        """The sum of the causes' hazards. `force` uses pieces that no test called for."""
        parts = []
        for cause in causes:
            if cause.age and (cause.age.best != "constant" or (force and cause.age.piecewise)):
                parts.append(_by_age(cause.age))
            elif cause.mtbf and cause.mtbf.mtbf_s:
                parts.append(cls.constant(cause.mtbf.mtbf_s))
        if not parts:
            return None
        edges = np.unique(np.concatenate([part.edges for part in parts]))
        return cls(edges, np.sum([part.hazard(edges) for part in parts], axis=0))

    def scaled(self, factor: float) -> "Survival":
        return Survival(self.edges, self.hazards * factor)

    def hedged(self) -> "Survival":
        """With some chance that everything comes a little sooner, as when saves run slow or a
        lifetime cap moves. Otherwise a schedule stakes hours of work on the last few seconds."""
        edges = np.unique([self.edges / speed for speed in _SPEEDS])
        cumulative = -np.logaddexp.reduce(
            [np.log(chance) - self.cumulative(edges * speed) for speed, chance in _SPEEDS.items()]
        )
        hazards = np.r_[np.diff(cumulative) / np.diff(edges), self.hazards[-1]]
        return Survival(edges, np.maximum(hazards, 1e-15))

    def hazard(self, ages: Floats) -> Floats:
        return self.hazards[self._piece(ages)]

    def cumulative(self, ages: Floats) -> Floats:
        piece = self._piece(ages)
        return np.asarray(
            self._cumulative[piece] + self.hazards[piece] * (ages - self.edges[piece])
        )

    def __call__(self, ages: Floats) -> Floats:
        return np.asarray(np.exp(-self.cumulative(ages)))

    def mean_until(self, age: float = np.inf) -> float:
        """E[min(life, age)]."""
        widths = np.clip(age - self.edges, 0, self._widths)
        return float(
            (np.exp(-self._cumulative) * -np.expm1(-self.hazards * widths) / self.hazards).sum()
        )

    def series(self, first: Floats, step: Floats) -> Floats:
        """The sum over k >= 0 of S(first + k step): a geometric series within each piece."""
        if len(self.edges) == 1:
            # The same sum in a fifth of the time, which tells over a thousand segments.
            hazard = float(self.hazards[0])
            return np.asarray(np.exp(-hazard * first) / -np.expm1(-hazard * step))
        first, step = (np.asarray(x)[..., None] for x in np.broadcast_arrays(first, step))
        before = np.maximum(np.ceil((self.edges - first) / step), 0)
        terms = np.diff(before, append=np.inf)
        opening = self._cumulative + self.hazards * np.maximum(
            first + before * step - self.edges, 0
        )
        decay = self.hazards * step
        return np.asarray(
            (np.exp(-opening) * np.expm1(-decay * terms) / np.expm1(-decay)).sum(axis=-1)
        )

    def _piece(self, ages: Floats) -> NDArray[np.intp]:
        return np.maximum(np.searchsorted(self.edges, ages, "right") - 1, 0)


def _by_age(age: AgeFit) -> Survival:
    edges: Sequence[float] | Floats
    if age.best == "weibull" and age.weibull:
        youngest = max(age.from_s, min(age.longest_s, age.weibull.scale_s) / 1e4)
        edges = np.unique(np.r_[age.from_s, np.geomspace(youngest, age.longest_s, _WEIBULL_PIECES)])
        hazards = np.diff((edges / age.weibull.scale_s) ** age.weibull.shape) / np.diff(edges)
        edges = edges[:-1]
    else:
        edges = [piece.from_s for piece in age.piecewise]
        hazards = np.array([piece.hazard_per_s for piece in age.piecewise])
    # The first hazard past the burn-in stands for the burn-in too.
    return Survival(np.r_[0, edges[1:]], np.maximum(hazards, 1e-15))
