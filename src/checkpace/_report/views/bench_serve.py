"""Shows a benchmark of a server: its restore from a snapshot against its cold start."""

from collections.abc import Iterator

from checkpace._core.documents.measured import Samples
from checkpace._core.documents.serve import BenchServe, ServeResult
from checkpace._core.wording import format_seconds, listing
from checkpace._report.view import Chart, Charts, Note, Notes, View
from checkpace._report.views import measured


def view(bench: BenchServe) -> View:
    """Give the view of a benchmark of a server."""

    def draw() -> Iterator[Chart]:
        from checkpace._report.charts.measured import samples_chart

        if groups := _series_by_title(bench):
            yield samples_chart("Every sample", groups)

    return View(
        title="A server's restore against its cold start",
        headline=[" ".join(headline(bench))],
        parts=[
            measured.worse_paragraph(bench),
            Charts(draw),
            *map(measured.timing_table, rows_by_title(bench)),
            Notes.from_sentences([*notes(bench), measured.capture_note(bench)]),
            measured.disclosure(bench),
            measured.repeat_command(bench),
        ],
        tone="bad" if _failed(bench) or bench.baseline.error else None,
        method=[measured.METHOD],
    )


def _name(bench: BenchServe, result: ServeResult) -> str:
    return measured.name_with_storage(bench, result.system, result.storage)


def _failed(bench: BenchServe) -> list[ServeResult]:
    return [result for result in bench.results if result.error or result.equal_answers is False]


def headline(bench: BenchServe) -> Iterator[str]:
    """Say what failed, and how long a cold start and each system's restore take."""
    if failed := _failed(bench):
        yield f"Failed: {listing(_name(bench, result) for result in failed)}."
    if cold_start := bench.baseline.cold_start_s:
        yield f"A cold start takes {format_seconds(cold_start.median)}."
    else:
        yield "No run got past the warm-up."
    for result in bench.results:
        if result.restore_s and result.speedup and result.equal_answers is not False:
            yield (
                f"With {_name(bench, result)}, a restore takes "
                f"{format_seconds(result.restore_s.median)}: "
                f"{measured.format_ratio(result.speedup)} as fast."
            )


def rows_by_title(bench: BenchServe) -> list[list[dict[str, str]]]:
    """Give the rows of one table for each thing that was timed."""
    groups = _series_by_title(bench)
    return [measured.timing_rows(title, series) for title, series in groups.items()]


def _series_by_title(bench: BenchServe) -> dict[str, measured.Series]:
    baseline = bench.baseline
    named = [(_name(bench, result), result) for result in bench.results]
    services = [
        ("after a cold start", baseline.service),
        *((f"restored by {name}", result.after) for name, result in named),
    ]
    possible: dict[str, list[tuple[str, Samples | None]]] = {
        "To an answer": [
            ("cold start", baseline.cold_start_s),
            *((f"restore by {name}", result.restore_s) for name, result in named),
            *((f"cold start under {name}", result.cold_start_s) for name, result in named),
        ],
        "Phase": list(baseline.phases_s.items()),
        "Snapshot": [(name, result.snapshot_s) for name, result in named],
        "Latency": [(name, service.latency_s) for name, service in services if service],
    }
    groups: dict[str, measured.Series] = {}
    for title, timings in possible.items():
        if series := [(name, timing) for name, timing in timings if timing]:
            groups[title] = series
    return groups


def notes(bench: BenchServe) -> Iterator[Note]:
    """Give the notes on the measurements."""
    if bench.comparisons:
        yield "Ratios", [measured.confidence_sentence(bench.comparisons)]
    yield "Overhead", _overhead(bench)
    yield "Warm-up", _warm_up(bench)


def _overhead(bench: BenchServe) -> Iterator[str]:
    overheads = [(result, result.overhead) for result in bench.results if result.overhead]
    if not overheads:
        return
    _, first = overheads[0]
    shares = (
        f"{_name(bench, result)} {measured.format_overhead(overhead)}"
        for result, overhead in overheads
    )
    yield f"Latency while it runs under a system: {'; '.join(shares)}."
    yield f"That is for {first.workload}, on {first.hardware}, over {first.window}."
    unwrapped = dict.fromkeys(result.system for result, _ in overheads if result.launches_as_given)
    if unwrapped:
        yield f"Nothing runs beside the server under {listing(unwrapped)}, so that figure is noise."


def _warm_up(bench: BenchServe) -> Iterator[str]:
    if cold_start_s := bench.baseline.warm_up.get("cold_start_s"):
        yield f"The first cold start took {format_seconds(cold_start_s)}."
    for result in bench.results:
        if first := result.warm_up:
            yield (
                f"With {_name(bench, result)}, the first snapshot took "
                f"{format_seconds(first['snapshot_s'])} and its restore "
                f"{format_seconds(first['restore_s'])}."
            )
