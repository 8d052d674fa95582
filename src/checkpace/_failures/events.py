"""One cause's interruptions, and the incidents that they belong to."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from checkpace._core.endings import AttemptEnd
from checkpace._core.vocabulary import Cause
from checkpace._failures.sample import Floats, Indices, Sample

TOGETHER_S = 60.0
_ONE_BATCH_S = 1800.0
_WAVES = 0.05


@dataclass(frozen=True)
class Events:
    rows: Indices
    incident: Indices
    from_age_s: float
    """The age before which this cause has neither events nor exposure."""

    def __len__(self) -> int:
        return len(self.rows)

    def within(self, sample: Sample) -> "Events":
        sized = sample.sized(self.rows)
        return (
            self if sized.all() else Events(self.rows[sized], self.incident[sized], self.from_age_s)
        )

    @cached_property
    def incident_sizes(self) -> Indices:
        sizes = np.bincount(self.incident)
        return sizes[sizes > 0]

    @property
    def incidents(self) -> int:
        return len(self.incident_sizes)

    @property
    def dispersion(self) -> float:
        """Variance over mean of a count whose events arrive in these groups (compound Poisson)."""
        return float((self.incident_sizes**2).sum() / len(self)) if len(self) else 1.0


def interrupted(attempts: pl.DataFrame, cause: Cause, burn_in_s: float) -> NDArray[np.bool_]:
    """The attempts that count as an event of this cause."""
    ended: NDArray[np.bool_] = attempts["ended"].to_numpy() == AttemptEnd.of(cause).value
    if cause == "crash" and burn_in_s:
        ended &= attempts["duration"].to_numpy() > burn_in_s
    return ended


def find_events(attempts: pl.DataFrame, cause: Cause, burn_in_s: float) -> Events:
    rows = np.flatnonzero(interrupted(attempts, cause, burn_in_s))
    incident = np.arange(len(rows))
    if len(rows) > 1 and attempts["end"].null_count() < len(attempts):
        incident = _incidents(attempts, rows, cause)
    return Events(rows, incident, burn_in_s if cause == "crash" else 0.0)


def _incidents(attempts: pl.DataFrame, rows: Indices, cause: Cause) -> Indices:
    """Attempts that ran at once are one incident if they end together, or nearly so on one node."""

    def values(name: str) -> Floats:
        """Unknown ones are NaN, which equals nothing."""
        if name not in attempts:
            return np.full(len(rows), np.nan)
        column = attempts[name]
        numbers = column if column.dtype.is_float() else column.to_physical()
        return numbers.to_numpy()[rows].astype(float)

    start, end = values("start"), values("end")
    stamps = np.unique(end[~np.isnan(end)])
    # Across nodes, the window shrinks until chance alone joins about one event in a hundred.
    window = min(TOGETHER_S, max(np.ptp(stamps), 86400) / len(stamps) / 100) if len(stamps) else 0.0
    cluster = np.nan_to_num(values("cluster"), nan=-1)
    pairs = [_neighbours(start, end, [cluster], window)]
    if cause == "preemption":
        # Machines that were launched together reach a lifetime cap together, with no one fault.
        earlier, later = pairs[0]
        one_batch = abs(start[earlier] - start[later]) < _ONE_BATCH_S
        # Nor is the odd near miss a wave: either many come together, or only ties count.
        waves = (~one_batch).sum() > _WAVES * len(rows)
        pairs[0] = pairs[0][:, (~one_batch & waves) | (end[earlier] == end[later])]
    if "nodelist" in attempts:
        pairs.append(_neighbours(start, end, [cluster, values("nodelist")], TOGETHER_S))
    earlier, later = np.concatenate(pairs, axis=1)
    incident = np.arange(len(rows))
    while (incident[earlier] != incident[later]).any():
        lower = np.minimum(incident[earlier], incident[later])
        np.minimum.at(incident, np.r_[incident[earlier], incident[later]], np.r_[lower, lower])
        while (incident != incident[incident]).any():
            incident = incident[incident]
    return incident


def _neighbours(start: Floats, end: Floats, groups: list[Floats], window: float) -> Indices:
    order = np.lexsort([end, *groups])
    earlier, later = order[:-1], order[1:]
    gap = end[later] - end[earlier]
    linked = (gap <= window + 1e-3) & ((start[later] < end[earlier]) | (gap == 0))
    for group in groups:
        linked &= group[earlier] == group[later]
    return np.stack([earlier[linked], later[linked]])
