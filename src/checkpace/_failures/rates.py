"""Fit a constant failure rate, and scale it to a job's size.

With d events in exposure E, the mean time between them is E/d. The hazard is taken to grow as
size^beta, so an attempt adds time x (its size / the job's size)^beta to the job's E.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import gammaincinv

from checkpace._core.documents.fit import Mtbf, Rate
from checkpace._failures.sample import Floats

_FEWEST_EVENTS_FOR_EXPONENT = 10
_EXPONENTS = np.linspace(0, 1, 201)
_HALF_CHI2_95 = 1.9207


@dataclass(frozen=True)
class Exponent:
    """The size exponent, beta, with its plausible range."""

    value: float
    low: float
    high: float


PROPORTIONAL = Exponent(1.0, 1.0, 1.0)
UNKNOWN = Exponent(1.0, 0.0, 1.0)


@dataclass(frozen=True)
class JobExposure:
    """One cause's events, and its exposure in the time of a job of the wanted size."""

    events: int
    widening: float
    """The variance of `events` over a Poisson count's."""
    likely_s: float
    least_s: float
    most_s: float
    """With `least_s`, the extremes of the exposure over the exponent's range."""


def rate(events: int, exposure_s: float, widening: float = 1.0) -> Rate:
    """Give E/d, with the 95% interval from 2E/chi2(0.975, 2d + 2) to 2E/chi2(0.025, 2d).

    A count with `widening` times a Poisson's variance tells as much as d / widening events.
    """
    mtbf = job_mtbf([JobExposure(events, widening, exposure_s, exposure_s, exposure_s)])
    return Rate(events=events, exposure_s=exposure_s, **dict(mtbf or Mtbf(mtbf_s=None)))


def job_mtbf(causes: Sequence[JobExposure]) -> Mtbf | None:
    """Give one over the sum of d/E, with the gamma interval of Fay and Feuer (1997).

    A cause with no events enters only through the largest weight. With no exposure at all, there
    is no result.
    """
    causes = [cause for cause in causes if cause.least_s > 0]
    if not causes:
        return None
    largest_weight = max(cause.widening / cause.least_s for cause in causes)
    mean, variance = _rate_moments(causes, [cause.least_s for cause in causes])
    low_s = 1 / _gamma_quantile(0.975, mean + largest_weight, variance + largest_weight**2)
    if mean == 0:
        return Mtbf(mtbf_s=None, low_s=low_s)
    mean, variance = _rate_moments(causes, [cause.most_s for cause in causes])
    return Mtbf(
        mtbf_s=1 / sum(cause.events / cause.likely_s for cause in causes),
        low_s=low_s,
        high_s=1 / _gamma_quantile(0.025, mean, variance),
    )


def _rate_moments(causes: Sequence[JobExposure], exposures: Sequence[float]) -> tuple[float, float]:
    """Give the mean and the variance of the causes' summed rate."""
    pairs = list(zip(causes, exposures, strict=True))
    return (
        sum(cause.events / exposure for cause, exposure in pairs),
        sum(cause.widening * cause.events / exposure**2 for cause, exposure in pairs),
    )


def _gamma_quantile(probability: float, mean: float, variance: float) -> float:
    # The floor keeps the quantile above zero when one burst is all that the log holds.
    shape = max(mean**2 / variance, 0.25)
    return mean / shape * float(gammaincinv(shape, probability))


def log_likelihood(sizes: Floats, events: Floats, time: Floats, exponents: Floats) -> Floats:
    """Give each exponent's profile log-likelihood. `events` and `time` are totals by size."""
    logs = np.log(sizes)
    exposure = np.exp(np.outer(exponents, logs)) @ time
    return exponents * float(events @ logs) - float(events.sum()) * np.log(exposure)


def fit_exponent(sizes: Floats, events: Floats, time: Floats, widening: float) -> Exponent:
    """Find the likeliest exponent from 0 to 1, and its 95% profile interval."""
    if events.sum() < _FEWEST_EVENTS_FOR_EXPONENT or not time.any():
        return UNKNOWN
    likelihood = log_likelihood(sizes, events, time, _EXPONENTS)
    plausible = _EXPONENTS[likelihood >= likelihood.max() - _HALF_CHI2_95 * widening]
    if len(plausible) == len(_EXPONENTS):
        return UNKNOWN
    best, low, high = _EXPONENTS[likelihood.argmax()], plausible[0], plausible[-1]
    return Exponent(round(float(best), 3), round(float(low), 3), round(float(high), 3))


def relative_hazard(sizes: Floats, job_size: float, exponent: float) -> Floats:
    """Give each size's hazard over the job's.

    Beyond the log's largest size the hazard is taken to grow in proportion, as hardware's does.
    """
    covered = min(job_size, float(sizes[-1]))
    return np.asarray((sizes / covered) ** exponent * covered / job_size)


def job_exposure(
    sizes: Floats, time: Floats, job_size: float, exponent: Exponent, events: int, widening: float
) -> JobExposure:
    """Sum time x (size / the job's size)^beta, at the likeliest beta and over its range.

    The log says nothing of sizes beyond its largest. There beta may be anything from 0 to 1,
    unless the cause is known to be proportional.
    """
    covered = min(job_size, float(sizes[-1]))
    exposures = (sizes / covered) ** np.linspace(exponent.low, exponent.high, 21)[:, None] @ time
    covered_share = covered / job_size
    most_s = float(exposures.max())
    if exponent is PROPORTIONAL:
        most_s *= covered_share
    return JobExposure(
        events,
        widening,
        likely_s=float(relative_hazard(sizes, job_size, exponent.value) @ time),
        least_s=float(exposures.min()) * covered_share,
        most_s=most_s,
    )


def rates_by_size(sizes: Floats, events: Floats, time: Floats, exponent: float) -> Floats:
    """Fit a hazard for each size, letting each power of two have a level of its own.

    The tests for patterns measure against this, so that a wrong exponent does not pass for one.
    """
    powers = np.frexp(sizes)[1]
    size_class = np.asarray(powers - powers.min(), np.intp)
    weight = sizes**exponent
    exposure = np.bincount(size_class, weight * time)
    level = np.bincount(size_class, events) / np.where(exposure > 0, exposure, np.inf)
    return np.asarray(level[size_class] * weight)
