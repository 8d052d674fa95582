"""Find a ledger's files, and decode them fast: a year has a million heartbeats."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import msgspec

from checkpace._core import ledger
from checkpace._core.errors import InputError
from checkpace._core.locations import open_location
from checkpace._core.locations.base import Location, described
from checkpace._core.locations.folder import Folder
from checkpace._core.threads import in_parallel
from checkpace._core.wording import listing

_OPENING = b'{"type":"ledger"'
_OPENING_BYTES = 64
_AT_ONCE = 16
_RETRY_S = 10


class Beat(msgspec.Struct, tag_field="type", tag="heartbeat", gc=False):
    """A heartbeat without its metrics."""

    step: float
    time_s: float


_KINDS: Any = Beat
for _kind in set(get_args(ledger.Record)) - {ledger.Heartbeat}:
    _KINDS |= _kind
_DECODER = msgspec.json.Decoder(_KINDS)


@dataclass(frozen=True)
class Files:
    """Rank 0's, a list for each launch, oldest first."""

    location: Location
    launches: list[list[str]]

    def contents(self) -> Iterator[bytes]:
        """Of each file in order. On an object store, several are fetched at once."""
        names = [name for launch in self.launches for name in launch]
        batch = 1 if isinstance(self.location, Folder) else _AT_ONCE
        for first in range(0, len(names), batch):
            try:
                yield from in_parallel(self._fetch, names[first : first + batch], batch)
            except OSError as error:
                raise _unreadable(error) from None

    def _fetch(self, name: str) -> bytes:
        return ledger.fetch(self.location, name)


def find(paths: Iterable[str]) -> tuple[list[Files], list[str]]:
    """The ledgers among these, and the other paths. Files of one folder are one ledger."""
    named: dict[Path, set[str]] = {}
    ledgers: dict[str, Files] = {}
    others = []
    for path in paths:
        if "://" in path and not path.strip().lower().startswith(("s3://", "gs://")):
            raise InputError(
                f"{path}: No such file. Only a ledger is read from an address, at s3:// or gs://. "
                "Download it, and give the copy."
            )
        if "://" in path or Path(path).is_dir():
            found = _in_folder(path)
            ledgers[found.location.url] = found
        elif _is_a_ledgers(Path(path)):
            named.setdefault(Path(path).parent.resolve(), set()).add(Path(path).name)
        else:
            others.append(path)
    for folder, names in named.items():
        ledgers.setdefault(str(folder), _of_files(folder, names))
    return list(ledgers.values()), others


def _is_a_ledgers(path: Path) -> bool:
    with suppress(OSError):
        # Reading a pipe's first bytes would lose them.
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(_OPENING_BYTES)
            return opens_a_ledger(head) or bool(ledger.FILE.fullmatch(path.name))
    return False


def opens_a_ledger(head: bytes) -> bool:
    return head[:_OPENING_BYTES].replace(b" ", b"").startswith(_OPENING)


def _in_folder(path: str) -> Files:
    """The folder may be a run's, with the ledger inside it."""
    try:
        for each in (path, f"{path.rstrip('/')}/ledger"):
            location = open_location(each, None, _RETRY_S)
            if launches := ledger.writers(location):
                return Files(location, launches)
        entries = open_location(path, None, _RETRY_S).entries()
    except OSError as error:
        raise _unreadable(error) from None
    holds = listing(sorted([*entries.files, *entries.folders]), 4) or "nothing"
    raise InputError(
        f"{path}: has no ledger, and holds {holds}. Give a Run's folder, a Pacer's ledger, or the "
        "log files themselves. A callback with a mirror keeps its ledger there."
    )


def _of_files(folder: Path, names: set[str]) -> Files:
    location = open_location(os.fspath(folder), None, _RETRY_S)
    launches = [[name for name in each if name in names] for each in ledger.writers(location)]
    launches += [[name] for name in sorted(names) if not ledger.FILE.fullmatch(name)]
    if not any(launches):
        raise InputError(f"{folder}: those files are not rank 0's. Give the whole folder.")
    return Files(location, list(filter(None, launches)))


def _unreadable(error: OSError) -> InputError:
    return InputError(f"{described(error)}. Check that location, and your access to it.")


def records(data: bytes, place: str) -> tuple[list[Any], bool]:
    """Its records, and whether its last line was torn."""
    whole = data.rfind(b"\n") + 1
    try:
        found = _DECODER.decode_lines(memoryview(data)[:whole])
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        # A type of a later release, or damage, whose line only this way can tell.
        found = list(_line_by_line(data[:whole], place))
    return found, whole < len(data) or not data


def _line_by_line(data: bytes, place: str) -> Iterator[Any]:
    for number, line in enumerate(data.split(b"\n"), 1):
        record = ledger.decode(line, place, number) if line.strip() else None
        if isinstance(record, ledger.Heartbeat):
            yield Beat(record.step, record.time_s)
        elif record:
            yield record
