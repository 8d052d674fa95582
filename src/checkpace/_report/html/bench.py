"""The two benchmarks, for the page."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from checkpace._core.documents.bench import CLOCKS, Bench
from checkpace._core.documents.measured import Measurement, Samples
from checkpace._core.documents.serve import BenchServe
from checkpace._core.wording import counted, format_seconds
from checkpace._report import bench as training
from checkpace._report import measured
from checkpace._report import serve as serving
from checkpace._report.html import charts
from checkpace._report.html.audit import ITEM_NAMES, status_mark
from checkpace._report.html.parts import Cell, Chart, Listing, Table, Tile, View, figures

_CLOCKS = {
    "blocked_s": "Blocked: until training goes on",
    "added_s": "Added: the time blocked, and the slowdown while it is written",
    "durable_s": "Durable: until the checkpoint would survive a power cut",
    "load_s": "Load: reading it back",
    "restore_s": "Restore: from a launch through its first step",
}
_METHOD = (
    "The runs take turns, so that a slow spell of the machine falls on all alike. A ratio is one "
    "median over another. The nine items say what each clock covers."
)


def of_bench(bench: Bench) -> View:
    pictures = []
    for storage in bench.inputs.storages:
        series = [(_CLOCKS[c], [e[:2] for e in training.series(bench, storage, c)]) for c in CLOCKS]
        pictures.append(_samples(f"Every sample, on {storage}", [e for e in series if e[1]]))
    return View(
        title="What a checkpoint costs",
        decision=[" ".join(training.headline(bench)), _behind(measured.worse_sentences(bench))],
        tone="bad" if any(e.error or e.identical is False for e in bench.results) else None,
        tiles=list(_tiles(bench)),
        pictures=[*pictures, _items(bench)],
        details=[
            *(
                figures(f"On {storage}" * (not number), rows)
                for storage in bench.inputs.storages
                for number, rows in enumerate(training.blocks(bench, storage))
            ),
            _repeat(bench),
        ],
        notes=[*training.remarks(bench), measured.capture_note(bench)],
        method=[_METHOD],
    )


def _behind(sentences: Iterable[str]) -> str:
    return f"Where it came out worse: {text}" if (text := " ".join(sentences)) else ""


def _tiles(bench: Bench) -> Iterator[Tile]:
    if len(leading := training.leading(bench)) == 1:
        (result,) = leading
        for label, timed in (
            ("A save adds", result.added_s),
            ("Durable after", result.durable_s),
            ("A restore takes", result.restore_s),
        ):
            if timed:
                yield sampled(label, timed)


def sampled(label: str, timed: Samples) -> Tile:
    runs = len(timed.samples)
    spread = f"{format_seconds(timed.min)} to {format_seconds(timed.max)} in {counted(runs, 'run')}"
    return Tile(label, format_seconds(timed.median), spread if runs > 1 else "timed once")


def of_serve(bench: BenchServe) -> View:
    failed = any(each.error or each.equal_answers is False for each in bench.results)
    return View(
        title="A server's restore against its cold start",
        decision=[" ".join(serving.headline(bench)), _behind(measured.worse_sentences(bench))],
        tone="bad" if failed or bench.baseline.error else None,
        pictures=[_samples("Every sample", list(serving.series(bench))), _items(bench)],
        details=[*(figures("", rows) for rows in serving.blocks(bench)), _repeat(bench)],
        notes=[*serving.remarks(bench), measured.capture_note(bench)],
        method=[_METHOD],
    )


def _samples(title: str, groups: Sequence[tuple[str, list[tuple[str, Samples]]]]) -> Chart | None:
    if not groups:
        return None
    sizes = [len(rows) + 0.5 for _, rows in groups]
    panels = charts.panels(
        0.4 + 0.6 * len(sizes) + 0.16 * sum(sizes), len(sizes), height_ratios=sizes
    )
    for axes, (name, rows) in zip(panels, groups, strict=True):
        for row, (_, timed) in enumerate(rows):
            # From the first run at the top to the last, which shows a drift and parts equal times.
            order = np.linspace(-0.3, 0.3, len(timed.samples) + 2)[1:-1]
            axes.plot(
                timed.samples,
                row + order,
                "o",
                color=charts.BLUE,
                ms=3.5,
                alpha=0.6,
                mew=0,
                label="One run",
            )
            axes.plot(timed.median, row, "|", color=charts.INK, ms=11, mew=1.6, label="Median")
        charts.name_rows(axes, [each for each, _ in rows])
        axes.set(title=name, xlim=(0, 1.04 * max(timed.max for _, timed in rows)))
        axes.xaxis.set_major_formatter(
            lambda time_s, _: format_seconds(time_s) if time_s > 0 else "0"
        )
    return charts.finished(panels, title, "Shorter is better. Each scale starts at zero.")


def _items(document: Measurement) -> Table:
    rows = [
        [Cell(ITEM_NAMES[name]), Cell(mark=status_mark(item.status)), Cell(item.text)]
        for name, item in document.disclosure
    ]
    return Table("The nine items that a rebuild needs", ["Item", "Status", "As run"], rows)


def _repeat(document: Measurement) -> Listing:
    when = f"{document.started_at:%Y-%m-%d}"
    return Listing(f"To repeat this run of {when}", [document.command], code=True)
