"""Words the timings, ratios and disclosure that the views of the two benchmarks share."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from checkpace._core.documents.measured import Comparison, Measurement, Overhead, Ratio, Samples
from checkpace._core.wording import counted, format_number, format_seconds, listing
from checkpace._report.layout import shortened
from checkpace._report.view import (
    Checklist,
    ChecklistEntry,
    DataTable,
    Note,
    Paragraph,
    Quote,
    RichCell,
    TextList,
    Tile,
    VerdictMark,
)

Series = Sequence[tuple[str, Samples]]
"""A series holds the named timings that share one table and one panel of a chart."""

METHOD = (
    "The runs take turns, so that a time when the machine is slow affects all alike. A ratio is "
    "one median divided by another. The nine items say what each clock covers."
)
_STATUS_MARKS = {
    "disclosed": VerdictMark("disclosed", "good"),
    "partial": VerdictMark("partial", "unsure"),
    "missing": VerdictMark("missing", "bad"),
}
_CAPTURES = {
    "application-level": "the training state's tensors and values, and not the process",
    "system-level": "the running server's memory, and not only its model's tensors",
}
_NAME_WIDTH = 14
"""Names are padded to this width, so that the terminal's tables line up with one another."""


def timing_rows(title: str, series: Series) -> list[dict[str, str]]:
    """Give a row for each timing, all in one unit and with the same number of decimals."""
    medians = [timing.median for _, timing in series]
    unit, scale = ("s", 1) if max(medians) >= 0.5 else ("ms", 1000)
    # The smallest median gets three digits, unless it is under a tenth of the largest.
    smallest = scale * max(min(medians), max(medians) / 10)
    decimals = min(max(2 - math.floor(math.log10(smallest)), 0), 3)

    def cell(time_s: float | None) -> str:
        return "" if time_s is None else f"{time_s * scale:,.{decimals}f}"

    return [
        {
            f"{title}, {unit}": name,
            "Median": cell(timing.median),
            "Mean": cell(timing.mean),
            "SD": cell(timing.stdev),
            "Range": f"{cell(timing.min)} to {cell(timing.max)}" if len(timing.samples) > 1 else "",
        }
        for name, timing in series
    ]


def timing_table(rows: Sequence[dict[str, str]]) -> DataTable:
    """Make a table of `timing_rows`, which the terminal may shorten."""
    first_column = next(iter(rows[0]))
    named = []
    for row in rows:
        name = row[first_column]
        cell = RichCell(name, brief=[shortened(name).ljust(_NAME_WIDTH)])
        named.append(row | {first_column: cell})
    return DataTable("", named, left=[first_column], droppable=["Mean", "SD"])


def samples_tile(label: str, timing: Samples) -> Tile:
    """Give a tile with a timing's median and its range."""
    note = "timed once"
    if len(timing.samples) > 1:
        runs = counted(len(timing.samples), "run")
        note = f"{format_seconds(timing.min)} to {format_seconds(timing.max)} in {runs}"
    return Tile(label, format_seconds(timing.median), note)


def format_ratio(ratio: Ratio) -> str:
    """Write a ratio as in "1.25x (1.10 to 1.40)"."""
    text = f"{_format_factor(ratio.ratio)}x"
    if ratio.low is not None and ratio.high is not None:
        text += f" ({_format_factor(ratio.low)} to {_format_factor(ratio.high)})"
    return text


def _format_factor(factor: float) -> str:
    if factor >= 10:
        return f"{factor:,.1f}"
    if factor >= 0.01:
        return f"{factor:.2f}"
    return format_number(factor)


def inverse(ratio: Ratio) -> Ratio:
    """Turn a ratio upside down, as from a share of the baseline's time to a speed-up."""
    return Ratio(
        ratio=1 / ratio.ratio,
        low=1 / ratio.high if ratio.high else None,
        high=1 / ratio.low if ratio.low else None,
        confidence=ratio.confidence,
    )


def confidence_sentence(ratios: Sequence[Ratio]) -> str:
    """Say how sure the least sure of the ratios' intervals is."""
    least = min((ratio.confidence or 0 for ratio in ratios), default=0)
    return f"Brackets hold {least:.0%} intervals." if least else "One run gives no interval."


def format_overhead(overhead: Overhead) -> str:
    """Write a slowdown with its interval, and with the confidence where that is not 95%."""
    text = f"{overhead.share:+z.0%}"
    if overhead.low is None or overhead.high is None:
        return text
    ends = f"{overhead.low:+z.0%} to {overhead.high:+z.0%}"
    if overhead.confidence == 0.95:
        return f"{text} ({ends})"
    return f"{text} ({overhead.confidence:.0%}: {ends})"


def clock_name(clock: str) -> str:
    """Turn a clock's key in the document into words."""
    return clock.removesuffix("_s").replace("first_", "first save's ")


def name_with_storage(document: Measurement, name: str, storage: str) -> str:
    """Add the storage to a name, if more than one was measured."""
    return f"{name} on {storage}" if len(document.storages) > 1 else name


def worse_sentences(document: Measurement) -> Iterator[str]:
    """Say where something was slower, and whether that may be noise."""
    groups: dict[tuple[bool, str, str, str], list[Comparison]] = defaultdict(list)
    for worse in document.worse:
        groups[worse.beyond_noise, worse.name, worse.clock, worse.storage].append(worse)
    for (beyond_noise, name, clock, storage), comparisons in groups.items():
        time = name_with_storage(document, f"{name}'s {clock_name(clock)} time", storage)
        ratios = [f"{format_ratio(worse)} that of {worse.against}" for worse in comparisons]
        doubt = "" if beyond_noise else ", which may be noise"
        yield f"{time} is {listing(ratios, most=len(ratios))}{doubt}."


def worse_paragraph(document: Measurement) -> Paragraph:
    """Give the paragraph on where something came out worse, which is empty if nothing did."""
    text = " ".join(worse_sentences(document))
    return Paragraph(f"Where it came out worse: {text}" if text else "")


def capture_note(document: Measurement) -> Note:
    """Say what a checkpoint of this benchmark holds."""
    return "Capture", [f"{document.capture.capitalize()}: {_CAPTURES[document.capture]}."]


def item_entry(key: str, status: str, text: str, quotes: Sequence[Quote] = ()) -> ChecklistEntry:
    """Give the entry for one of the nine items. The terminal names it by its key."""
    label = key.replace("_", " ").capitalize()
    return ChecklistEntry(key, _STATUS_MARKS[status], text, quotes, label)


def disclosure(document: Measurement) -> Checklist:
    """List the nine items, as an audit of somebody else's benchmark does."""
    entries = [item_entry(name, item.status, item.text) for name, item in document.disclosure]
    title = "The nine items that a rebuild needs"
    return Checklist(title, entries, ("Item", "Status", "As run"), featured=True)


def repeat_command(document: Measurement) -> TextList:
    """Give the command that repeats the benchmark."""
    title = f"To repeat this run of {document.started_at:%Y-%m-%d}"
    return TextList(title, [document.command], "commands")
