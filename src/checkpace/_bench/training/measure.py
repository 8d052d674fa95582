"""Run an application-level benchmark, and put its document together."""

import shlex
from collections import Counter
from datetime import UTC, datetime
from importlib import metadata

from checkpace._bench import items, ratios, repeating
from checkpace._bench.findings import ending_findings
from checkpace._bench.training import checks, results
from checkpace._bench.training.disclosure import disclosure
from checkpace._bench.training.engines import KNOWN, OURS
from checkpace._bench.training.launching import Launchers
from checkpace._bench.training.rounds import Rounds
from checkpace._bench.training.shapes import SHAPES
from checkpace._core import host
from checkpace._core.documents.bench import MACHINE, Bench, BenchInputs, Workload
from checkpace._core.stopping import Interrupted, stoppable
from checkpace._core.vocabulary import Progress


def measure(inputs: BenchInputs, progress: Progress | None) -> Bench:
    started_at = datetime.now(UTC).replace(microsecond=0)
    rounds = Rounds(inputs, Launchers(inputs.timeout_s), progress)
    with stoppable():
        try:
            rounds.run()
        except KeyboardInterrupt:
            if not rounds.facts:
                raise
            raise Interrupted(_document(rounds, started_at, interrupted=True)) from None
        return _document(rounds, started_at, interrupted=False)


def _document(rounds: Rounds, started_at: datetime, *, interrupted: bool) -> Bench:
    inputs, facts, launchers = rounds.inputs, rounds.facts[0], rounds.launchers
    nodes = max(launchers.size // launchers.local_size, 1)
    gpus = Counter(each.gpu for each in rounds.facts if each.gpu)
    machine = host.machine(dict(gpus), nodes, facts.cuda)
    workload = Workload(
        name=inputs.workload,
        division="closed" if inputs.workload in SHAPES else "open",
        description=facts.description,
        parameters=facts.parameters,
        tensors=facts.tensors,
        bytes=facts.bytes,
        ranks=launchers.size,
    )
    packages = {KNOWN[each].package for each in inputs.engines if each in KNOWN} | {"torch"}
    versions = {name: metadata.version(name) for name in sorted(packages - {OURS})}
    versions = repeating.versions() | versions
    fresh, limits = results.fresh(rounds), tuple(results.limits(rounds))
    hardware = items.hardware_in_short(machine)
    found = tuple(results.result(case, fresh, workload.name, hardware) for case in rounds.cases)
    comparisons = tuple(results.comparisons(found, limits, inputs.baseline))
    return Bench(
        findings=(
            *ending_findings(rounds.left, interrupted=interrupted),
            *checks.findings(rounds, found, fresh, limits),
        ),
        capture="application-level",
        command=_command(inputs, nodes, launchers.local_size),
        started_at=started_at,
        interrupted=interrupted,
        machine=machine,
        storages=tuple(rounds.storages),
        versions=versions,
        disclosure=disclosure(rounds, workload, machine, versions, found),
        worse=ratios.worse_first(
            each for each in comparisons if each.name == OURS and each.against != MACHINE
        ),
        comparisons=comparisons,
        inputs=inputs,
        workload=workload,
        results=found,
        fresh=fresh,
        limits=limits,
    )


def _command(inputs: BenchInputs, nodes: int, local_ranks: int) -> str:
    launcher = ["torchrun", f"--nnodes={nodes}", f"--nproc-per-node={local_ranks}", "-m"]
    words = [*launcher * (nodes * local_ranks > 1), "checkpace", "bench"]
    words += repeating.flags(
        workload=inputs.workload,
        engine=inputs.engines,
        storage=inputs.storages,
        baseline=inputs.baseline,
        runs=inputs.runs,
        timeout=repeating.timeout(inputs.timeout_s),
    )
    return shlex.join(words)
