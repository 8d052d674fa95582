"""The nine items of an application-level benchmark, from what was measured."""

from collections.abc import Iterator, Mapping, Sequence

from checkpace._bench import items
from checkpace._bench.training.engines import KNOWN
from checkpace._bench.training.results import configuration
from checkpace._bench.training.rounds import Rounds
from checkpace._core.documents.bench import Result, Workload
from checkpace._core.documents.measured import Disclosure, Item, Machine
from checkpace._core.wording import counted, listing, volume

_CLOCKS = (
    "Blocked starts at the call to save, and stops when it returns. Added is blocked plus the "
    "slowdown of the steps that run until the save is durable. Durable starts at the same call, "
    "and stops when every file and folder has been synced with fsync, or uploaded. Load starts at "
    "the call to load, in a new process with the files dropped from the page cache, and stops "
    "when every byte is in the state's own memory. Restore starts at that process's launch, and "
    "stops when its first step has finished."
)


def disclosure(
    rounds: Rounds,
    workload: Workload,
    machine: Machine,
    versions: Mapping[str, str],
    results: Sequence[Result],
) -> Disclosure:
    baseline, saved = rounds.inputs.baseline, [each for each in results if each.durable_s]
    sharded = f" It runs on {counted(workload.ranks, 'rank')}"
    sharded += ", sharded with FSDP2." if workload.division == "closed" else "."
    return Disclosure(
        model=items.stated(
            f"{workload.name}, with {workload.parameters:,} parameters ({workload.division} "
            f"division). {workload.description}.{sharded * (workload.ranks > 1)}",
            in_full=workload.parameters > 0,
        ),
        checkpoint_size=_size(workload, results),
        hardware=items.hardware(machine),
        engine=_engines(rounds, versions),
        clocks=items.stated(_CLOCKS),
        baseline=items.stated(
            (f"The baseline is {baseline}" if baseline else "The baseline is the machine's limits")
            + f", timed in the same run on the same hardware ({items.hardware_in_short(machine)})"
            " and storage.",
            in_full=any(each.engine == baseline for each in saved)
            if baseline
            else bool(rounds.limits),
        ),
        storage=items.storage(
            rounds.storages, "A device's or a server's own cache is not emptied."
        ),
        runs=items.runs(
            (len(each.durable_s.samples) for each in saved if each.durable_s),
            "interleaved, every one in a new process whose first save is a warm-up",
        ),
        after_restore=_after_restore(results),
    )


def _size(workload: Workload, results: Sequence[Result]) -> Item:
    sizes = sorted(each.bytes for each in results if each.bytes)
    text = f"The checkpoint holds {volume(workload.bytes)} ({workload.bytes:,} bytes)"
    text += f" in {counted(workload.tensors, 'tensor')}" if workload.tensors else ""
    if sizes:
        ends = dict.fromkeys(map(volume, (sizes[0], sizes[-1])))
        text += f", and takes {' to '.join(ends)} in storage"
    return items.stated(f"{text}.", in_full=bool(sizes))


def _engines(rounds: Rounds, versions: Mapping[str, str]) -> Item:
    def lines() -> Iterator[str]:
        for case in rounds.cases:
            package = KNOWN[case.engine].package if case.engine in KNOWN else ""
            named = package.startswith(case.engine)
            version = f" {versions[package]}" if named else f" (in {package})" * bool(package)
            unknown = "its version and configuration are not stated"
            yield f"{case.engine}{version}: {configuration(case) or unknown}."

    stack = f"All on PyTorch {versions['torch']} and Python {versions['python']}."
    text = " ".join([*dict.fromkeys(lines()), stack])
    return items.stated(text, in_full=all(map(configuration, rounds.cases)))


def _after_restore(results: Sequence[Result]) -> Item:
    if not (restored := [each for each in results if each.identical is not None]):
        return items.missing("No restore finished.")
    wrong = dict.fromkeys(each.engine for each in restored if not each.identical)
    text = (
        f"After the restore the state differed for {listing(wrong)}."
        if wrong
        else "After every restore that finished, the state was identical, byte for byte."
    )
    if paces := sorted(each.step_over_fresh.ratio for each in restored if each.step_over_fresh):
        ends = " to ".join(dict.fromkeys(f"{each:.2f}" for each in (paces[0], paces[-1])))
        text += f" The step time after the restore was {ends} times that of a fresh start."
    return items.stated(text, in_full=bool(paces))
