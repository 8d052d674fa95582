"""Findings about a serving benchmark."""

from collections.abc import Iterator, Sequence

from checkpace._bench import noise
from checkpace._bench.findings import in_memory
from checkpace._bench.serving import results as reduced
from checkpace._bench.serving.criu import Criu
from checkpace._bench.serving.rounds import Case, Rounds
from checkpace._core import host
from checkpace._core.documents.measured import Disclosure
from checkpace._core.documents.serve import COLD_START, Baseline, ServeResult
from checkpace._core.findings import Finding
from checkpace._core.wording import listing, volume

_TO_ADD = {
    "model": "NAME, N parameters",
    "engine": "the server's name and version",
    "hardware": "type and count of accelerators",
    "checkpoint_size": "N GB",
    "storage": "where the state is kept",
}
_OLD_CRIU = " CRIU before 4.2 fails on Linux 6.16 and later."


def findings(
    rounds: Rounds, base: Baseline, results: Sequence[ServeResult], disclosure: Disclosure
) -> Iterator[Finding]:
    if base.error:
        yield Finding(
            code="server_failed",
            message=f"A cold start failed, which ended the benchmark. {base.error}",
        )
    for case in rounds.cases:
        yield from _of_system(rounds, case)
    yield from _of_requests(rounds)
    for storage in rounds.storages:
        if storage.file_system in host.IN_MEMORY:
            yield in_memory(storage.location)
    unknown = [name for name in _TO_ADD if getattr(disclosure, name).status != "disclosed"]
    if unknown and any(each.restore_s for each in results):
        flags = " ".join(f'--disclose "{name}={_TO_ADD[name]}"' for name in unknown)
        yield Finding(
            code="not_disclosed",
            message=f"Nobody can rebuild this run from its document alone. Add: {flags}",
        )
    series = {COLD_START: base.cold_start_s}
    for each in results:
        where = f" on {each.storage}" * (len(rounds.storages) > 1)
        series[f"{each.system}'s snapshot{where}"] = each.snapshot_s
        series[f"{each.system}'s restore{where}"] = each.restore_s
    if runs := max(len(each.restore_s.samples) if each.restore_s else 0 for each in results):
        yield from noise.sample_findings(series, runs)
    alone = not any(each.stop for each in rounds.systems)
    yield from noise.machine_findings(rounds.usage, noise.Usage.now(), alone=alone)


def _of_system(rounds: Rounds, case: Case) -> Iterator[Finding]:
    name = case.system.name + f" on {case.storage}" * (len(rounds.storages) > 1)
    if case.error:
        hint = _OLD_CRIU * (isinstance(case.system, Criu) and "3" < (case.version or "") < "4.2")
        yield Finding(
            code="system_failed",
            message=f"{name} failed, and was left out from there.{hint} {case.error}",
        )
    if changed := reduced.changed(rounds, case):
        yield Finding(
            code="answers_differ",
            message=f"Under {name}, the answers changed in {listing(sorted(changed), 4)}, so "
            "its launch or its restore may be broken. If that field may change: --ignore KEY",
        )
    if case.mapped and case.runs and not case.system.keeps_process:
        yield Finding(
            code="mapped_files",
            message=f"The server maps {volume(sum(case.mapped.values()))} from "
            f"{listing(map(str, case.mapped), 3)}. {name}'s snapshot may only refer to that, "
            "and its restore finds it in the page cache. To time a node that lacks it there: "
            "--evict PATH",
        )


def _of_requests(rounds: Rounds) -> Iterator[Finding]:
    inputs = rounds.inputs
    if inputs.request is None:
        yield Finding(
            code="no_request",
            message=f"The only request was GET {inputs.request_url}, which may not run the model, "
            "so work that is put off until the first one is in neither clock. Add --request FILE "
            "and --request-url URL",
        )
    if varying := reduced.varying(rounds):
        yield Finding(
            code="answers_vary",
            message=f"{listing(sorted(varying), 4)} varies with no restore at all, so equal "
            "answers cannot be shown. Turn sampling off in the request, or for a time or an id: "
            "--ignore KEY",
        )
    if unseen := [n for n in inputs.phases if any(n not in e.phases_s for e in rounds.baseline)]:
        yield Finding(
            code="phase_not_seen",
            message=f"In some cold starts no line matched {listing(unseen)} before the first "
            "answer, so that time is in the next phase. Check --phase against the server's output.",
        )
