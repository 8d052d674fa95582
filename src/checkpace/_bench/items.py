"""The disclosure's items that both benchmarks word alike."""

from collections.abc import Iterable, Sequence

from checkpace._core.documents.measured import Item, Machine, Storage
from checkpace._core.wording import counted, listing, volume


def stated(text: str, *, in_full: bool = True) -> Item:
    return Item(status="disclosed" if in_full else "partial", text=text)


def missing(text: str) -> Item:
    return Item(status="missing", text=text)


def _accelerators(machine: Machine) -> str:
    return listing(f"{count} x {name}" for name, count in machine.accelerators.items())


def hardware_in_short(machine: Machine) -> str:
    gpus = _accelerators(machine)
    each = counted(machine.cores, "CPU core") + " each" * (machine.nodes > 1)
    return f"{counted(machine.nodes, 'node')} with {gpus or each}"


def hardware(machine: Machine) -> Item:
    gpus = _accelerators(machine)
    stack = f", driver {machine.driver or 'unknown'}, CUDA {machine.cuda or 'unknown'}"
    return stated(
        f"{counted(machine.nodes, 'node')} with {gpus or '0 GPUs (CPU only)'}"
        f"{' in all' * (machine.nodes > 1)}. A node has {counted(machine.cores, 'core')} of "
        f"{machine.cpu} and {volume(machine.memory_bytes)} of host memory. {machine.os}, kernel "
        f"{machine.kernel}{stack * bool(gpus)}."
    )


def storage(storages: Sequence[Storage], more: str = "") -> Item:
    def one(each: Storage) -> str:
        device = f" on {each.device}" * (each.device not in (None, each.file_system))
        mount = f", mounted at {each.mount} ({each.options})" * bool(each.mount)
        return f"The storage path '{each.location}' is {each.file_system}{device}{mount}."

    known = all(each.file_system != "unknown" for each in storages)
    return stated(" ".join([*map(one, storages), more]).strip(), in_full=known)


def runs(counts: Iterable[int], how: str) -> Item:
    """`counts` has the samples of each case that has any."""
    if not (found := sorted(set(counts))):
        return missing("No run finished.")
    many = f"{found[0]} to " * (len(found) > 1) + counted(found[-1], "run")
    spread = "Each time is given as a median, with its mean, standard deviation and range."
    text = f"{many} of each, {how}. {spread if found[-1] > 1 else 'One run shows no spread.'}"
    return stated(text, in_full=found[0] > 1)
