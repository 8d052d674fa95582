"""The commit record that checkpace adds to a checkpoint which a framework wrote."""

import re
from datetime import datetime
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from xxhash import xxh3_64_hexdigest

from checkpace._checkpoints.layout import Provenance
from checkpace._checkpoints.order import NO_GENERATION, ORDER_PATTERN, Order
from checkpace._core.errors import RestoreError
from checkpace._core.locations.base import Location

COMPLETE = "checkpace-complete.json"
INCOMPLETE = "checkpace-incomplete.json"
DAMAGED = "checkpace-damaged"
VERSION = 2
_LARGEST_BYTES = 64 * 2**20


class Marker(Struct, frozen=True, omit_defaults=True):
    kind: Literal["framework-checkpoint"]
    version: Annotated[int, Meta(ge=1)]
    step: int
    files: dict[str, int]
    """Bytes, by path within the folder."""
    xxh3: dict[str, str] = {}
    """By path. A marker of version 1 may have none."""
    theirs: dict[str, int] = {}
    """While incomplete: the time of each file that was there before the save began."""
    order: Annotated[str, Meta(pattern=rf"^{ORDER_PATTERN}\Z")] | None = None
    saved_at: datetime | None = None
    world_size: int | None = None
    provenance: Provenance = Provenance()
    mirrored: tuple[str, str] | None = None
    """The folder that it was saved in, and that folder's mirror."""
    needs: list[str] = []
    """The folders of the other checkpoints that the trainer will look for, such as the best."""
    checksum: str | None = None
    """It covers `order` and `provenance`. Damage to the list of files shows when they are read."""

    def place(self, step: int) -> Order:
        """Give its place in the order of writing. Version 1 goes by its folder's step."""
        match = re.fullmatch(ORDER_PATTERN, self.order or "")
        return Order.parse(*match.groups()) if match else Order(NO_GENERATION, step)


class _Version(Struct):
    version: int


class NewerMarker(RestoreError):
    """The marker is sound, but a later release wrote it."""


def new(step: int, order: Order, files: dict[str, int], **more: Any) -> Marker:
    marker = Marker("framework-checkpoint", VERSION, step, files, order=str(order), **more)
    return msgspec.structs.replace(marker, checksum=_checksum(marker))


def write(location: Location, path: str, marker: Marker) -> None:
    location.put(path, msgspec.json.encode(marker))


def read(location: Location, path: str) -> Marker | None:
    """Return None if there is no marker. One that cannot be understood lists no files."""
    try:
        data = location.get(path) if location.size(path) <= _LARGEST_BYTES else b""
        if (version := msgspec.json.decode(data, type=_Version).version) > VERSION:
            raise NewerMarker(f"{location.url}/{path} has version {version}. Upgrade checkpace.")
        marker = msgspec.json.decode(data, type=Marker)
        expected = None if marker.version == 1 else _checksum(marker)
        if marker.checksum == expected and all(map(_stays_inside, marker.files)):
            return marker
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        pass
    return Marker("framework-checkpoint", VERSION, 0, {})


def _checksum(marker: Marker) -> str:
    return xxh3_64_hexdigest(msgspec.json.encode([marker.order, marker.provenance]))


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return (
        bool(path.parts) and not path.is_absolute() and ".." not in path.parts and "\0" not in name
    )
