"""The disclosure's items and the findings that both benchmarks word alike."""

import platform
from collections.abc import Iterable, Iterator, Sequence

from checkpace._core.documents.measured import Item, Machine, Storage
from checkpace._core.findings import Finding
from checkpace._core.version import __version__
from checkpace._core.vocabulary import HOUR
from checkpace._core.wording import counted, flag_span, listing, volume


def versions() -> dict[str, str]:
    return {"checkpace": __version__, "python": platform.python_version()}


def stated(text: str, *, in_full: bool = True) -> Item:
    return Item(status="disclosed" if in_full else "partial", text=text)


def missing(text: str) -> Item:
    return Item(status="missing", text=text)


def hardware_in_short(machine: Machine) -> str:
    gpus = listing(f"{count} x {name}" for name, count in machine.accelerators.items())
    each = counted(machine.cores, "CPU core") + " each" * (machine.nodes > 1)
    return f"{counted(machine.nodes, 'node')} with {gpus or each}"


def hardware(machine: Machine) -> Item:
    gpus = listing(f"{count} x {name}" for name, count in machine.accelerators.items())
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


def ending_findings(left: Sequence[str], *, interrupted: bool) -> Iterator[Finding]:
    if interrupted:
        yield Finding(
            code="interrupted",
            message="The benchmark was interrupted, so it holds only the runs that had finished. "
            "Run it again for the rest.",
        )
    if left:
        yield Finding(
            code="scratch_left",
            message=f"Could not remove {listing(left)}. Nothing in it is needed: delete it.",
        )


def in_memory(location: str) -> Finding:
    return Finding(
        code="storage_in_memory",
        message=f"{location} is in memory, so no read from it is cold, and nothing in it outlives "
        "the node. To time a move to another node, give --storage a disk or a shared folder.",
    )


def flags(**given: str | int | Iterable[str] | None) -> list[str]:
    """The words of a command that repeats a run."""
    return [
        word
        for name, value in given.items()
        for each in ([value] if isinstance(value, str | int) else value or ())
        for word in (f"--{name.replace('_', '-')}", str(each))
    ]


def timeout(seconds: float) -> str | None:
    """Only a longer one than the default can matter to a run that is repeated."""
    return flag_span(seconds) if seconds > HOUR else None
