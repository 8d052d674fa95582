"""The Kaplan-Meier curve, with Greenwood's pointwise 95% band on the log(-log) scale."""

import numpy as np

from checkpace._core.documents.fit import SurvivalPoint
from checkpace._failures.events import Events
from checkpace._failures.sample import Indices, Sample
from checkpace._failures.size import relative_hazard

MOST_POINTS = 1000
_MOST_SEARCHES = 2000


def kaplan_meier(
    sample: Sample, events: Events, exponent: float, size: float
) -> tuple[SurvivalPoint, ...]:
    """For a job of `size`. With one size in the log this is the textbook estimate.

    Otherwise each attempt is at risk as (its size / the smallest)^exponent of the smallest, so
    that a mixture of sizes does not bend the curve.
    """
    ages, counts = np.unique(sample.exit[events.rows], return_counts=True)
    knots = ages[_evenly(len(ages), _MOST_SEARCHES)]
    weights = (sample.sizes / sample.sizes[0]) ** exponent
    at_risk = np.maximum(np.interp(ages, knots, weights @ sample.at_risk(knots)), counts)
    with np.errstate(divide="ignore", invalid="ignore"):
        hazard = -np.cumsum(np.log1p(-counts / at_risk))
        variance = np.cumsum(counts / (at_risk * (at_risk - counts))) * events.dispersion
        factor = np.exp(np.minimum(1.96 * np.nan_to_num(np.sqrt(variance) / hazard), 50))
    hazard /= relative_hazard(sample.sizes, size, exponent)[0]
    curves = np.stack([ages, *np.exp([-hazard, -hazard * factor, -hazard / factor])])
    return tuple(
        SurvivalPoint(age_s=age, survival=survival, low=low, high=high)
        for age, survival, low, high in curves[:, _evenly(len(ages), MOST_POINTS)].T.tolist()
    )


def _evenly(count: int, most: int) -> Indices:
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.intp)
