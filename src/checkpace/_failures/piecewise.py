"""Fit a hazard that is constant between cuts in age, and search for the best cuts."""

from dataclasses import dataclass

import numpy as np
from scipy.special import xlogy

from checkpace._failures.events import Events
from checkpace._failures.rates import rates_by_size
from checkpace._failures.sample import Floats, Indices, Sample

PENALTY = 3.0
"""The log-likelihood that one more piece must gain: about BIC's for a few hundred events."""
_MOST_BINS = 100
_FEWEST_EVENTS_IN_BIN = 5


@dataclass(frozen=True)
class PiecewiseHazard:
    """From the age `edges[j]` to the next, the hazard of size i is `rates[i] * shape[j]`."""

    edges: Floats
    events: Floats
    """The count in each piece."""
    time: Floats
    """The time at risk for each size and piece."""
    shape: Floats
    rates: Floats
    log_likelihood: float

    def cumulative(self, ages: Floats, longest_s: float) -> Floats:
        """Integrate `shape` up to each age."""
        if len(self.shape) == 1:
            return np.asarray(np.maximum(ages - self.edges[0], 0) * self.shape[0])
        edges = np.minimum(self.edges, longest_s)
        return np.interp(ages, edges, np.r_[0, np.cumsum(self.shape * np.diff(edges))])


def fit_at_cuts(sample: Sample, events: Events, exponent: float, cuts: Floats) -> PiecewiseHazard:
    """Fit the hazard by maximum likelihood, for pieces that meet at these ages."""
    edges = np.r_[events.from_age_s, cuts, np.inf]
    piece = np.searchsorted(cuts, sample.exit_s[events.rows], "right")
    counts = np.bincount(piece, minlength=len(cuts) + 1).astype(float)
    time = sample.time_between(edges) if len(cuts) else sample.time_past(edges[0])[:, None]
    by_size = sample.count_by_size(events.rows)
    shape, previous = np.ones(len(counts)), -np.inf
    # This is iterative proportional fitting: the rates and the shape are fitted in turn.
    for _ in range(200):
        rates = rates_by_size(sample.sizes, by_size, time @ shape, exponent)
        shape = counts / np.maximum(rates @ time, 1e-300)
        likelihood = float(xlogy(by_size, rates + 1e-300).sum() + xlogy(counts, shape).sum())
        if likelihood - previous < 1e-4:
            break
        previous = likelihood
    # An age with no event yet is not safe, so it gets half of one.
    shape = np.maximum(counts, 0.5) / np.maximum(rates @ time, 1e-12)
    return PiecewiseHazard(edges, counts, time, shape, rates, likelihood)


def fit_constant(sample: Sample, events: Events, exponent: float) -> PiecewiseHazard:
    """Fit one hazard for all ages."""
    return fit_at_cuts(sample, events, exponent, np.empty(0))


def fit_five_bins(sample: Sample, events: Events, exponent: float, ages: Floats) -> PiecewiseHazard:
    """Fit five pieces that hold equally many of the events, whose sorted ages these are."""
    before, _ = _bin_bounds(ages, events.from_age_s, 5)
    # The first bin needs no cut before it, unless ties leave it as the only one.
    cuts = before[1:] if len(before) > 1 else before[before > events.from_age_s]
    return fit_at_cuts(sample, events, exponent, cuts)


def fit_best_cuts(
    sample: Sample, events: Events, exponent: float, ages: Floats, rates: Floats
) -> PiecewiseHazard:
    """Fit the pieces with the best penalised likelihood, given each size's rate."""
    bins = int(np.clip(len(ages) / events.dispersion / _FEWEST_EVENTS_IN_BIN, 1, _MOST_BINS))
    cuts = possible_cuts(ages, events.from_age_s, float(sample.exit_s.max()), bins)
    edges = np.r_[events.from_age_s, cuts, np.inf]
    counts = np.r_[0, np.searchsorted(ages, cuts), len(ages)]
    exposure = np.r_[0, np.cumsum(rates @ sample.time_between(edges))]
    firsts = best_partition(counts, exposure, PENALTY * events.dispersion)
    return fit_at_cuts(sample, events, exponent, edges[firsts[1:]])


def possible_cuts(ages: Floats, from_age_s: float, until_s: float, bins: int) -> Floats:
    """List the ages at which a search may cut, for events at these sorted ages.

    Cuts hug the events, so that a lifetime cap shows as a cliff and not as a long slope.
    """
    before, after = _bin_bounds(ages, from_age_s, bins)
    cuts = np.unique(np.r_[before, after[1:], ages[-1] * 1.002])
    return np.asarray(cuts[(cuts > from_age_s) & (cuts < until_s)])


def _bin_bounds(ages: Floats, from_age_s: float, bins: int) -> tuple[Floats, Floats]:
    """Put equally many of these sorted events in each bin.

    Return the age just before each bin's first event, and the age just after the event before it.
    """
    firsts = np.unique(np.searchsorted(ages, ages[np.arange(bins) * len(ages) // bins]))
    below = np.r_[from_age_s, ages][firsts]
    above = ages[firsts]
    margin = np.minimum((above - below) / 2, 0.002 * above)
    return above - margin, below + margin


def best_partition(counts: Indices, exposure: Floats, penalty: float) -> list[int]:
    """Find the edges at which pieces begin, given the events and the exposure up to each edge.

    Each piece has a Poisson rate of its own, and costs `penalty` in log-likelihood. The search is
    by dynamic programming, in which `score[n]` is that of the best pieces up to edge n.
    """
    score, previous = np.zeros(len(counts)), np.zeros(len(counts), int)
    for end in range(1, len(counts)):
        count = counts[end] - counts[:end]
        gain = xlogy(count, count / np.maximum(exposure[end] - exposure[:end], 1e-12))
        options = score[:end] + gain - penalty
        previous[end] = options.argmax()
        score[end] = options[previous[end]]
    firsts = [int(previous[-1])]
    while firsts[-1]:
        firsts.append(int(previous[firsts[-1]]))
    return firsts[::-1]
