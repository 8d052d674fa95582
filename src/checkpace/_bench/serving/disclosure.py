"""The nine items of a serving benchmark: what was measured, and what the user adds."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from checkpace._bench import items
from checkpace._bench.serving.rounds import Rounds
from checkpace._core.documents.measured import Disclosure, Item, Machine
from checkpace._core.documents.serve import Baseline, ServeResult
from checkpace._core.wording import counted, figure, listing, seconds, volume


def disclosure(
    rounds: Rounds, machine: Machine, base: Baseline, results: Sequence[ServeResult]
) -> Disclosure:
    inputs = rounds.inputs
    evicted = f"with {listing(inputs.evict)} dropped from the page cache"
    found = {
        "model": items.missing("The model and its parameter count cannot be detected."),
        "checkpoint_size": _size(results),
        "hardware": _hardware(machine),
        "engine": items.stated(" ".join(_engines(rounds)), in_full=False),
        "clocks": items.stated(
            "The cold start begins at the command's launch, and the restore at the launch of the "
            "restore command. Both stop when the server is ready and has answered one request. "
            "The snapshot runs from its command's launch until its files are synced with fsync."
        ),
        "baseline": items.stated(
            "The baseline is a cold start of the same command under no system, in the same run on "
            f"the same hardware ({items.hardware_in_short(machine)}), "
            f"{evicted if inputs.evict else 'with its files in the page cache'}.",
            in_full=base.cold_start_s is not None,
        ),
        "storage": _storage(rounds, results),
        "runs": items.runs(
            (len(each.restore_s.samples) for each in results if each.restore_s),
            "interleaved, after one warm-up",
        ),
        "after_restore": _after_restore(rounds, base, results),
    }
    for name, text in inputs.disclose.items():
        measured = f" {found[name].text}" * (found[name].status != "missing")
        found[name] = items.stated(f"{text.rstrip('.')} (as given with --disclose).{measured}")
    return Disclosure(**found)


def _size(results: Sequence[ServeResult]) -> Item:
    sizes = {
        each.system: f"{volume(each.bytes)} with {each.system}" for each in results if each.bytes
    }
    if not sizes:
        return items.missing("No snapshot was found in the storage.")
    whole = all(each.bytes for each in results if each.restore_s)
    return items.stated(f"The snapshot's size is {listing(sizes.values())}.", in_full=whole)


def _hardware(machine: Machine) -> Item:
    found = items.hardware(machine)
    # Only NVIDIA's are counted, and these are the devices of AMD, Intel and TPUs.
    others = any(Path("/dev").glob("kfd")) or any(Path("/dev").glob("accel*"))
    return items.stated(found.text, in_full=bool(machine.accelerators) or not others)


def _engines(rounds: Rounds) -> Iterator[str]:
    yield f"The server's command: {shlex.join(rounds.inputs.command)}."
    for case in {each.system.name: each for each in reversed(rounds.cases)}.values():
        version = case.version or "of unknown version"
        yield f"{case.system.name} {version} ({case.system.configuration})."


def _storage(rounds: Rounds, results: Sequence[ServeResult]) -> Item:
    if elsewhere := dict.fromkeys(r.system for r in results if r.restore_s and not r.bytes):
        more = f"{listing(elsewhere)} kept nothing there, so where its state was is not known."
        return items.stated(items.storage(rounds.storages, more).text, in_full=False)
    return items.storage(rounds.storages, "A snapshot is dropped from the page cache first.")


def _after_restore(rounds: Rounds, base: Baseline, results: Sequence[ServeResult]) -> Item:
    sameness = {
        True: "the same answers",
        False: "other answers",
        None: "answers that cannot be compared",
    }
    lines = [
        f"After the restore by {each.system} the server gave {sameness[each.equal_answers]}, with "
        f"a latency of {seconds(each.after.latency_s.median)} and a throughput of "
        f"{figure(each.after.requests_per_s.median)} requests a second."
        for each in results
        if each.after
    ]
    if not (lines and base.service):
        return items.missing("No restore finished.")
    lines.append(
        f"After a cold start those were {seconds(base.service.latency_s.median)} and "
        f"{figure(base.service.requests_per_s.median)}, over "
        f"{counted(rounds.inputs.requests, 'request')} a run."
    )
    return items.stated(" ".join(lines), in_full=rounds.inputs.request is not None)
