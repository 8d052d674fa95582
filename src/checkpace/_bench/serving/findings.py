"""Find what went wrong in a serving benchmark, and what makes its figures doubtful."""

from collections.abc import Iterator, Sequence

from checkpace._bench.findings import (
    CpuUsage,
    cpu_findings,
    in_memory_finding,
    noise_findings,
    on_storage,
)
from checkpace._bench.serving.criu import Criu
from checkpace._bench.serving.results import changed_fields, varying_fields
from checkpace._bench.serving.rounds import ServingRounds, SystemCase
from checkpace._core import host
from checkpace._core.documents.measured import Disclosure
from checkpace._core.documents.serve import COLD_START, ColdStarts, ServeResult
from checkpace._core.findings import Finding
from checkpace._core.wording import format_bytes, listing

_WHAT_TO_DISCLOSE = {
    "model": "NAME, N parameters",
    "engine": "the server's name and version",
    "hardware": "type and count of accelerators",
    "checkpoint_size": "N GB",
    "storage": "where the state is kept",
}


def findings(
    rounds: ServingRounds,
    baseline: ColdStarts,
    results: Sequence[ServeResult],
    disclosure: Disclosure,
) -> Iterator[Finding]:
    """Yield every finding, with the failures first and the signs of noise last."""
    if baseline.error:
        yield Finding(
            code="server_failed",
            message=f"A cold start failed, which ended the benchmark. {baseline.error}",
        )
    for case in rounds.cases:
        yield from _system_findings(rounds, case)
    yield from _request_findings(rounds)
    for storage in rounds.storages:
        if storage.file_system in host.IN_MEMORY:
            yield in_memory_finding(storage.location)
    if any(result.restore_s for result in results):
        yield from _disclosure_findings(disclosure)
        yield from _timing_findings(rounds, baseline, results)
    has_daemon = any(system.stop for system in rounds.systems)
    yield from cpu_findings(rounds.cpu_at_start, CpuUsage.now(), alone=not has_daemon)


def _system_findings(rounds: ServingRounds, case: SystemCase) -> Iterator[Finding]:
    name = on_storage(case.system.name, case.storage, rounds.inputs.storages)
    if case.error:
        hint = ""
        if isinstance(case.system, Criu) and case.version and "3" < case.version < "4.2":
            hint = " CRIU before 4.2 fails on Linux 6.16 and later."
        yield Finding(
            code="system_failed",
            message=f"{name} failed, and was left out from there.{hint} {case.error}",
        )
    if changed := changed_fields(rounds, case):
        yield Finding(
            code="answers_differ",
            message=f"Under {name}, the answers changed in {listing(sorted(changed), 4)}, so "
            "its launch or its restore may be broken. If that field may change: --ignore KEY",
        )
    if case.mapped_files and case.runs and not case.system.keeps_process:
        yield Finding(
            code="mapped_files",
            message=f"The server maps {format_bytes(sum(case.mapped_files.values()))} from "
            f"{listing(map(str, case.mapped_files), 3)}. {name}'s snapshot may only refer to that, "
            "and its restore finds it in the page cache. To time a node that lacks it there: "
            "--evict PATH",
        )


def _request_findings(rounds: ServingRounds) -> Iterator[Finding]:
    inputs = rounds.inputs
    if inputs.request is None:
        yield Finding(
            code="no_request",
            message=f"The only request was GET {inputs.request_url}, which may not run the model, "
            "so work that is put off until the first one is in neither clock. Add --request FILE "
            "and --request-url URL",
        )
    if varying := varying_fields(rounds):
        yield Finding(
            code="answers_vary",
            message=f"{listing(sorted(varying), 4)} varies with no restore at all, so equal "
            "answers cannot be shown. Turn sampling off in the request, or for a time or an id: "
            "--ignore KEY",
        )
    unseen = [
        phase
        for phase in inputs.phases
        if any(phase not in start.phases_s for start in rounds.baseline)
    ]
    if unseen:
        yield Finding(
            code="phase_not_seen",
            message=f"In some cold starts no line matched {listing(unseen)} before the first "
            "answer, so that time is in the next phase. Check --phase against the server's output.",
        )


def _disclosure_findings(disclosure: Disclosure) -> Iterator[Finding]:
    flags = [
        f'--disclose "{item}={what}"'
        for item, what in _WHAT_TO_DISCLOSE.items()
        if getattr(disclosure, item).status != "disclosed"
    ]
    if flags:
        yield Finding(
            code="not_disclosed",
            message=f"Nobody can rebuild this run from its document alone. Add: {' '.join(flags)}",
        )


def _timing_findings(
    rounds: ServingRounds, baseline: ColdStarts, results: Sequence[ServeResult]
) -> Iterator[Finding]:
    series = {COLD_START: baseline.cold_start_s}
    for result in results:
        for clock, timings in (("snapshot", result.snapshot_s), ("restore", result.restore_s)):
            name = on_storage(f"{result.system}'s {clock}", result.storage, rounds.inputs.storages)
            series[name] = timings
    runs = max(len(result.restore_s.samples) for result in results if result.restore_s)
    return noise_findings(series, runs)
