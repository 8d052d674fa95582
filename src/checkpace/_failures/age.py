"""Test whether a cause's hazard depends on an attempt's age, and find the shape that it has."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc, xlogy

from checkpace._core.documents.fit import AgeFit, Piece, SurvivalPoint, Weibull
from checkpace._core.solve import peak
from checkpace._core.vocabulary import HOUR
from checkpace._core.wording import format_duration, format_number
from checkpace._failures.events import Events
from checkpace._failures.piecewise import (
    PENALTY,
    PiecewiseHazard,
    fit_best_cuts,
    fit_constant,
    fit_five_bins,
)
from checkpace._failures.rates import (
    PROPORTIONAL,
    Exponent,
    fit_exponent,
    rates_by_size,
    relative_hazard,
)
from checkpace._failures.sample import Floats, Indices, Sample

_FEWEST_TO_TEST = 50
_FEWEST_TO_FIT = 10
_SIGNIFICANCE = 0.01

_WEIBULL_SHAPES = (0.05, 20.0)
_WEIBULL_CELLS = 1500
_YOUNGEST_S = 0.5
"""Schedulers round to the second, and an age of zero has no logarithm."""

_MOST_CURVE_POINTS = 1000
_MOST_RISK_COUNTS = 2000


def fit_age(
    sample: Sample, events: Events, exponent: Exponent, size: float, *, detailed: bool
) -> tuple[AgeFit, PiecewiseHazard | None]:
    """Fit the hazard by age for a job of `size`. Return its pieces too, unless it is constant.

    A detailed fit has the survival curve and every shape, for the report's charts. Otherwise
    shapes are fitted only once a constant hazard has been rejected.
    """
    ages = np.sort(sample.exit_s[events.rows])
    weights = relative_hazard(sample.sizes, size, exponent.value)
    exposure_s = float(weights @ sample.time_past(events.from_age_s))
    fit = AgeFit(
        best="constant",
        p_value=None,
        summary=f"too few incidents to test ({events.incidents} of {_FEWEST_TO_TEST}), so a "
        "constant hazard is assumed",
        size=size,
        from_s=events.from_age_s,
        longest_s=float(sample.exit_s.max()),
        constant_hazard_per_s=len(events) / exposure_s if exposure_s else None,
        kaplan_meier=_kaplan_meier(sample, events, exponent.value, size) if detailed else (),
    )
    if events.incidents < (_FEWEST_TO_FIT if detailed else _FEWEST_TO_TEST):
        return fit, None

    binned = fit_five_bins(sample, events, exponent.value, ages)
    rejected = False
    if events.incidents >= _FEWEST_TO_TEST:
        p_value = _p_of_constant(fit_constant(sample, events, exponent.value), binned, events)
        rejected = p_value < _SIGNIFICANCE
        summary = f"a constant hazard describes the log (p = {p_value:.2f})"
        fit = fit.model_copy(update={"p_value": p_value, "summary": summary})
    if not (rejected or detailed):
        return fit, None

    piecewise = fit_best_cuts(sample, events, exponent.value, ages, binned.rates)
    if rejected and len(piecewise.shape) == 1:
        piecewise = binned
    level = _job_level(sample, events, exponent, size, piecewise.time @ piecewise.shape)
    pieces = tuple(
        Piece(from_s=edge, events=int(count), hazard_per_s=shape * level)
        for edge, count, shape in zip(
            piecewise.edges[:-1], piecewise.events, piecewise.shape, strict=True
        )
    )
    fit = fit.model_copy(update={"piecewise": pieces})
    if weibull := _fit_weibull(sample, events, exponent.value):
        level = _job_level(sample, events, exponent, size, weibull.cumulative)
        fit = fit.model_copy(update={"weibull": weibull.at_level(level)})
    if not rejected:
        return fit, None

    # The cuts were searched for, so each piece must gain more here than it did in that search.
    penalty = 1.5 * PENALTY * events.dispersion * (len(pieces) - 2)
    if weibull and weibull.log_likelihood >= piecewise.log_likelihood - penalty:
        update = {"best": "weibull", "summary": _describe_weibull(weibull.shape)}
    else:
        update = {"best": "piecewise", "summary": _describe_pieces(pieces)}
    return fit.model_copy(update=update), piecewise


def _p_of_constant(constant: PiecewiseHazard, binned: PiecewiseHazard, events: Events) -> float:
    """Run the likelihood-ratio test of one hazard for all ages against one for each bin."""
    statistic = 2 * (binned.log_likelihood - constant.log_likelihood) / events.dispersion
    return float(chdtrc(max(len(binned.shape) - 1, 1), max(statistic, 0)))


def _job_level(
    sample: Sample, events: Events, exponent: Exponent, size: float, shaped_time: Floats
) -> float:
    """Find the factor that turns a shape by age into the hazard of a job of `size`.

    `shaped_time` is each size's exposure, with every age weighted by the shape.
    """
    if exponent is not PROPORTIONAL:
        by_size = sample.count_by_size(events.rows)
        exponent = fit_exponent(sample.sizes, by_size, shaped_time, events.dispersion)
    return len(events) / float(relative_hazard(sample.sizes, size, exponent.value) @ shaped_time)


def _describe_weibull(shape: float) -> str:
    trend = "falls" if shape < 1 else "rises"
    return f"the hazard {trend} steadily with age; a Weibull of shape {shape:.2f} describes the log"


def _describe_pieces(pieces: tuple[Piece, ...]) -> str:
    """Say what the hazard is early on, how low it falls, and how high it rises after that."""

    def hourly(piece: Piece) -> str:
        return f"{format_number(piece.hazard_per_s * HOUR)}/h"

    calmest = min(pieces, key=lambda piece: piece.hazard_per_s)
    place = pieces.index(calmest)
    worst_later = max(pieces[place:], key=lambda piece: piece.hazard_per_s)
    early = max(pieces[: place + 1], key=lambda piece: piece.events)
    if early is calmest:
        early = pieces[0]
    stages = [f"is {hourly(early)} early on"]
    if place > 0:
        stages.append(f"falls to {hourly(calmest)} by {format_duration(calmest.from_s)}")
    if worst_later.hazard_per_s > 1.5 * calmest.hazard_per_s:
        stages.append(f"rises to {hourly(worst_later)} at {format_duration(worst_later.from_s)}")
    return f"the hazard {', '.join(stages)}; a piecewise-constant hazard describes the log"


@dataclass(frozen=True)
class _WeibullFit:
    """The shape k of a hazard k t^(k - 1) / scale^k, whose scale differs from size to size."""

    shape: float
    log_error: float
    """The standard error of the shape's logarithm."""
    unit_s: float
    cumulative: Floats
    """The sum of (age / unit_s)^shape over the attempts of each size."""
    log_likelihood: float

    def at_level(self, level: float) -> Weibull:
        spread = math.exp(min(1.96 * self.log_error, 50))
        return Weibull(
            shape=self.shape,
            shape_low=self.shape / spread,
            shape_high=self.shape * spread,
            scale_s=self.unit_s * level ** (-1 / self.shape),
        )


