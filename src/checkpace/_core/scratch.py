"""Give a command a temporary folder of its own, on a disk or in a bucket, and remove it."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from checkpace._core.errors import InputError
from checkpace._core.locations import open_location
from checkpace._core.locations.base import Location, described
from checkpace._core.locations.folder import Folder
from checkpace._core.stopping import undisturbed

RETRY_S = 10


def new_name() -> str:
    """Make a random name. It is short, since the path of a socket in it may have only 107 bytes."""
    return f"checkpace-{os.urandom(5).hex()}"


@contextmanager
def scratch(
    storage: str, name: str, left: list[str], flag: str = "--storage", *, keep: bool = False
) -> Iterator[Location]:
    """Make the folder `name` in `storage`, and afterwards remove it with any parents made for it.

    If it cannot be removed, its address and the reason are added to `left`. If it cannot be
    written, the error names `flag`.
    """
    parent = open_location(storage, retry_s=RETRY_S)
    place = open_location(f"{parent.url}/{name}", retry_s=RETRY_S)
    new_parents = []
    if isinstance(place, Folder):
        new_parents = [folder for folder in place.path.parents if not folder.exists()]
    # A bucket that refuses the first write holds nothing of ours, and would refuse a removal too.
    may_exist = isinstance(place, Folder)
    try:
        try:
            place.make()
            place.put(f"writable-{os.urandom(6).hex()}", b"")
            may_exist = True
        except OSError as error:
            raise InputError(
                f"{flag} {storage} cannot be written ({described(error)}). Check the place, "
                "and your access to it."
            ) from None
        yield place
    finally:
        with undisturbed():
            try:
                if may_exist and not keep:
                    remove(place)
            except OSError as error:
                left.append(f"{place.url} ({described(error)})")
            for folder in new_parents:
                with suppress(OSError):
                    folder.rmdir()


def inside(place: Location, name: str) -> Location:
    """Open a folder within `place` as a location of its own."""
    return open_location(f"{place.url}/{name}", retry_s=place.retry_s)


def files(place: Location, folder: str = "") -> dict[str, int]:
    """Give the size of every file under `folder`, by its path in `place`. No link is followed."""
    found = place.entries(folder)
    sizes = {f"{folder}/{name}".lstrip("/"): size for name, size in found.files.items()}
    for name in found.folders:
        below = f"{folder}/{name}".lstrip("/")
        if not place.is_link(below):
            sizes |= files(place, below)
    return sizes


def remove(place: Location, folder: str = "") -> None:
    """Delete a folder of `place` with all that it holds, or by default `place` itself."""
    if isinstance(place, Folder):
        shutil.rmtree(place.path / folder, onerror=_raise_unless_gone)
    else:
        place.delete(files(place, folder))


def _raise_unless_gone(*_: object) -> None:
    # After an interruption every rank removes the same folder, as none knows which is the last.
    error = sys.exception()
    if error and not isinstance(error, FileNotFoundError):
        raise error
