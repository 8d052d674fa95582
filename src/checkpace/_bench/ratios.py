"""One timing over another, with an interval."""

import itertools
import math
from collections.abc import Iterable, Iterator

from checkpace._core.documents.measured import Comparison, Ratio, Samples
from checkpace._core.samples import Z_95


def ratio(above: Samples, below: Samples) -> Ratio:
    """The ratio of the medians, in the Mann-Whitney interval of a scale (Moses, 1965).

    The ends are the k-th smallest and largest of all pairs' ratios. That assumes no shape of the
    noise, which in timings is skewed.
    """
    point, n, m = above.median / below.median, len(above.samples), len(below.samples)
    if min(n, m) < 2:
        return Ratio(ratio=point, low=None, high=None, confidence=None)
    pairs = sorted(one / other for one in above.samples for other in below.samples)
    k = max(int(n * m / 2 - Z_95 * math.sqrt(n * m * (n + m + 1) / 12)), 1)
    return Ratio(
        ratio=point,
        low=min(pairs[k - 1], point),
        high=max(pairs[-k], point),
        confidence=min(0.95, 1 - 2 / math.comb(n + m, n)),
    )


def ratio_if_any(above: Samples | None, below: Samples | None) -> Ratio | None:
    return ratio(above, below) if above and below else None


def paired(ratios: Samples) -> Ratio:
    """The median of ratios that were each taken within a run, in the sign test's interval."""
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


def compared(above: Samples | None, below: Samples | None, **labels: str) -> Iterator[Comparison]:
    if found := ratio_if_any(above, below):
        yield Comparison._extending(found, **labels)


def worse_first(comparisons: Iterable[Comparison]) -> tuple[Comparison, ...]:
    slower = (each for each in comparisons if each.ratio > 1)
    return tuple(sorted(slower, key=lambda each: (not each.beyond_noise, -each.ratio)))


def excess(found: Ratio) -> dict[str, float | None]:
    """A ratio as the fields of an overhead."""
    low, high = (None if end is None else end - 1 for end in (found.low, found.high))
    return {"share": found.ratio - 1, "low": low, "high": high, "confidence": found.confidence}
