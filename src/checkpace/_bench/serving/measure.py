"""Run a serving benchmark, and put its document together."""

import os
import shlex
from collections import Counter
from datetime import UTC, datetime

from checkpace._bench import ratios, runs
from checkpace._bench.disclosure import hardware_in_short
from checkpace._bench.findings import ending_findings
from checkpace._bench.serving.client import Client, read_request
from checkpace._bench.serving.criu import find_criu
from checkpace._bench.serving.disclosure import disclose
from checkpace._bench.serving.findings import findings
from checkpace._bench.serving.results import comparisons, summarize_baseline, summarize_system
from checkpace._bench.serving.rounds import ServingRounds
from checkpace._bench.serving.systems import System, read_system
from checkpace._core import host
from checkpace._core.documents.serve import BenchServe, ServeInputs
from checkpace._core.errors import InputError
from checkpace._core.stopping import StoppedEarly, stoppable
from checkpace._core.vocabulary import Progress


def measure(inputs: ServeInputs, progress: Progress | None) -> BenchServe:
    """Run the benchmark. On Ctrl-C, raise `StoppedEarly` with a document of the runs so far."""
    started_at = datetime.now(UTC).replace(microsecond=0)
    body = read_request(inputs.request) if inputs.request else None
    client = Client(inputs.ready, inputs.request_url, body, inputs.timeout_s)
    rounds = ServingRounds(inputs, _systems(inputs), client, progress)
    with stoppable():
        try:
            rounds.run()
        except KeyboardInterrupt:
            if not rounds.baseline:
                raise
            raise StoppedEarly(_document(rounds, started_at, interrupted=True)) from None
        return _document(rounds, started_at, interrupted=False)


def _systems(inputs: ServeInputs) -> list[System]:
    systems = [read_system(path) for path in inputs.systems]
    if inputs.criu:
        systems.insert(0, find_criu(inputs.criu))
    for name, count in Counter(system.name for system in systems).items():
        if count > 1:
            raise InputError(f"Two systems are named {name}. Give one another name in its file.")
    return systems


def _document(rounds: ServingRounds, started_at: datetime, *, interrupted: bool) -> BenchServe:
    inputs = rounds.inputs
    machine = host.machine(_visible_gpus())
    workload = inputs.disclose.get("model") or shlex.join(inputs.command)
    baseline = summarize_baseline(rounds)
    results = tuple(
        summarize_system(rounds, case, baseline, workload, hardware_in_short(machine))
        for case in rounds.cases
    )
    compared = tuple(comparisons(results, baseline))
    disclosure = disclose(rounds, machine, baseline, results)
    system_versions = {case.system.name: case.version for case in rounds.cases if case.version}
    return BenchServe(
        findings=(
            *ending_findings(rounds.not_removed, interrupted=interrupted),
            *findings(rounds, baseline, results, disclosure),
        ),
        capture="system-level",
        command=_command_to_repeat(inputs),
        started_at=started_at,
        interrupted=interrupted,
        machine=machine,
        storages=tuple(rounds.storages),
        versions=runs.base_versions() | system_versions,
        disclosure=disclosure,
        worse=ratios.worst_first(compared),
        comparisons=compared,
        inputs=inputs,
        baseline=baseline,
        results=results,
    )


def _visible_gpus() -> dict[str, int]:
    """Count the GPUs that the server can use, by their type."""
    names = host.nvidia().names
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        devices = [device for device in visible.split(",") if device]
        names = names[: len(devices)]
    return dict(Counter(names))


def _command_to_repeat(inputs: ServeInputs) -> str:
    flags = runs.flags_to_repeat(inputs)
    return shlex.join(["checkpace", "bench-serve", *flags, "--", *inputs.command])
