"""Checksums of a local checkpoint's files, and the lock under which ranks share one reading."""

import fcntl
import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from xxhash import xxh3_64, xxh3_64_hexdigest

from checkpace._core.parallel import in_parallel
from checkpace.integrations._markers import Marker

_LOCK = ".checkpace-lock"
_CHUNK_BYTES = 2**20
_THREADS = 8
_Found = dict[str, str | None]


def of_files(folder: Path, names: Collection[str]) -> dict[str, str]:
    def of_one(name: str) -> str:
        digest, chunk = xxh3_64(), memoryview(bytearray(_CHUNK_BYTES))
        with (folder / name).open("rb", buffering=0) as file:
            while count := file.readinto(chunk):
                digest.update(chunk[:count])
        return digest.hexdigest()

    return dict(zip(names, in_parallel(of_one, names, _THREADS), strict=True))


@dataclass
class Verdicts:
    """What is wrong with each checkpoint that has been read, if anything is."""

    theirs: _Found = field(default_factory=dict)
    mine: _Found = field(default_factory=dict)

    def problem(self, folder: Path, marker: Marker) -> str | None:
        if (key := _key(marker)) in self.theirs:
            return self.theirs[key]
        found = of_files(folder, [name for name in marker.files if name in marker.xxh3])
        wrong = next((name for name in found if found[name] != marker.xxh3[name]), None)
        self.mine[key] = wrong and f"{wrong} does not match its checksum"
        return self.mine[key]

    def fetched(self, marker: Marker) -> None:
        self.mine[_key(marker)] = None


def _key(marker: Marker) -> str:
    return xxh3_64_hexdigest(msgspec.json.encode(marker))


@contextmanager
def in_turn(folder: Path) -> Iterator[Verdicts]:
    """Every rank asks, perhaps before they can talk. One reads or fetches while the rest wait.

    A rank believes only verdicts that were written while it waited, so never an earlier launch's.
    """
    verdicts, locked = Verdicts(), None
    with ExitStack() as stack:
        # With no locks, or in a read-only folder, each rank reads, which is slower and as safe.
        with suppress(OSError, msgspec.DecodeError, UnicodeError):
            descriptor = os.open(folder / _LOCK, os.O_CREAT | os.O_RDWR, 0o666)
            stack.callback(os.close, descriptor)
            before = os.pread(descriptor, _CHUNK_BYTES, 0)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            locked = descriptor
            if (now := os.pread(descriptor, _CHUNK_BYTES, 0)) != before:
                verdicts.theirs = msgspec.json.decode(now, type=tuple[str, _Found])[1]
        yield verdicts
        if locked is not None and verdicts.mine:
            with suppress(OSError):
                os.ftruncate(locked, 0)
                # The random part tells this writing from an earlier one of the same verdicts.
                os.pwrite(locked, msgspec.json.encode([os.urandom(8).hex(), verdicts.mine]), 0)
