"""Write the ledger from a thread of its own. Nothing here can stop or slow training."""

import os
import threading
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime

import msgspec

from checkpace._core import ledger
from checkpace._core.findings import Finding, FindingLog
from checkpace._core.ledger import Record
from checkpace._core.locations.base import Location, described
from checkpace._core.locations.folder import Folder

_MOST_WAITING = 100_000
_CLOSE_WITHIN_S = 10
_RETRY_S = 5


class Writer:
    def __init__(self, location: Location | None, rank: int, findings: FindingLog) -> None:
        self._location, self._rank, self._findings = location, rank, findings
        self._name = f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}-{os.urandom(4).hex()}-r{rank}"
        self._waiting: deque[Record] = deque(maxlen=_MOST_WAITING)
        self.is_kept = bool(location) and rank == 0
        self._segment, self._written = 0, bytearray()
        self._work, self._closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="checkpace-ledger", daemon=True)
        if location:
            self._thread.start()

    def add(self, record: Record) -> None:
        """On rank 0. The others would only repeat it."""
        if self.is_kept:
            self.add_own(record)

    def add_own(self, record: Record) -> None:
        if self._location:
            self._waiting.append(record)
            self._work.set()

    def close(self) -> None:
        self._closed.set()
        self._work.set()
        if self._location:
            self._thread.join(_CLOSE_WITHIN_S)

    def delete(self) -> None:
        """Take back all that this writer wrote, once it is closed."""
        if self._location:
            with suppress(OSError):
                self._location.delete([self._file(n) for n in range(self._segment + 1)])

    def _file(self, segment: int) -> str:
        return f"{self._name}-{segment:06d}.jsonl"

    def _run(self) -> None:
        lines: deque[bytes] = deque(maxlen=_MOST_WAITING)
        while True:
            self._work.wait(_RETRY_S if lines else None)
            self._work.clear()
            last = self._closed.is_set()
            while self._waiting:
                lines.append(_line(self._waiting.popleft()))
            try:
                while lines:
                    self._write(lines)
            except OSError as error:
                self._report(error)
                self._closed.wait(_RETRY_S)
            if last:
                return
            if not isinstance(self._location, Folder):
                # GCS takes one write a second to an object.
                self._closed.wait(1)

    def _write(self, lines: deque[bytes]) -> None:
        """As many as fit the segment. An object cannot grow, so it is sent again, longer."""
        location = self._location
        assert location
        limit = 2**22 if isinstance(location, Folder) else 2**18
        if len(self._written) >= limit:
            self._next_segment()
        new = bytearray(b"" if self._written else _line(ledger.Ledger(ledger.VERSION, self._rank)))
        taken = 0
        for line in lines:
            new += line
            taken += 1
            if len(self._written) + len(new) >= limit:
                break
        name = self._file(self._segment)
        if isinstance(location, Folder):
            self._append(location, name, new)
        else:
            location.put(name, bytes(self._written + new))
        self._written += new
        for _ in range(taken):
            lines.popleft()

    def _append(self, folder: Folder, name: str, new: bytearray) -> None:
        folder.make()
        if not (folder.path / name).exists():
            # New, or deleted under us: either way it begins at its first line.
            new = self._written + new
        elif (folder.path / name).stat().st_size > len(self._written):
            # What a failed write left would run into the next line.
            os.truncate(folder.path / name, len(self._written))
        with (folder.path / name).open("ab") as file:
            file.write(new)
            file.flush()
            os.fsync(file.fileno())

    def _next_segment(self) -> None:
        self._segment += 1
        self._written = bytearray()

    def _report(self, error: OSError) -> None:
        self._findings.once(
            Finding(
                code="ledger_failed",
                message=f"The ledger cannot be written ({described(error)}). Training and saves go "
                "on, and its records wait in memory. Check that location.",
            )
        )


def _line(record: Record) -> bytes:
    try:
        return msgspec.json.encode(record, enc_hook=int) + b"\n"
    except (ValueError, TypeError) as error:
        return _line(ledger.Warned(code="record_lost", message=ascii((record, error))[:2000]))
