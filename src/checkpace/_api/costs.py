"""A plan's costs from a document that measured them."""

from collections.abc import Iterator
from typing import Any

from checkpace._core.documents.bench import Bench, Result
from checkpace._core.documents.plan import MeasuredCosts
from checkpace._core.errors import InputError
from checkpace._core.findings import Finding
from checkpace._core.wording import counted, figure, listing, volume

_CHOICES = ("costs", "engine", "storage")
_ALIKE = 0.01
_DOUBTS = ("interrupted", "few_runs", "noisy", "slowed_down", "warm_cache", "storage_in_memory")


def with_costs(given: dict[str, Any]) -> tuple[dict[str, Any], list[Finding]]:
    """The inputs, with the document's medians wherever no flag gave a value."""
    path, engine, storage = (given.get(key) for key in _CHOICES)
    if path is None:
        if engine or storage:
            raise InputError("--engine and --storage choose a result in --costs FILE. Add that.")
        return given, []
    bench = Bench._load(path)
    result = _chosen(bench, path, engine, storage)
    added, lag, load, restore = result.added_s, result.lag_s, result.load_s, result.restore_s
    if not (added and lag and result.bytes) or result.identical is False:
        why = "restored another state than it saved" if added else "finished no save"
        raise InputError(f"{path}: {result.engine} {why}. Choose another with --engine.")
    scale = given.get("size_bytes", result.bytes) / result.bytes
    scale = 1.0 if abs(scale - 1) < _ALIKE else scale
    found = {"save_s": added.median * scale, "lag_s": lag.median * scale}
    found["size_bytes"] = result.bytes
    if load and restore:
        found["restore_s"] = restore.median + load.median * (scale - 1)
    if bench.fresh and bench.workload.division == "open" and _is_same_job(bench, given, scale):
        found["step_time_s"] = bench.fresh.step_s.median
    measured = MeasuredCosts(
        file=path,
        source=f"{result.engine} on {result.storage}",
        runs=len(added.samples),
        bytes=result.bytes,
        scale=scale,
        used=tuple(key for key in found if key not in given),
        save_low_s=added.min * scale,
        save_high_s=added.max * scale,
    )
    rest = {key: value for key, value in given.items() if key not in _CHOICES}
    return found | rest | {"costs": measured}, list(_findings(bench, given, measured))


def _chosen(bench: Bench, path: str, engine: str | None, storage: str | None) -> Result:
    found = [
        each
        for each in bench.results
        if engine in (None, each.engine) and storage in (None, each.storage)
    ]
    if engine is None:
        found = [each for each in found if each.engine == "checkpace"] or found
    if len(found) != 1:
        engines = listing(dict.fromkeys(each.engine for each in bench.results), word="or")
        storages = listing(dict.fromkeys(each.storage for each in bench.results), word="or")
        raise InputError(
            f"{path} has {'several' if found else 'no such'} results. Choose one with --engine "
            f"({engines}) and --storage ({storages})."
        )
    return found[0]


def _is_same_job(bench: Bench, given: dict[str, Any], scale: float) -> bool:
    sizes = {"gpus": bench.workload.ranks, "nodes": bench.machine.nodes}
    return scale == 1 and all(given.get(key, size) == size for key, size in sizes.items())


def _findings(bench: Bench, given: dict[str, Any], costs: MeasuredCosts) -> Iterator[Finding]:
    workload = bench.workload
    where = f"{workload.name} ({volume(costs.bytes)}) on {counted(workload.ranks, 'rank')}"
    if costs.scale != 1:
        yield Finding(
            code="costs_scaled",
            message=f"{costs.file} measured {where}. Its save, lag and load were scaled by bytes, "
            f"{figure(costs.scale)} times, to {volume(given['size_bytes'])}. That assumes the same "
            "throughput, where more nodes may write faster or fill the storage's bandwidth. To be "
            "sure, run checkpace bench at the job's size.",
        )
    elif "size_bytes" not in given and (
        workload.division == "closed" or not _is_same_job(bench, given, 1)
    ):
        yield Finding(
            code="costs_of_another_job",
            message=f"{costs.file} measured {where}, and its costs were used as they are. If your "
            "checkpoint has another size, scale them to it: --size BYTES",
        )
    if doubts := [each.code for each in bench.findings if each.code in _DOUBTS]:
        yield Finding(
            code="costs_doubtful",
            message=f"{costs.file} has findings of its own ({listing(dict.fromkeys(doubts))}), so "
            "the job's costs may differ. Read them, and measure again if they apply.",
        )
