"""The files that tell a framework's finished checkpoint from one that a kill cut short."""

import re
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any, Literal

import msgspec
from msgspec import Struct

from checkpace._core.errors import RestoreError
from checkpace._core.locations.base import Location

COMPLETE = "checkpace-complete.json"
INCOMPLETE = "checkpace-incomplete.json"
VERSION = 1
_FOLDER = re.compile(r"checkpoint-(0|[1-9][0-9]{0,17})")
_LARGEST_BYTES = 64 * 2**20


class Marker(Struct, frozen=True, omit_defaults=True):
    kind: Literal["framework-checkpoint"]
    version: int
    step: int
    files: dict[str, int]
    """Bytes, by path within the folder."""
    xxh3: dict[str, str] = {}
    """By path. An older local marker has none."""
    theirs: dict[str, int] = {}
    """While incomplete: the time of each file that was there before the save began."""


class _Version(Struct):
    version: int


def folder_of(step: int) -> str:
    return f"checkpoint-{step}"


def steps_in(location: Location) -> list[int]:
    """Highest first."""
    matches = filter(None, map(_FOLDER.fullmatch, location.entries().folders))
    return sorted((int(match[1]) for match in matches), reverse=True)


def new(step: int, files: dict[str, int], **more: Any) -> Marker:
    return Marker("framework-checkpoint", VERSION, step, files, **more)


def write(location: Location, name: str, step: int, files: dict[str, int], **more: Any) -> None:
    location.put(f"{folder_of(step)}/{name}", msgspec.json.encode(new(step, files, **more)))


def read(location: Location, name: str, step: int) -> Marker | None:
    """None if there is none. One that cannot be understood lists no files."""
    path = f"{folder_of(step)}/{name}"
    try:
        data = location.get(path) if location.size(path) <= _LARGEST_BYTES else b""
        if (version := msgspec.json.decode(data, type=_Version).version) > VERSION:
            raise RestoreError(f"{location.url}/{path} has version {version}. Upgrade checkpace.")
        marker = msgspec.json.decode(data, type=Marker)
        if all(map(_stays_inside, marker.files)):
            return marker
    except FileNotFoundError:
        return None
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        pass
    return new(step, {})


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return (
        bool(path.parts) and not path.is_absolute() and ".." not in path.parts and "\0" not in name
    )


def problem(location: Location, marker: Marker, step: int) -> str | None:
    if not marker.files:
        return f"{COMPLETE} cannot be understood"
    for name, wanted in marker.files.items():
        try:
            size = location.size(f"{folder_of(step)}/{name}")
        except FileNotFoundError:
            return f"{name} is missing"
        if size != wanted:
            return f"{name} has {size:,} bytes, not {wanted:,}"
    return None


def remove(location: Location, step: int, marker: Marker) -> None:
    """The files that the marker lists, and no others. A kill leaves the rest marked incomplete."""
    folder = folder_of(step)
    if location.is_link(folder):
        return
    write(location, INCOMPLETE, step, marker.files)
    location.delete([f"{folder}/{COMPLETE}"])
    location.sync(folder)
    location.delete([f"{folder}/{name}" for name in marker.files])
    location.delete([f"{folder}/{INCOMPLETE}"])
    inner = {parent for name in marker.files for parent in PurePosixPath(name).parents}
    for each in sorted(inner | {PurePosixPath()}, key=lambda path: -len(path.parts)):
        location.remove_if_empty(f"{folder}/{each}")


def prune(
    location: Location, newest: int, keep: int, spare: int | None, trusted: Callable[[int], bool]
) -> None:
    """After `newest` is committed. Later steps are left alone.

    Only trusted steps whose files have their sizes count towards `keep`. No file is read.
    """
    good = 0
    for step in steps_in(location):
        if (marker := read(location, COMPLETE, step)) is None:
            if debris := read(location, INCOMPLETE, step):
                remove(location, step, debris)
        elif step <= newest and good < keep:
            good += trusted(step) and not problem(location, marker, step)
        elif step < newest and step != spare and marker.files:
            remove(location, step, marker)
