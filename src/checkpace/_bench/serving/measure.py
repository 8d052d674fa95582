"""Run a serving benchmark, and put its document together."""

import os
import shlex
from collections import Counter
from datetime import UTC, datetime

from checkpace._bench import items, ratios, repeating
from checkpace._bench.findings import ending_findings
from checkpace._bench.serving import checks, results
from checkpace._bench.serving.client import Client, read_request
from checkpace._bench.serving.criu import criu
from checkpace._bench.serving.disclosure import disclosure
from checkpace._bench.serving.rounds import Rounds
from checkpace._bench.serving.systems import read_system
from checkpace._core import host
from checkpace._core.documents.serve import BenchServe, ServeInputs
from checkpace._core.errors import InputError
from checkpace._core.stopping import Interrupted, stoppable
from checkpace._core.vocabulary import Progress


def measure(inputs: ServeInputs, progress: Progress | None) -> BenchServe:
    started_at = datetime.now(UTC).replace(microsecond=0)
    body = read_request(inputs.request) if inputs.request else None
    systems = list(map(read_system, inputs.systems))
    systems[:0] = [criu(inputs.criu)] if inputs.criu else []
    for name, count in Counter(each.name for each in systems).items():
        if count > 1:
            raise InputError(f"Two systems are named {name}. Give one another name in its file.")
    client = Client(inputs.ready, inputs.request_url, body, inputs.timeout_s)
    rounds = Rounds(inputs, systems, client, progress)
    with stoppable():
        try:
            rounds.run()
        except KeyboardInterrupt:
            if not rounds.baseline:
                raise
            raise Interrupted(_document(rounds, started_at, interrupted=True)) from None
        return _document(rounds, started_at, interrupted=False)


def _document(rounds: Rounds, started_at: datetime, *, interrupted: bool) -> BenchServe:
    inputs, machine, base = rounds.inputs, host.machine(_visible_gpus()), results.baseline(rounds)
    workload = inputs.disclose.get("model") or shlex.join(inputs.command)
    hardware = items.hardware_in_short(machine)
    found = tuple(results.result(rounds, case, base, workload, hardware) for case in rounds.cases)
    stated = disclosure(rounds, machine, base, found)
    comparisons = tuple(results.comparisons(found, base))
    versions = {each.system.name: each.version for each in rounds.cases if each.version}
    return BenchServe(
        findings=(
            *ending_findings(rounds.left, interrupted=interrupted),
            *checks.findings(rounds, base, found, stated),
        ),
        capture="system-level",
        command=_command(inputs),
        started_at=started_at,
        interrupted=interrupted,
        machine=machine,
        storages=tuple(rounds.storages),
        versions=repeating.versions() | versions,
        disclosure=stated,
        worse=ratios.worse_first(comparisons),
        comparisons=comparisons,
        inputs=inputs,
        baseline=base,
        results=found,
    )


def _visible_gpus() -> dict[str, int]:
    names, visible = host.nvidia().names, os.environ.get("CUDA_VISIBLE_DEVICES")
    count = len(names) if visible is None else len(list(filter(None, visible.split(","))))
    return dict(Counter(names[:count]))


def _command(inputs: ServeInputs) -> str:
    flags = repeating.flags(
        ready=inputs.ready,
        request=inputs.request,
        request_url=inputs.request_url if inputs.request_url != inputs.ready else None,
        storage=inputs.storages,
        criu=inputs.criu,
        system=inputs.systems,
        runs=inputs.runs,
        timeout=repeating.timeout(inputs.timeout_s),
        requests=inputs.requests,
        concurrency=inputs.concurrency,
        phase=map("=".join, inputs.phases.items()),
        ignore=inputs.ignore,
        evict=inputs.evict,
        disclose=map("=".join, inputs.disclose.items()),
    )
    return shlex.join(["checkpace", "bench-serve", *flags, "--", *inputs.command])
