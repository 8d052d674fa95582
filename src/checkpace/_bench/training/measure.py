"""Run a training benchmark, and put its document together."""

import shlex
from collections import Counter
from datetime import UTC, datetime
from importlib import metadata

from checkpace._bench import ratios, runs
from checkpace._bench.disclosure import hardware_in_short
from checkpace._bench.findings import ending_findings
from checkpace._bench.training.disclosure import disclose
from checkpace._bench.training.engines import KNOWN, OURS
from checkpace._bench.training.findings import findings
from checkpace._bench.training.launcher import WorkerLauncher
from checkpace._bench.training.results import (
    comparisons,
    summarize_engine,
    summarize_fresh_start,
    summarize_limits,
)
from checkpace._bench.training.rounds import TrainingRounds
from checkpace._bench.training.shapes import SHAPES
from checkpace._core import host
from checkpace._core.documents.bench import MACHINE, Bench, BenchInputs, Workload
from checkpace._core.stopping import StoppedEarly, stoppable
from checkpace._core.vocabulary import Progress


def measure(inputs: BenchInputs, progress: Progress | None) -> Bench:
    """Run the benchmark. On Ctrl-C, raise `StoppedEarly` with a document of the runs so far."""
    started_at = datetime.now(UTC).replace(microsecond=0)
    rounds = TrainingRounds(inputs, WorkerLauncher(inputs.timeout_s), progress)
    with stoppable():
        try:
            rounds.run()
        except KeyboardInterrupt:
            if not rounds.facts:
                raise
            raise StoppedEarly(_document(rounds, started_at, interrupted=True)) from None
        return _document(rounds, started_at, interrupted=False)


def _document(rounds: TrainingRounds, started_at: datetime, *, interrupted: bool) -> Bench:
    inputs, launcher = rounds.inputs, rounds.launcher
    nodes = max(launcher.world_size // launcher.local_size, 1)
    gpus = Counter(facts.gpu for facts in rounds.facts if facts.gpu)
    machine = host.machine(dict(gpus), nodes, rounds.facts[0].cuda)
    workload, versions = _workload(rounds), _versions(inputs)
    fresh, limits = summarize_fresh_start(rounds), summarize_limits(rounds)
    results = tuple(
        summarize_engine(case, fresh, workload.name, hardware_in_short(machine))
        for case in rounds.cases
    )
    compared = tuple(comparisons(results, limits, inputs.baseline))
    return Bench(
        findings=(
            *ending_findings(rounds.not_removed, interrupted=interrupted),
            *findings(rounds, results, fresh, limits),
        ),
        capture="application-level",
        command=_command_to_repeat(inputs, nodes, launcher.local_size),
        started_at=started_at,
        interrupted=interrupted,
        machine=machine,
        storages=tuple(rounds.storages),
        versions=versions,
        disclosure=disclose(rounds, workload, machine, versions, results),
        worse=ratios.worst_first(
            comparison
            for comparison in compared
            if comparison.name == OURS and comparison.against != MACHINE
        ),
        comparisons=compared,
        inputs=inputs,
        workload=workload,
        results=results,
        fresh=fresh,
        limits=limits,
    )


def _workload(rounds: TrainingRounds) -> Workload:
    name, facts = rounds.inputs.workload, rounds.facts[0]
    return Workload(
        name=name,
        division="closed" if name in SHAPES else "open",
        description=facts.description,
        parameters=facts.parameters,
        tensors=facts.tensors,
        bytes=facts.bytes,
        ranks=rounds.launcher.world_size,
    )


def _versions(inputs: BenchInputs) -> dict[str, str]:
    packages = {"torch"} | {KNOWN[engine].package for engine in inputs.engines if engine in KNOWN}
    libraries = {package: metadata.version(package) for package in sorted(packages - {OURS})}
    return runs.base_versions() | libraries


def _command_to_repeat(inputs: BenchInputs, nodes: int, local_ranks: int) -> str:
    torchrun = []
    if nodes * local_ranks > 1:
        torchrun = ["torchrun", f"--nnodes={nodes}", f"--nproc-per-node={local_ranks}", "-m"]
    flags = runs.flags_to_repeat(inputs)
    return shlex.join([*torchrun, "checkpace", "bench", *flags])
