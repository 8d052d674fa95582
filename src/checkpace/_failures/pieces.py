"""A piecewise-constant hazard by age, with the level left free for each class of size."""

from dataclasses import dataclass

import numpy as np
from scipy.special import xlogy

from checkpace._failures.events import Events
from checkpace._failures.sample import Floats, Indices, Sample
from checkpace._failures.size import free_rates

PENALTY = 3.0
"""The log-likelihood that one more piece must gain: about BIC's for a few hundred events."""
_MOST_CUTS = 100
_FEWEST_IN_PIECE = 5


@dataclass(frozen=True)
class Pieces:
    """The hazard of size i between `edges` j and j + 1 is `rates[i] * shape[j]`."""

    edges: Floats
    events: Floats
    time: Floats
    """Time at risk for each size and piece."""
    shape: Floats
    rates: Floats
    log_likelihood: float

    def cumulative(self, ages: Floats, longest_s: float) -> Floats:
        """The integral of `shape` up to each age."""
        if len(self.shape) == 1:
            return np.asarray(np.maximum(ages - self.edges[0], 0) * self.shape[0])
        edges = np.minimum(self.edges, longest_s)
        return np.interp(ages, edges, np.r_[0, np.cumsum(self.shape * np.diff(edges))])


def fit_pieces(sample: Sample, events: Events, exponent: float, cuts: Floats) -> Pieces:
    edges = np.r_[events.from_age_s, cuts, np.inf]
    ages = sample.exit[events.rows]
    counts = np.bincount(np.searchsorted(cuts, ages, "right"), minlength=len(cuts) + 1).astype(
        float
    )
    time = sample.time_between(edges) if len(cuts) else sample.total_past(edges[0])[:, None]
    by_size = sample.count(events.rows)
    shape, before = np.ones(len(counts)), -np.inf
    # Proportional fitting: each half is the maximum likelihood given the other.
    for _ in range(200):
        rates = free_rates(sample.sizes, by_size, time @ shape, exponent)
        shape = counts / np.maximum(rates @ time, 1e-300)
        likelihood = float(xlogy(by_size, rates + 1e-300).sum() + xlogy(counts, shape).sum())
        if likelihood - before < 1e-4:
            break
        before = likelihood
    # An age with no event yet is not safe: it gets half of one.
    shape = np.maximum(counts, 0.5) / np.maximum(rates @ time, 1e-12)
    return Pieces(edges, counts, time, shape, rates, likelihood)


def equal_event_cuts(ages: Floats, from_age_s: float, bins: int) -> tuple[Floats, Floats]:
    """For sorted ages, the cuts just before each bin's first event and just after the last one's.

    Cuts hug the events, so that a lifetime cap shows as a cliff and not as a long slope.
    """
    firsts = np.unique(np.searchsorted(ages, ages[np.arange(bins) * len(ages) // bins]))
    below = np.r_[from_age_s, ages][firsts]
    above = ages[firsts]
    margin = np.minimum((above - below) / 2, 0.002 * above)
    return above - margin, below + margin


def five_bins(sample: Sample, events: Events, exponent: float, ages: Floats) -> Pieces:
    before, _ = equal_event_cuts(ages, events.from_age_s, 5)
    # The first bin needs no cut before it, unless ties leave it as the only one.
    cuts = before[1:] if len(before) > 1 else before[before > events.from_age_s]
    return fit_pieces(sample, events, exponent, cuts)


def best_pieces(
    sample: Sample, events: Events, exponent: float, ages: Floats, rates: Floats
) -> Pieces:
    """The partition with the best penalised likelihood, by dynamic programming over fine cuts."""
    bins = int(np.clip(len(ages) / events.dispersion / _FEWEST_IN_PIECE, 1, _MOST_CUTS))
    before, after = equal_event_cuts(ages, events.from_age_s, bins)
    cuts = np.unique(np.r_[before, after[1:], ages[-1] * 1.002])
    cuts = cuts[(cuts > events.from_age_s) & (cuts < sample.exit.max())]
    edges = np.r_[events.from_age_s, cuts, np.inf]
    counts = np.r_[0, np.searchsorted(ages, cuts), len(ages)]
    exposure = np.r_[0, np.cumsum(rates @ sample.time_between(edges))]
    firsts = best_partition(counts, exposure, PENALTY * events.dispersion)
    return fit_pieces(sample, events, exponent, edges[firsts[1:]])


def best_partition(counts: Indices, exposure: Floats, penalty: float) -> list[int]:
    """Find the edges at which pieces begin, given the events and the exposure up to each edge.

    Each piece has a Poisson rate of its own, and costs `penalty` in log-likelihood.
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
