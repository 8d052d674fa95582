"""What a run that has no checkpoint yet asked for, so that a second experiment is refused too."""

import os
import re
import socket
from contextlib import suppress

import msgspec
from msgspec import Struct

from checkpace._checkpoints.layout import Provenance
from checkpace._checkpoints.order import GENERATION_PATTERN, Generation
from checkpace._core.locations.base import Location

_FILE = re.compile(rf"asked-{GENERATION_PATTERN}\.json")
_VERSION = 1
_LARGEST_BYTES = 2**24


class _Announcement(Struct):
    version: int
    host: str
    process: int
    asked: dict[str, str]


def announce(location: Location, generation: Generation, asked: dict[str, str]) -> None:
    announcement = _Announcement(_VERSION, socket.gethostname(), os.getpid(), asked)
    location.put(f"asked-{generation}.json", msgspec.json.encode(announcement))


def announced_before(location: Location, generation: Generation) -> Provenance | None:
    """Give the settings of the last earlier launch that may still be running, if there is one."""
    for other, file in sorted(_files(location).items(), reverse=True):
        # Its job may have withdrawn it just now, and a damaged one protects no checkpoint.
        with suppress(FileNotFoundError, msgspec.DecodeError, UnicodeError):
            if other < generation and location.size(file) <= _LARGEST_BYTES:
                found = msgspec.json.decode(location.get(file), type=_Announcement)
                if not _has_ended(found):
                    return Provenance(asked=found.asked)
    return None


def withdraw(location: Location, generation: Generation, *, earlier_too: bool = False) -> None:
    location.delete(
        [
            file
            for other, file in _files(location).items()
            if other == generation or (earlier_too and other < generation)
        ]
    )


def _files(location: Location) -> dict[Generation, str]:
    matches = filter(None, map(_FILE.fullmatch, location.entries().files))
    return {Generation(int(match[1]), match[2]): match[0] for match in matches}


def _has_ended(announcement: _Announcement) -> bool:
    """Tell whether its process is known to be gone, which only its own machine can."""
    import psutil

    is_here = announcement.host == socket.gethostname()
    return is_here and not (
        0 < announcement.process < 2**31 and psutil.pid_exists(announcement.process)
    )
