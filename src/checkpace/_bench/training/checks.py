"""Findings about an application-level benchmark."""

import statistics
from collections.abc import Iterator, Sequence

from checkpace._bench import noise
from checkpace._bench.findings import in_memory
from checkpace._bench.training.results import is_staged
from checkpace._bench.training.rounds import Case, Rounds
from checkpace._core import host
from checkpace._core.documents.bench import Fresh, Limits, Result
from checkpace._core.findings import Finding
from checkpace._core.locations.folder import Folder
from checkpace._core.wording import counted, listing

_SLOWER = 1.1


def findings(
    rounds: Rounds, results: Sequence[Result], fresh: Fresh | None, limits: Sequence[Limits]
) -> Iterator[Finding]:
    def where(storage: str) -> str:
        return f" on {storage}" * (len(rounds.inputs.storages) > 1)

    for each in results:
        yield from _of_engine(each, each.engine + where(each.storage))
    if rounds.limits_error:
        yield Finding(
            code="limits_failed",
            message=f"A fresh start, or the timing of the machine's limits, failed. "
            f"{rounds.limits_error.rstrip('.')}. Check the storage and the free memory.",
        )
    yield from _of_storage(rounds)
    series = {
        f"{each.engine}'s {clock}{where(each.storage)}": getattr(each, f"{clock}_s")
        for each in results
        for clock in ("blocked", "durable", "load", "restore")
    }
    for limit in limits:
        series[f"a plain write{where(limit.storage)}"] = limit.write_s
        series[f"a plain read{where(limit.storage)}"] = limit.read_s
    series["the step time"] = fresh.step_s if fresh else None
    if runs := max((len(case.saves) for case in rounds.cases), default=0):
        yield from noise.sample_findings(series, runs)
    alone = rounds.launchers.size == 1
    yield from noise.machine_findings(rounds.usage, noise.Usage.now(), alone=alone)


def _of_engine(result: Result, name: str) -> Iterator[Finding]:
    if result.error:
        kept = counted(len(result.durable_s.samples), "run") if result.durable_s else ""
        yield Finding(
            code="engine_failed",
            message=f"{name} failed{f' after {kept}' * bool(kept)}, and was left out from there. "
            f"{result.error.rstrip('.')}.",
        )
    if result.differed:
        yield Finding(
            code="state_differs",
            message=f"What {name} restored differs from what it saved, in "
            f"{listing(result.differed, 4)}, so it is in no comparison. It changes or skips that, "
            "or copies it after its save has returned. If it differs between the ranks, wrap it "
            "in checkpace.PerRank.",
        )
    if (pace := result.step_over_fresh) and pace.beyond_noise and (pace.low or 0) > _SLOWER:
        yield Finding(
            code="slow_after_restore",
            message=f"After {name} restored, steps took {pace.ratio:.2f} times as long as after a "
            "fresh start, which no clock includes. Look at where it leaves the tensors.",
        )


def _of_storage(rounds: Rounds) -> Iterator[Finding]:
    for storage in rounds.storages:
        cases = [each for each in rounds.cases if each.storage == storage.location]
        if storage.file_system in host.IN_MEMORY:
            yield in_memory(storage.location)
        elif warm := [each.engine for each in cases if _was_cached(each)]:
            yield Finding(
                code="warm_cache",
                message=f"While {listing(warm)} loaded from {storage.location}, the kernel counted "
                "under half of the bytes as read. A cache that cannot be emptied may have served "
                "them, so expect a slower load on a new node.",
            )
        if count := sum(r.timed.throttled for each in cases for run in each.saves for r in run):
            yield Finding(
                code="storage_throttled",
                message=f"{storage.location} asked to slow down {counted(count, 'time')}, which "
                "the clocks include. Ask for a higher request rate, or plan with these times.",
            )
        if staged := [each.engine for each in cases if is_staged(each)]:
            yield Finding(
                code="staged_upload",
                message=f"{listing(staged)} reached {storage.location} through a local folder, and "
                "each node downloaded the whole checkpoint. A client that streams may be faster: "
                "time one with --engine module:Class",
            )


def _was_cached(case: Case) -> bool:
    if not (isinstance(case.place, Folder) and case.bytes and case.restores):
        return False
    read = (sum(rank.read_bytes or 0 for rank in run) for run in case.restores)
    return statistics.median(read) < case.bytes / 2
