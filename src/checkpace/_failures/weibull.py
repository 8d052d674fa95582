"""A Weibull hazard, k t^(k - 1) / scale^k, with the level left free for each class of size."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import xlogy

from checkpace._core.solve import peak
from checkpace._failures.events import Events
from checkpace._failures.sample import Floats, Sample
from checkpace._failures.size import free_rates

_SHAPES = (0.05, 20.0)
_CELLS = 1500
# Schedulers round to the second, and an age of zero has no logarithm.
_YOUNGEST_S = 0.5


@dataclass(frozen=True)
class WeibullFit:
    shape: float
    log_error: float
    unit_s: float
    cumulative: Floats
    """The sum of (age / unit_s)^shape over the attempts of each size."""
    log_likelihood: float


def fit_weibull(sample: Sample, events: Events, exponent: float) -> WeibullFit | None:
    """The maximum likelihood, or None where it lies at no sensible shape."""
    unit_s = max(float(sample.exit.max()), 2 * _YOUNGEST_S)
    # Exposure in narrow cells of age stands in for the attempts, which may be millions.
    edges = np.geomspace(max(events.from_age_s, _YOUNGEST_S / 10), unit_s, _CELLS)
    edges = np.unique(np.r_[events.from_age_s, edges])
    at_risk = sample.time_between(edges) / np.diff(edges)
    by_size = sample.count(events.rows)
    log_ages = float(np.log(np.maximum(sample.exit[events.rows], _YOUNGEST_S) / unit_s).sum())

    def cumulative(shape: float) -> Floats:
        return at_risk @ np.diff((edges / unit_s) ** shape)

    def likelihood(log_shape: float) -> float:
        shape = math.exp(log_shape)
        rates = free_rates(sample.sizes, by_size, cumulative(shape), exponent)
        of_ages = len(events) * math.log(shape / unit_s) + (shape - 1) * log_ages
        return float(xlogy(by_size, rates + 1e-300).sum()) + of_ages

    low, high = map(math.log, _SHAPES)
    best, step = peak(likelihood, low, high, steps=30), 0.01
    top = likelihood(best)
    curvature = (2 * top - likelihood(best - step) - likelihood(best + step)) / step**2
    if not (low + step < best < high - step and curvature > 0.01):
        return None
    error = math.sqrt(events.dispersion / curvature)
    return WeibullFit(math.exp(best), error, unit_s, cumulative(math.exp(best)), top)
