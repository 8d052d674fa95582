"""A folder of a command's own in a storage, and its removal."""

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
    """Short, since a socket's path in the temporary folder can have only 107 bytes."""
    return f"checkpace-{os.urandom(5).hex()}"


@contextmanager
def scratch(
    storage: str, name: str, left: list[str], flag: str = "--storage", *, keep: bool = False
) -> Iterator[Location]:
    """Removed afterwards, with any folders made to hold it. What could not be is put in `left`."""
    parent = open_location(storage, retry_s=RETRY_S)
    place = open_location(f"{parent.url}/{name}", retry_s=RETRY_S)
    made = [p for p in place.path.parents if not p.exists()] if isinstance(place, Folder) else []
    usable = False
    try:
        try:
            place.make()
            place.put(f"writable-{os.urandom(6).hex()}", b"")
            usable = True
        except OSError as error:
            raise InputError(
                f"{flag} {storage} cannot be written ({described(error)}). Check the place, "
                "and your access to it."
            ) from None
        yield place
    finally:
        with undisturbed():
            try:
                if not keep and (usable or isinstance(place, Folder)):
                    remove(place)
            except OSError as error:
                left.append(f"{place.url} ({described(error)})")
            for folder in made:
                with suppress(OSError):
                    folder.rmdir()


def inside(place: Location, name: str) -> Location:
    return open_location(f"{place.url}/{name}", retry_s=place.retry_s)


def files(place: Location, folder: str = "") -> dict[str, int]:
    """Bytes, by each file's name in the whole tree."""
    found = place.entries(folder)
    sizes = {f"{folder}/{name}".lstrip("/"): size for name, size in found.files.items()}
    for name in found.folders:
        if not place.is_link(below := f"{folder}/{name}".lstrip("/")):
            sizes |= files(place, below)
    return sizes


def remove(place: Location, folder: str = "") -> None:
    if not isinstance(place, Folder):
        return place.delete(files(place, folder))

    def unless_gone(function: object, path: object, raised: object) -> None:
        # Every rank removes it after an interruption, as none knows which is the last.
        if not isinstance(error := sys.exception(), FileNotFoundError) and error:
            raise error

    return shutil.rmtree(place.path / folder, onerror=unless_gone)
