"""Write the nine items of a serving benchmark's disclosure, and add the user's --disclose."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from checkpace._bench.disclosure import (
    hardware_in_short,
    hardware_item,
    missing,
    runs_item,
    stated,
    storage_item,
)
from checkpace._bench.serving.rounds import ServingRounds
from checkpace._core.documents.measured import Disclosure, DisclosureItem, Machine
from checkpace._core.documents.serve import ColdStarts, ServeResult
from checkpace._core.wording import counted, format_bytes, format_number, format_seconds, listing

_CLOCKS = (
    "The cold start begins at the command's launch, and the restore at the launch of the "
    "restore command. Both stop when the server is ready and has answered one request. "
    "The snapshot runs from its command's launch until its files are synced with fsync."
)
_ANSWERS = {
    True: "the same answers",
    False: "other answers",
    None: "answers that cannot be compared",
}
"""The words for each value of a result's `equal_answers`."""


def disclose(
    rounds: ServingRounds, machine: Machine, baseline: ColdStarts, results: Sequence[ServeResult]
) -> Disclosure:
    items = {
        "model": missing("The model and its parameter count cannot be detected."),
        "checkpoint_size": _size(results),
        "hardware": _hardware(machine),
        "engine": _engine(rounds),
        "clocks": stated(_CLOCKS),
        "baseline": _baseline(rounds, machine, baseline),
        "storage": _storage(rounds, results),
        "runs": runs_item(
            (len(result.restore_s.samples) for result in results if result.restore_s),
            "interleaved, after one warm-up",
        ),
        "after_restore": _after_restore(rounds, baseline, results),
    }
    for name, given in rounds.inputs.disclose.items():
        text = f"{given.rstrip('.')} (as given with --disclose)."
        if items[name].status != "missing":
            text += f" {items[name].text}"
        items[name] = stated(text)
    return Disclosure(**items)


def _size(results: Sequence[ServeResult]) -> DisclosureItem:
    sizes = {result.system: result.bytes for result in results if result.bytes}
    if not sizes:
        return missing("No snapshot was found in the storage.")
    phrases = [f"{format_bytes(size)} with {system}" for system, size in sizes.items()]
    all_known = all(result.bytes for result in results if result.restore_s)
    return stated(f"The snapshot's size is {listing(phrases)}.", in_full=all_known)


def _hardware(machine: Machine) -> DisclosureItem:
    # Only NVIDIA's GPUs are counted. These devices show AMD's or Intel's, or a TPU.
    has_uncounted = any(Path("/dev").glob("kfd")) or any(Path("/dev").glob("accel*"))
    in_full = bool(machine.accelerators) or not has_uncounted
    return stated(hardware_item(machine).text, in_full=in_full)


def _engine(rounds: ServingRounds) -> DisclosureItem:
    """State the commands. The item is partial, since the server's version cannot be detected."""
    sentences = [f"The server's command: {shlex.join(rounds.inputs.command)}."]
    # A system has a case on each storage. Its first case is the one that stays in this dict.
    first_cases = {case.system.name: case for case in reversed(rounds.cases)}
    for name, case in first_cases.items():
        version = case.version or "of unknown version"
        sentences.append(f"{name} {version} ({case.system.configuration}).")
    return stated(" ".join(sentences), in_full=False)


def _baseline(rounds: ServingRounds, machine: Machine, baseline: ColdStarts) -> DisclosureItem:
    if rounds.inputs.evict:
        cache = f"with {listing(rounds.inputs.evict)} dropped from the page cache"
    else:
        cache = "with its files in the page cache"
    return stated(
        "The baseline is a cold start of the same command under no system, in the same run on "
        f"the same hardware ({hardware_in_short(machine)}), {cache}.",
        in_full=baseline.cold_start_s is not None,
    )


def _storage(rounds: ServingRounds, results: Sequence[ServeResult]) -> DisclosureItem:
    kept_nothing = [result.system for result in results if result.restore_s and not result.bytes]
    if not kept_nothing:
        return storage_item(rounds.storages, "A snapshot is dropped from the page cache first.")
    systems = listing(dict.fromkeys(kept_nothing))
    remark = f"{systems} kept nothing there, so where its state was is not known."
    return stated(storage_item(rounds.storages, remark).text, in_full=False)


def _after_restore(
    rounds: ServingRounds, baseline: ColdStarts, results: Sequence[ServeResult]
) -> DisclosureItem:
    sentences = [
        f"After the restore by {result.system} the server gave {_ANSWERS[result.equal_answers]}, "
        f"with a latency of {format_seconds(result.after.latency_s.median)} and a throughput of "
        f"{format_number(result.after.requests_per_s.median)} requests a second."
        for result in results
        if result.after
    ]
    if not (sentences and baseline.service):
        return missing("No restore finished.")
    sentences.append(
        f"After a cold start those were {format_seconds(baseline.service.latency_s.median)} and "
        f"{format_number(baseline.service.requests_per_s.median)}, over "
        f"{counted(rounds.inputs.requests, 'request')} a run."
    )
    return stated(" ".join(sentences), in_full=rounds.inputs.request is not None)
