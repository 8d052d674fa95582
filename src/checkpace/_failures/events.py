"""One cause's interruptions, and the incidents that they belong to."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from checkpace._core.vocabulary import Cause
from checkpace._failures.sample import Floats, Indices, Sample
from checkpace._history.states import End

TOGETHER_S = 60.0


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


def interrupted(cause: Cause, burn_in_s: float) -> pl.Expr:
    """The attempts that count as an event of this cause."""
    ended = pl.col("ended") == End.of(cause)
    return ended & (pl.col("duration") > burn_in_s) if cause == "crash" and burn_in_s else ended


def find_events(attempts: pl.DataFrame, cause: Cause, burn_in_s: float) -> Events:
    rows = np.flatnonzero(attempts.select(interrupted(cause, burn_in_s)).to_series().to_numpy())
    incident = np.arange(len(rows))
    if len(rows) > 1 and attempts["end"].null_count() < len(attempts):
        names = [name for name in ("start", "end", "cluster", "nodelist") if name in attempts]
        incident = _incidents(attempts[rows, names], cause)
    return Events(rows, incident, burn_in_s if cause == "crash" else 0.0)


def _incidents(events: pl.DataFrame, cause: Cause) -> Indices:
    """Attempts that ran at once are one incident if they end together, or nearly so on one node."""
    start, end = events["start"].to_numpy(), events["end"].to_numpy()
    stamps = np.unique(end[~np.isnan(end)])
    # Across nodes, the window shrinks until chance alone joins about one event in a hundred.
    # Preemptions get none: machines launched together reach a lifetime cap together.
    window = 0.0
    if cause != "preemption" and len(stamps):
        window = min(TOGETHER_S, max(np.ptp(stamps), 86400) / len(stamps) / 100)
    cluster = _codes(events, "cluster")
    pairs = [_neighbours(start, end, [cluster], window)]
    if "nodelist" in events:
        pairs.append(_neighbours(start, end, [cluster, _codes(events, "nodelist")], TOGETHER_S))
    earlier, later = np.concatenate(pairs, axis=1)
    incident = np.arange(len(events))
    while (incident[earlier] != incident[later]).any():
        lower = np.minimum(incident[earlier], incident[later])
        np.minimum.at(incident, np.r_[incident[earlier], incident[later]], np.r_[lower, lower])
        while (incident != incident[incident]).any():
            incident = incident[incident]
    return incident


def _codes(events: pl.DataFrame, name: str) -> Floats:
    if name not in events:
        return np.zeros(len(events))
    codes = events[name].to_physical().cast(pl.Float64)
    # NaN equals nothing, so attempts whose nodes are unknown never share one.
    return codes.fill_null(np.nan if name == "nodelist" else -1).to_numpy()


def _neighbours(start: Floats, end: Floats, groups: list[Floats], window: float) -> Indices:
    order = np.lexsort([end, *groups])
    earlier, later = order[:-1], order[1:]
    gap = end[later] - end[earlier]
    linked = (gap <= window + 1e-3) & ((start[later] < end[earlier]) | (gap == 0))
    for group in groups:
        linked &= group[earlier] == group[later]
    return np.stack([earlier[linked], later[linked]])