def _fit_weibull(sample: Sample, events: Events, exponent: float) -> _WeibullFit | None:
    """Find the likeliest Weibull shape, unless the likelihood has no peak at a sensible one."""
    unit_s = max(float(sample.exit_s.max()), 2 * _YOUNGEST_S)
    # Exposure in narrow cells of age stands in for the attempts, which may be millions.
    edges = np.geomspace(max(events.from_age_s, _YOUNGEST_S / 10), unit_s, _WEIBULL_CELLS)
    edges = np.unique(np.r_[events.from_age_s, edges])
    at_risk = sample.time_between(edges) / np.diff(edges)
    by_size = sample.count_by_size(events.rows)
    log_ages = float(np.log(np.maximum(sample.exit_s[events.rows], _YOUNGEST_S) / unit_s).sum())

    def cumulative(shape: float) -> Floats:
        return at_risk @ np.diff((edges / unit_s) ** shape)

    def likelihood(log_shape: float) -> float:
        shape = math.exp(log_shape)
        rates = rates_by_size(sample.sizes, by_size, cumulative(shape), exponent)
        of_ages = len(events) * math.log(shape / unit_s) + (shape - 1) * log_ages
        return float(xlogy(by_size, rates + 1e-300).sum()) + of_ages

    low, high = map(math.log, _WEIBULL_SHAPES)
    best, step = peak(likelihood, low, high, steps=30), 0.01
    highest = likelihood(best)
    curvature = (2 * highest - likelihood(best - step) - likelihood(best + step)) / step**2
    if not (low + step < best < high - step and curvature > 0.01):
        return None
    error = math.sqrt(events.dispersion / curvature)
    return _WeibullFit(math.exp(best), error, unit_s, cumulative(math.exp(best)), highest)


def _kaplan_meier(
    sample: Sample, events: Events, exponent: float, size: float
) -> tuple[SurvivalPoint, ...]:
    """Estimate a job's survival curve, with Greenwood's 95% band on the log(-log) scale.

    With one size in the log, this is the textbook estimate. Otherwise an attempt counts as
    (its size / the smallest)^exponent attempts at risk, so that a mixture does not bend the curve.
    """
    ages, counts = np.unique(sample.exit_s[events.rows], return_counts=True)
    knots = ages[_evenly_spaced(len(ages), _MOST_RISK_COUNTS)]
    weights = (sample.sizes / sample.sizes[0]) ** exponent
    at_risk = np.maximum(np.interp(ages, knots, weights @ sample.at_risk(knots)), counts)
    with np.errstate(divide="ignore", invalid="ignore"):
        hazard = -np.cumsum(np.log1p(-counts / at_risk))
        variance = np.cumsum(counts / (at_risk * (at_risk - counts))) * events.dispersion
        factor = np.exp(np.minimum(1.96 * np.nan_to_num(np.sqrt(variance) / hazard), 50))
    hazard /= relative_hazard(sample.sizes, size, exponent)[0]
    curves = np.stack([ages, *np.exp([-hazard, -hazard * factor, -hazard / factor])])
    points = curves[:, _evenly_spaced(len(ages), _MOST_CURVE_POINTS)].T.tolist()
    return tuple(
        SurvivalPoint(age_s=age_s, survival=survival, low=low, high=high)
        for age_s, survival, low, high in points
    )


def _evenly_spaced(count: int, most: int) -> Indices:
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.intp)
