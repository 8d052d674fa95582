"""Write the items of a disclosure that both benchmarks state in the same words."""

from collections.abc import Iterable, Sequence

from checkpace._core.documents.measured import DisclosureItem, Machine, Storage
from checkpace._core.wording import counted, format_bytes, listing


def stated(text: str, *, in_full: bool = True) -> DisclosureItem:
    return DisclosureItem(status="disclosed" if in_full else "partial", text=text)


def missing(text: str) -> DisclosureItem:
    return DisclosureItem(status="missing", text=text)


def hardware_in_short(machine: Machine) -> str:
    """Describe the machine in a phrase, such as "1 node with 2 CPU cores"."""
    if machine.accelerators:
        processors = _accelerators(machine)
    else:
        processors = counted(machine.cores, "CPU core")
        if machine.nodes > 1:
            processors += " each"
    return f"{counted(machine.nodes, 'node')} with {processors}"


def hardware_item(machine: Machine) -> DisclosureItem:
    gpus, software = "0 GPUs (CPU only)", f"{machine.os}, kernel {machine.kernel}"
    if machine.accelerators:
        gpus = _accelerators(machine)
        software += f", driver {machine.driver or 'unknown'}, CUDA {machine.cuda or 'unknown'}"
    if machine.nodes > 1:
        gpus += " in all"
    return stated(
        f"{counted(machine.nodes, 'node')} with {gpus}. A node has "
        f"{counted(machine.cores, 'core')} of {machine.cpu} and "
        f"{format_bytes(machine.memory_bytes)} of host memory. {software}."
    )


def _accelerators(machine: Machine) -> str:
    return listing(f"{count} x {name}" for name, count in machine.accelerators.items())


def storage_item(storages: Sequence[Storage], remark: str) -> DisclosureItem:
    """Describe each storage in a sentence, and end with the remark."""
    sentences = [_storage_sentence(storage) for storage in storages]
    all_known = all(storage.file_system != "unknown" for storage in storages)
    return stated(" ".join([*sentences, remark]), in_full=all_known)


def _storage_sentence(storage: Storage) -> str:
    text = f"The storage path '{storage.location}' is {storage.file_system}"
    if storage.device not in (None, storage.file_system):
        text += f" on {storage.device}"
    if storage.mount:
        text += f", mounted at {storage.mount} ({storage.options})"
    return f"{text}."


def runs_item(counts: Iterable[int], method: str) -> DisclosureItem:
    """State how many runs there were, from the count of each case that finished any."""
    counts = list(counts)
    if not counts:
        return missing("No run finished.")
    fewest, most = min(counts), max(counts)
    how_many = counted(most, "run")
    if fewest < most:
        how_many = f"{fewest} to {how_many}"
    if most > 1:
        spread = "Each time is given as a median, with its mean, standard deviation and range."
    else:
        spread = "One run shows no spread."
    return stated(f"{how_many} of each, {method}. {spread}", in_full=fewest > 1)
