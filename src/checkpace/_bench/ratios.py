"""Compare timings by their ratio, with a confidence interval."""

import itertools
import math
from collections.abc import Iterable, Iterator

from checkpace._core.documents.measured import Comparison, Overhead, Ratio, Samples
from checkpace._core.samples import Z_95


def ratio(numerator: Samples, denominator: Samples) -> Ratio:
    """Return the ratio of the medians, in the Mann-Whitney interval of a scale (Moses, 1965).

    The interval's ends are the k-th smallest and the k-th largest ratio over all pairs of samples.
    It assumes no shape for the noise, which in timings is skewed.
    """
    point = numerator.median / denominator.median
    n, m = len(numerator.samples), len(denominator.samples)
    if min(n, m) < 2:
        return Ratio(ratio=point, low=None, high=None, confidence=None)
    pairs = sorted(above / below for above in numerator.samples for below in denominator.samples)
    k = max(int(n * m / 2 - Z_95 * math.sqrt(n * m * (n + m + 1) / 12)), 1)
    return Ratio(
        ratio=point,
        low=min(pairs[k - 1], point),
        high=max(pairs[-k], point),
        # With few samples, even the widest interval falls short of 95%.
        confidence=min(0.95, 1 - 2 / math.comb(n + m, n)),
    )


def ratio_if_any(numerator: Samples | None, denominator: Samples | None) -> Ratio | None:
    """Return their ratio, or None if either was never measured."""
    return ratio(numerator, denominator) if numerator and denominator else None


def paired(ratios: Samples) -> Ratio:
    """Return the median of ratios that were each taken within a run, in the sign test's interval.

    The interval's ends are the k-th smallest and the k-th largest ratio, where k is the largest
    number whose two binomial tails together hold at most 5%.
    """
    ordered, n = sorted(ratios.samples), len(ratios.samples)
    if n < 2:
        return Ratio(ratio=ratios.median, low=None, high=None, confidence=None)
    tails = list(itertools.accumulate(2 * math.comb(n, i) / 2**n for i in range(n)))
    k = max(sum(tail <= 0.05 for tail in tails), 1)
    return Ratio(
        ratio=ratios.median,
        low=ordered[k - 1],
        high=ordered[-k],
        confidence=min(0.95, 1 - tails[0]),
    )


def compare(
    timings: Samples | None,
    reference: Samples | None,
    *,
    name: str,
    against: str,
    storage: str,
    clock: str,
) -> Iterator[Comparison]:
    """Yield the comparison of two timings, or nothing if either was never measured."""
    if found := ratio_if_any(timings, reference):
        yield Comparison._extending(found, name=name, against=against, storage=storage, clock=clock)


def worst_first(comparisons: Iterable[Comparison]) -> tuple[Comparison, ...]:
    """Keep the comparisons that show a slower time. Those beyond the noise come first."""
    slower = [comparison for comparison in comparisons if comparison.ratio > 1]
    slower.sort(key=lambda comparison: (not comparison.beyond_noise, -comparison.ratio))
    return tuple(slower)


def overhead(
    slowdown: Ratio, *, workload: str, hardware: str, window_s: float, window: str
) -> Overhead:
    """Turn a ratio of times into a share of extra time, and say where it was seen."""
    return Overhead(
        share=slowdown.ratio - 1,
        low=None if slowdown.low is None else slowdown.low - 1,
        high=None if slowdown.high is None else slowdown.high - 1,
        confidence=slowdown.confidence,
        workload=workload,
        hardware=hardware,
        window_s=window_s,
        window=window,
    )
