"""Whether a cause's hazard depends on an attempt's age, and which shape describes it."""

import math

import numpy as np
from scipy.special import chdtrc

from checkpace._core.documents.fit import AgeFit, Piece, Weibull
from checkpace._core.wording import format_duration, format_number
from checkpace._failures.events import Events
from checkpace._failures.kaplan_meier import kaplan_meier
from checkpace._failures.pieces import PENALTY, Pieces, best_pieces, fit_pieces, five_bins
from checkpace._failures.sample import Floats, Sample
from checkpace._failures.size import PROPORTIONAL, Exponent, fit_exponent, relative_hazard
from checkpace._failures.weibull import WeibullFit, fit_weibull

FEWEST_TO_TEST = 50
FEWEST_TO_FIT = 10
SIGNIFICANCE = 0.01


def fit_age(
    sample: Sample, events: Events, exponent: Exponent, size: float, *, in_full: bool
) -> tuple[AgeFit, Pieces | None]:
    """The fit for a job of `size`, and its pieces where the hazard is not constant.

    Unless `in_full`, shapes are fitted only once a constant hazard has been rejected.
    """
    ages = np.sort(sample.exit[events.rows])
    longest_s = float(sample.exit.max())
    weights = relative_hazard(sample.sizes, size, exponent.value)
    exposure_s = float(weights @ sample.total_past(events.from_age_s))
    fit = AgeFit(
        best="constant",
        p_value=None,
        summary=f"too few incidents to test ({events.incidents} of {FEWEST_TO_TEST}), so a "
        "constant hazard is assumed",
        size=size,
        from_s=events.from_age_s,
        longest_s=longest_s,
        constant_hazard_per_s=len(events) / exposure_s if exposure_s else None,
    )
    if in_full:
        fit = fit.model_copy(
            update={"kaplan_meier": kaplan_meier(sample, events, exponent.value, size)}
        )
    if events.incidents < (FEWEST_TO_FIT if in_full else FEWEST_TO_TEST):
        return fit, None

    binned = five_bins(sample, events, exponent.value, ages)
    rejected = False
    if events.incidents >= FEWEST_TO_TEST:
        constant = fit_pieces(sample, events, exponent.value, np.empty(0))
        ratio = 2 * (binned.log_likelihood - constant.log_likelihood) / events.dispersion
        p_value = float(chdtrc(max(len(binned.shape) - 1, 1), max(ratio, 0)))
        rejected = p_value < SIGNIFICANCE
        summary = f"a constant hazard describes the log (p = {p_value:.2f})"
        fit = fit.model_copy(update={"p_value": p_value, "summary": summary})
    if not (rejected or in_full):
        return fit, None

    pieces = best_pieces(sample, events, exponent.value, ages, binned.rates)
    if rejected and len(pieces.shape) == 1:
        pieces = binned
    found = fit_weibull(sample, events, exponent.value)

    def level(time: Floats) -> float:
        """The factor on a shape that gives the job's hazard: age shape x size^beta."""
        by_size = sample.count(events.rows)
        beta = exponent
        if exponent is not PROPORTIONAL:
            beta = fit_exponent(sample.sizes, by_size, time, events.dispersion)
        return len(events) / float(relative_hazard(sample.sizes, size, beta.value) @ time)

    hazards = pieces.shape * level(pieces.time @ pieces.shape)
    piecewise = tuple(
        Piece(from_s=edge, events=int(count), hazard_per_s=hazard)
        for edge, count, hazard in zip(pieces.edges[:-1], pieces.events, hazards, strict=True)
    )
    weibull = _weibull(found, level(found.cumulative)) if found else None
    fit = fit.model_copy(update={"piecewise": piecewise, "weibull": weibull})
    if not rejected:
        return fit, None
    # The cuts were searched for, so each piece must gain more here than it did in that search.
    extra_pieces = 1.5 * PENALTY * events.dispersion * (len(piecewise) - 2)
    if weibull and found and found.log_likelihood >= pieces.log_likelihood - extra_pieces:
        trend = "falls" if weibull.shape < 1 else "rises"
        summary = f"the hazard {trend} steadily with age; a Weibull of shape {weibull.shape:.2f} "
        update = {"best": "weibull", "summary": summary + "describes the log"}
    else:
        update = {"best": "piecewise", "summary": _describe(piecewise)}
    return fit.model_copy(update=update), pieces


def _weibull(found: WeibullFit, level: float) -> Weibull:
    spread = math.exp(min(1.96 * found.log_error, 50))
    return Weibull(
        shape=found.shape,
        shape_low=found.shape / spread,
        shape_high=found.shape * spread,
        scale_s=found.unit_s * level ** (-1 / found.shape),
    )


def _describe(pieces: tuple[Piece, ...]) -> str:
    def hourly(piece: Piece) -> str:
        return f"{format_number(piece.hazard_per_s * 3600)}/h"

    calm = min(range(len(pieces)), key=lambda index: pieces[index].hazard_per_s)
    worst = max(pieces[calm:], key=lambda piece: piece.hazard_per_s)
    early = max(pieces[: calm + 1], key=lambda piece: piece.events)
    early = pieces[0] if early is pieces[calm] else early
    steps = [f"is {hourly(early)} early on"]
    if calm:
        steps.append(f"falls to {hourly(pieces[calm])} by {format_duration(pieces[calm].from_s)}")
    if worst.hazard_per_s > 1.5 * pieces[calm].hazard_per_s:
        steps.append(f"rises to {hourly(worst)} at {format_duration(worst.from_s)}")
    return f"the hazard {', '.join(steps)}; a piecewise-constant hazard describes the log"
