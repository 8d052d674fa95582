"""The parts that the two benchmarks' views share."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from checkpace._core.documents.measured import Comparison, Measurement, Overhead, Ratio, Samples
from checkpace._core.wording import format_number, listing
from checkpace._report.common import shortened
from checkpace._report.layout import WIDTH, command, table

ITEMS = {
    "model": "Model",
    "checkpoint_size": "Size",
    "hardware": "Hardware",
    "engine": "Engines",
    "clocks": "Clocks",
    "baseline": "Baseline",
    "storage": "Storage",
    "runs": "Runs",
    "after_restore": "Restored",
}
_CAPTURES = {
    "application-level": "the training state's tensors and values, and not the process",
    "system-level": "the running server's memory, and not only its model's tensors",
}


def block(title: str, series: Sequence[tuple[str, Samples]]) -> list[dict[str, str]]:
    """A table's rows, all in one unit, with three digits of the smallest median that allows."""
    largest = max(timed.median for _, timed in series)
    unit, scale = ("s", 1) if largest >= 0.5 else ("ms", 1000)
    smallest = scale * max(min(timed.median for _, timed in series), largest / 10)
    digits = min(max(2 - math.floor(math.log10(smallest)), 0), 3)

    def cell(value: float | None) -> str:
        return "" if value is None else f"{value * scale:,.{digits}f}"

    return [
        {
            f"{title}, {unit}": name,
            "Median": cell(timed.median),
            "Mean": cell(timed.mean),
            "SD": cell(timed.stdev),
            "Range": f"{cell(timed.min)} to {cell(timed.max)}" * (len(timed.samples) > 1),
        }
        for name, timed in series
    ]


def tables(blocks: Iterable[list[dict[str, str]]]) -> Iterator[str]:
    """One that would be too wide loses columns, which the document still has."""
    for rows in blocks:
        first = next(iter(rows[0]))
        short = [row | {first: shortened(row[first]).ljust(14)} for row in rows]
        for spared in ((), ("Mean",), ("Mean", "SD")):
            text = table([row | dict.fromkeys(spared, "") for row in short], left=[first])
            if max(map(len, text.splitlines())) <= WIDTH:
                break
        yield text


def times(found: Ratio | None) -> str:
    if found is None:
        return ""
    if found.low is None or found.high is None:
        return f"{_number(found.ratio)}x"
    return f"{_number(found.ratio)}x ({_number(found.low)} to {_number(found.high)})"


def _number(ratio: float) -> str:
    return (
        f"{ratio:.2f}"
        if 0.01 <= ratio < 10
        else f"{ratio:,.1f}"
        if ratio > 1
        else format_number(ratio)
    )


def inverse(found: Ratio) -> Ratio:
    low, high = (end and 1 / end for end in (found.high, found.low))
    return Ratio(ratio=1 / found.ratio, low=low, high=high, confidence=found.confidence)


def confidence(ratios: Sequence[Ratio]) -> str:
    least = min((each.confidence or 0 for each in ratios), default=0)
    return f"Brackets hold {least:.0%} intervals." if least else "One run gives no interval."


def share(overhead: Overhead) -> str:
    ends = ""
    if overhead.low is not None and overhead.high is not None:
        weak = f"{overhead.confidence:.0%}: " * (overhead.confidence != 0.95)
        ends = f" ({weak}{overhead.low:+z.0%} to {overhead.high:+z.0%})"
    return f"{overhead.share:+z.0%}{ends}"


def clock_name(clock: str) -> str:
    return clock.removesuffix("_s").replace("first_", "first save's ")


def worse_sentences(document: Measurement) -> Iterator[str]:
    groups: dict[tuple[bool, str, str, str], list[Comparison]] = defaultdict(list)
    for each in document.worse:
        groups[each.beyond_noise, each.name, each.clock, each.storage].append(each)
    unsure = "Not beyond the noise: "
    for (clear, name, clock, storage), found in groups.items():
        where = f" on {storage}" * (len(document.storages) > 1)
        behind = listing(
            (f"{times(each)} that of {each.against}" for each in found), most=len(found)
        )
        yield f"{unsure * (not clear)}{name}'s {clock_name(clock)} time{where} is {behind}."
        unsure *= clear


def capture_note(document: Measurement) -> tuple[str, list[str]]:
    return "Capture", [f"{document.capture.capitalize()}: {_CAPTURES[document.capture]}."]


def disclosure_notes(document: Measurement) -> list[tuple[str, list[str]]]:
    stated = {label: getattr(document.disclosure, name) for name, label in ITEMS.items()}
    return [
        capture_note(document),
        *(
            (label, [f"{item.status.upper()}. " * (item.status != "disclosed") + item.text])
            for label, item in stated.items()
        ),
    ]


def repeat(document: Measurement) -> str:
    return f"To repeat this run:\n{command(document.command)}"
