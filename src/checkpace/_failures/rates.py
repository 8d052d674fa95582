"""The right-censored exponential fit, for one cause and for a job."""

from collections.abc import Sequence

from scipy.special import gammaincinv

from checkpace._core.documents.fit import Mtbf, Rate
from checkpace._failures.size import JobExposure


def rate(events: int, exposure_s: float, widening: float = 1.0) -> Rate:
    """E/d, between 2E/chi2(0.975, 2d + 2) and 2E/chi2(0.025, 2d).

    A count with `widening` times a Poisson's variance tells as much as d / widening events.
    """
    mtbf = job_mtbf([JobExposure(events, widening, exposure_s, exposure_s, exposure_s)])
    return Rate(events=events, exposure_s=exposure_s, **dict(mtbf or Mtbf(mtbf_s=None)))


def job_mtbf(causes: Sequence[JobExposure]) -> Mtbf | None:
    """One over the sum of d/E, with the gamma interval of Fay and Feuer (1997).

    A cause with no events enters only through the largest weight. None without any exposure.
    """
    causes = [cause for cause in causes if cause.least_s > 0]
    if not causes:
        return None
    largest = max(cause.widening / cause.least_s for cause in causes)
    mean, variance = _moments(causes, [cause.least_s for cause in causes])
    low_s = 1 / _gamma_quantile(0.975, mean + largest, variance + largest**2)
    if mean == 0:
        return Mtbf(mtbf_s=None, low_s=low_s)
    return Mtbf(
        mtbf_s=1 / sum(cause.events / cause.likely_s for cause in causes),
        low_s=low_s,
        high_s=1 / _gamma_quantile(0.025, *_moments(causes, [cause.most_s for cause in causes])),
    )


def _moments(causes: Sequence[JobExposure], exposures: Sequence[float]) -> tuple[float, float]:
    pairs = list(zip(causes, exposures, strict=True))
    return (
        sum(cause.events / exposure for cause, exposure in pairs),
        sum(cause.widening * cause.events / exposure**2 for cause, exposure in pairs),
    )


def _gamma_quantile(probability: float, mean: float, variance: float) -> float:
    # The floor keeps the quantile above zero when one burst is all that the log holds.
    shape = max(mean**2 / variance, 0.25)
    return mean / shape * float(gammaincinv(shape, probability))
