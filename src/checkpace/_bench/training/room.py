"""Refuse a benchmark that would run out of memory or disk, before it starts."""

import shutil
from collections import Counter
from collections.abc import Sequence

from checkpace._bench.training.messages import Facts
from checkpace._core import host
from checkpace._core.errors import InputError
from checkpace._core.locations.folder import Folder
from checkpace._core.wording import counted, volume

# Headers, padding, and what the file system keeps back.
_SLACK = 1.05


def check(
    workload: str, facts: Facts, local_ranks: int, folders: Sequence[tuple[str, Folder, int]]
) -> None:
    """Each folder comes with its name in a message, and the checkpoints that it holds at once."""
    held: Counter[int] = Counter()
    for _, folder, count in folders:
        held[folder.path.stat().st_dev] += count
    in_memory = sum(
        count
        for name, folder, count in folders
        if host.storage(name, folder).file_system in host.IN_MEMORY
    )
    # An engine stages one copy of what its rank holds.
    needed = local_ranks * (facts.training_bytes + facts.held_bytes) + in_memory * facts.bytes
    if needed > (free := host.free_memory()):
        raise InputError(
            f"--workload {workload} will not fit: it needs about {volume(needed)} of host memory "
            f"on a node{', its checkpoints in tmpfs included' * bool(in_memory)}, and "
            f"{volume(free)} is free. Start it on more nodes with torchrun, or take a smaller one."
        )
    for name, folder, _ in folders:
        count = held[folder.path.stat().st_dev]
        if count * facts.bytes * _SLACK > (free := shutil.disk_usage(folder.path).free):
            raise InputError(
                f"--workload {workload} will not fit in {name}: it needs room for "
                f"{counted(count, 'checkpoint')} of {volume(facts.bytes)}, one for each engine and "
                f"one more, and {volume(free)} is free. Make room, or give fewer engines."
            )
