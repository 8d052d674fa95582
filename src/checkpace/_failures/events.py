"""Find one cause's interruptions, and group them into incidents."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from checkpace._core.endings import AttemptEnd
from checkpace._core.vocabulary import DAY, Cause
from checkpace._failures.sample import Floats, Indices, Sample

TOGETHER_S = 60.0
"""Attempts that end further apart than this are never one incident."""
_LAUNCHED_TOGETHER_S = 1800.0
_WAVE_SHARE = 0.05


@dataclass(frozen=True)
class Events:
    """One cause's interruptions: their rows in the table of attempts, and each one's incident."""

    rows: Indices
    incident: Indices
    from_age_s: float
    """The age before which this cause has neither events nor exposure."""

    def __len__(self) -> int:
        return len(self.rows)

    def with_size_in(self, sample: Sample) -> "Events":
        """Leave out the events whose attempts have no size in the sample's unit."""
        has_size = sample.has_size(self.rows)
        if has_size.all():
            return self
        return Events(self.rows[has_size], self.incident[has_size], self.from_age_s)

    @cached_property
    def incident_sizes(self) -> Indices:
        sizes = np.bincount(self.incident)
        return sizes[sizes > 0]

    @property
    def incidents(self) -> int:
        return len(self.incident_sizes)

    @property
    def dispersion(self) -> float:
        """The count's variance over its mean, as events arrive in incidents (compound Poisson)."""
        return float((self.incident_sizes**2).sum() / len(self)) if len(self) else 1.0


def interrupted(attempts: pl.DataFrame, cause: Cause, burn_in_s: float) -> NDArray[np.bool_]:
    """Mark the attempts that count as an event of this cause."""
    ended: NDArray[np.bool_] = attempts["ended"].to_numpy() == AttemptEnd.of(cause).value
    if cause == "crash" and burn_in_s:
        ended &= attempts["duration"].to_numpy() > burn_in_s
    return ended


def interrupted_by_any(
    attempts: pl.DataFrame, causes: Iterable[Cause], burn_in_s: float
) -> NDArray[np.bool_]:
    """Mark the attempts that count as an event of one of these causes."""
    return np.asarray(np.any([interrupted(attempts, cause, burn_in_s) for cause in causes], axis=0))


def find_events(attempts: pl.DataFrame, cause: Cause, burn_in_s: float) -> Events:
    """Find a cause's events. In a log with no dates, each is an incident of its own."""
    rows = np.flatnonzero(interrupted(attempts, cause, burn_in_s))
    incident = np.arange(len(rows))
    if len(rows) > 1 and attempts["end"].null_count() < len(attempts):
        incident = _connected_groups(len(rows), _ended_together(attempts, rows, cause))
    return Events(rows, incident, burn_in_s if cause == "crash" else 0.0)


def _ended_together(attempts: pl.DataFrame, rows: Indices, cause: Cause) -> Indices:
    """Pair up the events that one fault produced. Each column of the result is a pair."""

    def column(name: str) -> Floats:
        """Give a column as numbers. An unknown value is NaN, which equals nothing."""
        if name not in attempts:
            return np.full(len(rows), np.nan)
        values = attempts[name]
        numbers = values if values.dtype.is_float() else values.to_physical()
        return numbers.to_numpy()[rows].astype(float)

    start, end = column("start"), column("end")
    dates = np.unique(end[~np.isnan(end)])
    window_s = 0.0
    if len(dates):
        # Across nodes, the window shrinks until chance alone joins about one event in a hundred.
        window_s = min(TOGETHER_S, max(np.ptp(dates), DAY) / len(dates) / 100)
    cluster = np.nan_to_num(column("cluster"), nan=-1)
    pairs = _neighbours(start, end, [cluster], window_s)
    if cause == "preemption":
        earlier, later = pairs
        # Machines that were launched together reach a lifetime cap together, with no shared fault.
        launched_apart = ~(abs(start[earlier] - start[later]) < _LAUNCHED_TOGETHER_S)
        is_shared = end[earlier] == end[later]
        # Unless preemptions often come in waves, a near miss is chance and only exact ties count.
        if launched_apart.sum() > _WAVE_SHARE * len(rows):
            is_shared |= launched_apart
        pairs = pairs[:, is_shared]
    if "nodelist" in attempts:
        on_same_nodes = _neighbours(start, end, [cluster, column("nodelist")], TOGETHER_S)
        pairs = np.concatenate([pairs, on_same_nodes], axis=1)
    return pairs


def _neighbours(start: Floats, end: Floats, groups: list[Floats], window_s: float) -> Indices:
    """Pair each attempt with its group's next to end, if both ran at once and end close by."""
    order = np.lexsort([end, *groups])
    earlier, later = order[:-1], order[1:]
    gap = end[later] - end[earlier]
    linked = (gap <= window_s + 1e-3) & ((start[later] < end[earlier]) | (gap == 0))
    for group in groups:
        linked &= group[earlier] == group[later]
    return np.stack([earlier[linked], later[linked]])


def _connected_groups(count: int, pairs: Indices) -> Indices:
    """Label each event with the lowest number that a chain of pairs joins it to.

    SciPy's `connected_components` does the same, but importing it would slow every fit.
    """
    earlier, later = pairs
    label = np.arange(count)
    while (label[earlier] != label[later]).any():
        lower = np.minimum(label[earlier], label[later])
        np.minimum.at(label, np.r_[label[earlier], label[later]], np.r_[lower, lower])
        while (label != label[label]).any():
            label = label[label]
    return label
