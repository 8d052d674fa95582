"""Summaries of what was measured: timings, and the share of notices that led to a save."""

import math
import statistics
from collections.abc import Iterable

from checkpace._core.documents.measured import NoticeShare, Samples

Z_95 = statistics.NormalDist().inv_cdf(0.975)


def summary(samples: Iterable[float]) -> Samples:
    """Summarize one or more measurements, and keep them all."""
    values = tuple(samples)
    return Samples(
        samples=values,
        mean=statistics.fmean(values),
        stdev=statistics.stdev(values) if len(values) > 1 else None,
        median=statistics.median(values),
        min=min(values),
        max=max(values),
    )


def summary_if_any(samples: Iterable[float]) -> Samples | None:
    """Summarize the measurements, or return None if there are none."""
    values = list(samples)
    return summary(values) if values else None


def notice_share(saved: int, sent: int) -> NoticeShare | None:
    """Estimate the share of notices that lead to a save, with Wilson's 95% score interval."""
    if not sent:
        return None
    middle = (saved + Z_95**2 / 2) / (sent + Z_95**2)
    half = Z_95 / (sent + Z_95**2) * math.sqrt(saved * (sent - saved) / sent + Z_95**2 / 4)
    low, high = max(middle - half, 0), min(middle + half, 1)
    return NoticeShare(sent=sent, saved=saved, share=saved / sent, low=low, high=high)
