"""The rows of a table of events, put in order and told as a run's events."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from checkpace._runlogs.events import Event, Kind

_ECHO_S = 5


class Row(NamedTuple):
    kind: Kind
    time_s: float
    step: float | None
    value: Any
    facts: list[tuple[str, Any]]


def each_once(rows: list[Row]) -> Iterator[Row]:
    """Exports that overlap repeat rows, and every rank may write its own."""
    seen = {rows[0][:4]}
    yield rows[0]
    for last, row in pairwise(rows):
        again = row.kind == last.kind and row.kind in ("launch", "restored")
        if row[:4] not in seen and not (again and abs(row.time_s - last.time_s) < _ECHO_S):
            yield row
        seen.add(row[:4])


def in_order(rows: list[Row]) -> tuple[list[Row], bool]:
    """By time, unless the rows' own order tells a simpler story, as after a clock stepped back.

    Also whether they were mixed up.
    """
    rows = rows[::-1] if rows[0].time_s > rows[-1].time_s else rows
    by_time = sorted(rows, key=lambda row: row.time_s)
    if by_time == rows or _unannounced(by_time) > _unannounced(rows):
        return rows, False
    return by_time, True


def _unannounced(rows: list[Row]) -> int:
    return sum(each.kind == "launch" and each.time_s is None for each in events(rows))


def with_seconds_as_steps(rows: list[Row]) -> Iterator[Row]:
    """For a table with no steps. A relaunch is taken to resume from the last durable save."""
    waits = any(row.kind == "restored" for row in rows)
    step = durable = 0.0
    begun: float | None = None
    training_since: float | None = None
    for row in rows:
        if row.kind in ("launch", "restored"):
            step, begun = durable, None
        elif training_since is not None:
            step += max(row.time_s - training_since, 0)
        own = begun if row.kind in ("resumed", "saved") and begun is not None else step
        if row.kind == "saved":
            durable, begun = own, None
        begun = step if row.kind == "saving" else begun
        if row.kind != "notice" or training_since is not None:
            idle = row.kind in ("saving", "end") or (row.kind == "launch" and waits)
            training_since = None if idle else row.time_s
        yield row._replace(step=own)


def events(rows: list[Row]) -> Iterator[Event]:
    """A restore, a step that goes back, or any row after an end begins an attempt too."""
    is_over, reached = False, None
    for row in rows:
        step = row.step if row.kind in ("step", "saving") else None
        again = reached is not None and (
            row.kind == "restored" or (step is not None and step < reached)
        )
        if row.kind == "launch" or again or (is_over and row.kind != "end"):
            is_over, reached = False, None
            yield Event("launch", row.time_s if row.kind == "launch" else None)
        is_over |= row.kind == "end"
        if row.kind in ("step", "saving", "saved", "restored"):
            reached = max(reached or 0, step or 0)
        yield from (Event("fact", None, value=fact) for fact in row.facts)
        if row.kind != "launch":
            yield Event(row.kind, row.time_s, row.step, row.value)
        elif row.step is not None:
            yield Event("restored", None, row.step)
