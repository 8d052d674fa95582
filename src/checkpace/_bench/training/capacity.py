"""Refuse a benchmark that would run out of memory or disk, before it starts."""

import shutil
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from checkpace._bench.training.messages import WorkloadFacts
from checkpace._core import host
from checkpace._core.errors import InputError
from checkpace._core.locations.folder import Folder
from checkpace._core.wording import counted, format_bytes

_DISK_MARGIN = 1.05
"""This allows for headers, padding, and the space that a file system keeps back."""


class FolderUse(NamedTuple):
    """Says how many checkpoints a folder will hold at once. `name` is its name in a message."""

    name: str
    folder: Folder
    checkpoints: int


def check_memory(
    workload: str, facts: WorkloadFacts, local_ranks: int, uses: Sequence[FolderUse]
) -> None:
    """Raise `InputError` if a node cannot hold its ranks, with any checkpoints in tmpfs."""
    in_memory = sum(
        use.checkpoints
        for use in uses
        if host.storage(use.name, use.folder).file_system in host.IN_MEMORY
    )
    # An engine may stage one copy of what its rank holds.
    needed = local_ranks * (facts.training_bytes + facts.rank_bytes) + in_memory * facts.bytes
    free = host.free_memory()
    if needed > free:
        included = ", its checkpoints in tmpfs included" if in_memory else ""
        raise InputError(
            f"--workload {workload} will not fit: it needs about {format_bytes(needed)} of host "
            f"memory on a node{included}, and {format_bytes(free)} is free. Start it on more nodes "
            "with torchrun, or take a smaller one."
        )


def check_disks(workload: str, facts: WorkloadFacts, uses: Sequence[FolderUse]) -> None:
    """Raise `InputError` if a disk cannot hold the checkpoints of all the folders on it."""
    by_device: Counter[int] = Counter()
    for use in uses:
        by_device[use.folder.path.stat().st_dev] += use.checkpoints
    for use in uses:
        count = by_device[use.folder.path.stat().st_dev]
        free = shutil.disk_usage(use.folder.path).free
        if count * facts.bytes * _DISK_MARGIN > free:
            raise InputError(
                f"--workload {workload} will not fit in {use.name}: it needs room for "
                f"{counted(count, 'checkpoint')} of {format_bytes(facts.bytes)}, one for each "
                f"engine and one more, and {format_bytes(free)} is free. Make room, or give fewer "
                "engines."
            )
