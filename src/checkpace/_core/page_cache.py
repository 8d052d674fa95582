"""A cold page cache, so that a timed read comes from the storage."""

import os
from contextlib import suppress
from pathlib import Path


def real_files(path: Path) -> list[Path]:
    """With links followed, since a model hub's cache is made of them."""
    return [each.resolve() for each in (path, *path.rglob("*")) if each.is_file()]


def evict(path: Path) -> None:
    """Drop a tree from this node's page cache. Pages that are dirty or mapped would stay."""
    for each in real_files(path):
        with suppress(OSError, AttributeError), each.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
