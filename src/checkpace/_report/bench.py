"""An application-level benchmark, for the terminal."""

from collections.abc import Iterator

from checkpace._core.documents.bench import CLOCKS, LIMIT_OF, MACHINE, Bench, Result
from checkpace._core.documents.measured import Comparison, Samples
from checkpace._core.wording import format_bytes, format_seconds, listing
from checkpace._report import measured
from checkpace._report.layout import notes, page, paragraph
from checkpace._report.measured import times


def render(bench: Bench) -> str:
    tables: list[str] = []
    for storage in bench.inputs.storages:
        found = list(measured.tables(blocks(bench, storage)))
        tables += [paragraph(f"On {storage}:")] * (bool(found) and len(bench.storages) > 1) + found
    return page(
        "\n".join(map(paragraph, headline(bench))),
        notes([("Worse", worse(bench))]),
        *tables,
        notes([*remarks(bench), *measured.disclosure_notes(bench)]),
        measured.repeat(bench),
    )


def leading(bench: Bench) -> list[Result]:
    """checkpace's results, or else the first that can be used."""
    sound = [each for each in bench.results if each.added_s and each.identical is not False]
    return [each for each in sound if each.engine == "checkpace"] or sound[:1]


def headline(bench: Bench) -> Iterator[str]:
    if failed := [_name(bench, e) for e in bench.results if e.error or e.identical is False]:
        yield f"Failed: {listing(failed)}."
    if not (results := leading(bench)):
        yield "No save was measured that can be used."
    for each in results:
        assert each.added_s
        assert each.durable_s
        restores = (
            f", and a restore takes {format_seconds(each.restore_s.median)}"
            if each.restore_s
            else ""
        )
        yield (
            f"With {_name(bench, each)}, a save of {bench.workload.name} "
            f"({format_bytes(bench.workload.bytes)}) adds {format_seconds(each.added_s.median)} "
            f"and is durable after {format_seconds(each.durable_s.median)}{restores}."
        )


def _name(bench: Bench, result: Result) -> str:
    return result.engine + f" on {result.storage}" * (len(bench.storages) > 1)


def _plain(clock: str) -> str:
    return f"plain {measured.clock_name(LIMIT_OF[clock])}"


def worse(bench: Bench) -> list[str]:
    compared = any(e.name == "checkpace" and e.against != MACHINE for e in bench.comparisons)
    none = ["checkpace was behind no other engine, on any clock."] * compared
    return list(measured.worse_sentences(bench)) or none


def comparison(bench: Bench, result: Result, against: str | None, clock: str) -> Comparison | None:
    key = (result.engine, result.storage, against, clock)
    return next(
        (e for e in bench.comparisons if (e.name, e.storage, e.against, e.clock) == key), None
    )


def blocks(bench: Bench, storage: str) -> Iterator[list[dict[str, str]]]:
    for clock in CLOCKS:
        if found := list(series(bench, storage, clock)):
            rows = measured.block(measured.clock_name(clock).capitalize(), [f[:2] for f in found])
            yield [row | {"Speed-up": each[2]} for row, each in zip(rows, found, strict=True)]


def series(bench: Bench, storage: str, clock: str) -> Iterator[tuple[str, Samples, str]]:
    for each in bench.results:
        if each.storage == storage and (timed := getattr(each, clock)):
            found = comparison(bench, each, bench.inputs.baseline, clock)
            speed = times(found and measured.inverse(found))
            speed = "baseline" if each.engine == bench.inputs.baseline else speed
            name = each.engine.rpartition(":")[2][:14]
            yield name, timed, "state differed" if each.identical is False else speed
    for limits in bench.limits:
        if limits.storage == storage and clock in LIMIT_OF:
            yield f"({_plain(clock)})", getattr(limits, LIMIT_OF[clock]), ""
    if clock == "restore_s" and bench.fresh:
        yield "(fresh start)", bench.fresh.start_s, ""


def remarks(bench: Bench) -> list[tuple[str, Iterator[str]]]:
    return [
        ("Ratios", _ratios(bench)),
        ("Limits", _limits(bench)),
        ("Slowdown", _slowdown(bench)),
        ("Warm-up", _warm_up(bench)),
        ("Step time", _pace(bench)),
    ]


def _ratios(bench: Bench) -> Iterator[str]:
    if bench.comparisons:
        if bench.inputs.baseline and len(bench.inputs.engines) > 1:
            yield f"A speed-up is the median of {bench.inputs.baseline} over the engine's."
        yield measured.confidence(bench.comparisons)


def _limits(bench: Bench) -> Iterator[str]:
    for each in [e for e in bench.results if e.engine == "checkpace"] or bench.results[:1]:
        found = {clock: comparison(bench, each, MACHINE, clock) for clock in LIMIT_OF}
        parts = [
            f"{measured.clock_name(clock)} is {times(ratio)} a {_plain(clock)}"
            for clock, ratio in found.items()
            if ratio
        ]
        if parts:
            yield f"For {_name(bench, each)}, {listing(parts)}."


def _slowdown(bench: Bench) -> Iterator[str]:
    found = [(each, each.overhead) for each in bench.results if each.overhead]
    if found:
        yield f"Of {found[0][1].workload}'s steps on {found[0][1].hardware}:"
        shares = (
            f"{_name(bench, each)} {measured.share(overhead)} over "
            f"{format_seconds(overhead.window_s)}"
            for each, overhead in found
        )
        yield f"{'; '.join(shares)}. The window is {found[0][1].window}."


def _warm_up(bench: Bench) -> Iterator[str]:
    firsts = [
        f"{_name(bench, each)} {format_seconds(first.blocked_s.median)} and "
        f"{format_seconds(first.durable_s.median)}"
        for each in bench.results
        if (first := each.warm_up)
    ]
    if firsts:
        yield f"A process's first save, blocked and durable: {'; '.join(firsts)}."


def _pace(bench: Bench) -> Iterator[str]:
    if bench.fresh:
        yield f"{format_seconds(bench.fresh.step_s.median)} after a fresh start."
    paces = [(_name(bench, each), each.step_over_fresh) for each in bench.results]
    if shown := [f"{name} {times(pace)}" for name, pace in paces if pace]:
        yield f"After a restore: {'; '.join(shown)}."
