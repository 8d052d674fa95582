"""The findings that both benchmarks word alike."""

from collections.abc import Iterator, Sequence

from checkpace._core.findings import Finding
from checkpace._core.wording import listing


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
