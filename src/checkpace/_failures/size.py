"""How a cause's hazard grows with a job's size: hazard ~ size^beta."""

from dataclasses import dataclass

import numpy as np

from checkpace._failures.sample import Floats, Indices

FEWEST_EVENTS = 10
_GRID = np.linspace(0, 1, 201)
_HALF_CHI2_95 = 1.9207


@dataclass(frozen=True)
class Exponent:
    value: float
    low: float
    high: float


PROPORTIONAL = Exponent(1.0, 1.0, 1.0)
UNKNOWN = Exponent(1.0, 0.0, 1.0)


@dataclass(frozen=True)
class JobExposure:
    """One cause's events, and its exposure as time of the job, over the size exponent's range."""

    events: int
    widening: float
    likely_s: float
    least_s: float
    most_s: float


def log_likelihood(sizes: Floats, events: Floats, time: Floats, exponents: Floats) -> Floats:
    """With the rate's level profiled out. `events` and `time` are totals for each size."""
    logs = np.log(sizes)
    exposure = np.exp(np.outer(exponents, logs)) @ time
    return exponents * float(events @ logs) - float(events.sum()) * np.log(exposure)


def fit_exponent(sizes: Floats, events: Floats, time: Floats, widening: float) -> Exponent:
    """The maximum likelihood within 0..1, and its 95% profile interval there."""
    if events.sum() < FEWEST_EVENTS or not time.any():
        return UNKNOWN
    likelihood = log_likelihood(sizes, events, time, _GRID)
    likely = _GRID[likelihood >= likelihood.max() - _HALF_CHI2_95 * widening]
    if len(likely) == len(_GRID):
        return UNKNOWN
    return Exponent(*(round(float(x), 3) for x in (_GRID[likelihood.argmax()], *likely[[0, -1]])))


def relative_hazard(sizes: Floats, job: float, exponent: float) -> Floats:
    """Give each size's hazard over the job's.

    Beyond the log's largest size the hazard is taken to grow in proportion, as hardware's does.
    """
    seen = min(job, float(sizes[-1]))
    return np.asarray((sizes / seen) ** exponent * seen / job)


def job_exposure(
    sizes: Floats, time: Floats, job: float, exponent: Exponent, events: int, widening: float
) -> JobExposure:
    """The sum of time x (size/job)^beta, and its extremes over beta's range.

    The log says nothing of sizes beyond its largest, so there beta may be anything in 0..1,
    unless the cause is known to be proportional.
    """
    seen = min(job, float(sizes[-1]))
    exposures = (sizes / seen) ** np.linspace(exponent.low, exponent.high, 21)[:, None] @ time
    beyond = seen / job
    return JobExposure(
        events,
        widening,
        likely_s=float(relative_hazard(sizes, job, exponent.value) @ time),
        least_s=float(exposures.min()) * beyond,
        most_s=float(exposures.max()) * (beyond if exponent is PROPORTIONAL else 1),
    )


def size_classes(sizes: Floats) -> Indices:
    """Each size's power of two, numbered from zero."""
    powers = np.frexp(sizes)[1]
    return np.asarray(powers - powers.min(), np.intp)


def free_rates(sizes: Floats, events: Floats, time: Floats, exponent: float) -> Floats:
    """A hazard for each size, with a free level for each power of two.

    Diagnostics measure against this, so that a wrong exponent is not taken for another pattern.
    """
    classes = size_classes(sizes)
    weight = sizes**exponent
    exposure = np.bincount(classes, weight * time)
    level = np.bincount(classes, events) / np.where(exposure > 0, exposure, np.inf)
    return np.asarray(level[classes] * weight)
