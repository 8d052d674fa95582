"""Bring a fitted hazard into line with how attempts of about the job's size really lived."""

import numpy as np
from scipy.special import xlogy

from checkpace._failures.lives import Lives
from checkpace._failures.pieces import best_partition, equal_event_cuts
from checkpace._planning.survival import Floats, Survival

FEWEST_EVENTS = 10
_PENALTY = 5.0
"""The log-likelihood that each correction must gain, so that chance rarely makes one."""
_PRIOR_EVENTS = 1.0
"""How many events the fit counts for beside a piece's own."""
_EVENTS_IN_BIN = 4
_MOST_BINS = 60
_YOUNGEST_S = 60.0


def time_before(lives: Lives, ages: Floats, weights: Floats) -> Floats:
    """Give the weighted time that these attempts were seen to run before each age."""

    def up_to(ends: Floats) -> Floats:
        order = np.argsort(ends)
        ended = ends[order].searchsorted(ages)
        time = np.r_[0, np.cumsum((ends * weights)[order])]
        weight = np.r_[0, np.cumsum(weights[order])]
        return np.asarray(time[ended] + (weight[-1] - weight[ended]) * ages)

    if not lives.entry_s.any():
        return up_to(lives.exit_s)
    return up_to(lives.exit_s) - up_to(lives.entry_s)


def expected_before(fitted: Survival, lives: Lives, ages: Floats, weights: Floats) -> Floats:
    """Give the interruptions that the fit expects of these attempts before each age."""
    edges = np.unique(np.r_[fitted.edges, ages])
    time = np.maximum(np.diff(time_before(lives, edges, weights)), 0)
    expected = np.r_[0, np.cumsum(fitted.hazard(edges[:-1]) * time)]
    return np.asarray(expected[edges.searchsorted(ages)])


def rate_ratio(events: float, expected: float, dispersion: float) -> float:
    """Give the events over those expected, or 1 where chance explains the difference."""
    if _gain(np.array(events), np.array(expected)) <= _PENALTY * dispersion:
        return 1.0
    return (events + _PRIOR_EVENTS) / (expected + _PRIOR_EVENTS)


def corrected(
    fitted: Survival, lives: Lives, weights: Floats, dispersion: float
) -> Survival | None:
    """Scale the hazard in each stretch of age to these attempts' own interruptions.

    The fit pools every size, and tests ages only from 50 incidents on. This gives None unless
    the attempts show that the fit's shape is wrong for them.
    """
    ages = np.sort(lives.exit_s[lives.interrupted])
    longest_s = float(lives.exit_s.max())
    before, after = equal_event_cuts(ages, 0.0, min(len(ages) // _EVENTS_IN_BIN, _MOST_BINS))
    cuts = np.unique(np.r_[before, after[1:], ages[-1] * 1.002])
    edges = np.r_[0, cuts[(cuts > 0) & (cuts < longest_s)], longest_s + 1]
    counts = np.asarray(ages.searchsorted(edges))
    expected = expected_before(fitted, lives, edges, weights)
    firsts = best_partition(counts, expected, _PENALTY * dispersion)
    if len(firsts) == 1:
        return None
    seen, due = (np.diff(total[[*firsts, -1]]) for total in (counts, expected))
    # Where the fit expects next to nothing, as just before a cap, the events speak for themselves.
    prior = _PRIOR_EVENTS * np.minimum(due, 1)
    ratios = (seen + prior) / np.maximum(due + prior, 1e-300)
    merged = np.unique(np.r_[fitted.edges, edges[firsts]])
    piece = edges[firsts].searchsorted(merged, "right") - 1
    return Survival(merged, fitted.hazard(merged) * ratios[piece])


def _gain(events: Floats, expected: Floats) -> float:
    """Give the Poisson log-likelihood that the events' own rate gains over the expected one."""
    return float(xlogy(events, events / np.maximum(expected, 1e-300)) - events + expected)


def with_planned_ends(interrupted: Survival, lives: Lives) -> Survival:
    """Let attempts end as planned at the ages that these did, and none outlive the longest."""
    longest_s = float(lives.exit_s.max())
    doublings = np.arange(np.log2(max(longest_s / 1.5 / _YOUNGEST_S, 1)))
    bins = np.r_[0, _YOUNGEST_S * 2**doublings, longest_s]
    # Those that lasted longest end where the curve does.
    planned = ~lives.interrupted & ~lives.running & (lives.exit_s < 0.99 * longest_s)
    counts = np.histogram(lives.exit_s[planned], bins)[0]
    time = np.diff(time_before(lives, bins, np.ones(len(lives))))
    rates = counts / np.maximum(time, 1.0)
    edges = np.unique(np.r_[interrupted.edges, bins[:-1]])
    piece = bins[:-1].searchsorted(edges, "right") - 1
    return Survival(edges, interrupted.hazard(edges), rates[piece], longest_s)
