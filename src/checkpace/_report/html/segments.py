"""A log's segments, of which there may be thousands."""

from collections.abc import Callable, Sequence

from checkpace._report.common import Segment, segment_name, shortened
from checkpace._report.html.parts import MOST_ROWS, Table, figures
from checkpace._report.layout import Row


def busiest(segments: Sequence[Segment], most: int) -> list[Segment]:
    return sorted(segments, key=lambda each: -each.events)[:most]


def table(row: Callable[[Segment], Row], segments: Sequence[Segment]) -> Table | None:
    rows = [
        {"Segment": shortened(segment_name(each), 200)} | row(each)
        for each in busiest(segments, MOST_ROWS)
    ]
    return figures("Segments, by their events", rows, left=[""], of=len(segments))
