"""A serving benchmark, for the terminal."""

from collections.abc import Iterator

from checkpace._core.documents.measured import Samples
from checkpace._core.documents.serve import BenchServe, ServeResult
from checkpace._core.wording import format_seconds, listing
from checkpace._report import measured
from checkpace._report.layout import notes, page, paragraph
from checkpace._report.measured import times


def render(bench: BenchServe) -> str:
    return page(
        "\n".join(map(paragraph, headline(bench))),
        notes([("Worse", measured.worse_sentences(bench))]),
        *measured.tables(blocks(bench)),
        notes([*remarks(bench), *measured.disclosure_notes(bench)]),
        measured.repeat(bench),
    )


def _name(bench: BenchServe, result: ServeResult) -> str:
    return result.system + f" on {result.storage}" * (len(bench.storages) > 1)


def headline(bench: BenchServe) -> Iterator[str]:
    if failed := [_name(bench, e) for e in bench.results if e.error or e.equal_answers is False]:
        yield f"Failed: {listing(failed)}."
    cold = bench.baseline.cold_start_s
    yield (
        f"A cold start takes {format_seconds(cold.median)}."
        if cold
        else "No run got past the warm-up."
    )
    for each in bench.results:
        if each.restore_s and each.speedup and each.equal_answers is not False:
            yield (
                f"With {_name(bench, each)}, a restore takes "
                f"{format_seconds(each.restore_s.median)}: {times(each.speedup)} as fast."
            )


def blocks(bench: BenchServe) -> Iterator[list[dict[str, str]]]:
    return (measured.block(title, timed) for title, timed in series(bench))


def series(bench: BenchServe) -> Iterator[tuple[str, list[tuple[str, Samples]]]]:
    base = bench.baseline
    named = [(_name(bench, each), each) for each in bench.results]
    by_title: dict[str, list[tuple[str, Samples | None]]] = {
        "To an answer": [
            ("cold start", base.cold_start_s),
            *((f"restore by {name}", each.restore_s) for name, each in named),
            *((f"cold start under {name}", each.cold_start_s) for name, each in named),
        ],
        "Phase": list(base.phases_s.items()),
        "Snapshot": [(name, each.snapshot_s) for name, each in named],
        "Latency": [
            (name, service.latency_s if service else None)
            for name, service in [
                ("after a cold start", base.service),
                *((f"restored by {name}", each.after) for name, each in named),
            ]
        ],
    }
    for title, rows in by_title.items():
        if timed := [(name, each) for name, each in rows if each]:
            yield title, timed


def remarks(bench: BenchServe) -> list[tuple[str, Iterator[str]]]:
    ratios = [measured.confidence(bench.comparisons)] * bool(bench.comparisons)
    return [("Ratios", iter(ratios)), ("Overhead", _overhead(bench)), ("Warm-up", _warm_up(bench))]


def _overhead(bench: BenchServe) -> Iterator[str]:
    if found := [(each, each.overhead) for each in bench.results if each.overhead]:
        shares = (f"{_name(bench, each)} {measured.share(overhead)}" for each, overhead in found)
        first = found[0][1]
        yield f"Latency while it runs under a system: {'; '.join(shares)}."
        yield f"That is for {first.workload}, on {first.hardware}, over {first.window}."
        if plain := dict.fromkeys(each.system for each, _ in found if each.launches_as_given):
            yield f"Nothing runs beside the server under {listing(plain)}, so that figure is noise."


def _warm_up(bench: BenchServe) -> Iterator[str]:
    yield f"The first cold start took {format_seconds(bench.baseline.warm_up['cold_start_s'])}."
    for each in bench.results:
        if first := each.warm_up:
            yield (
                f"With {_name(bench, each)}, the first snapshot took "
                f"{format_seconds(first['snapshot_s'])} and its restore "
                f"{format_seconds(first['restore_s'])}."
            )
