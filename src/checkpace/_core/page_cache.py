"""A cold page cache, so that a timed read comes from the storage."""

import os
from contextlib import suppress
from pathlib import Path


def real_files(path: Path) -> list[Path]:
    """List a tree's files with links followed, since a model hub's cache is made of links."""
    return [entry.resolve() for entry in (path, *path.rglob("*")) if entry.is_file()]


def evict(path: Path) -> None:
    """Drop a tree from this node's page cache. Pages that are dirty or mapped would stay."""
    for real in real_files(path):
        with suppress(OSError, AttributeError), real.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
