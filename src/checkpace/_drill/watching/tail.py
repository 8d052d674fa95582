"""The new lines of a file that another process is writing."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from checkpace._core.endings import without_colours
from checkpace._core.errors import InputError

_BLOCK_BYTES = 2**20
_LONGEST_BYTES = 2**13
# A progress bar redraws its line after a carriage return.
_BREAK = re.compile(rb"[\r\n]")


class Tail:
    """What the file holds now is skipped, unless it is emptied or replaced later."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._inode = self._offset = 0
        self._partial, self._partial_at = b"", 0.0
        if path.is_file():
            self._inode, self._offset = path.stat().st_ino, path.stat().st_size

    def lines(self, now: float, *, last: bool = False) -> Iterator[tuple[str, float]]:
        """Each with the time when it began. A line is cut at 8 KiB."""
        for block in self._blocks():
            began = self._partial_at if self._partial else now
            *whole, rest = _BREAK.split(self._partial + block)
            self._partial, self._partial_at = rest[:_LONGEST_BYTES], now if whole else began
            yield from ((_text(each), now if n else began) for n, each in enumerate(whole) if each)
        if last and self._partial:
            yield _text(self._partial), self._partial_at
            self._partial = b""

    def _blocks(self) -> Iterator[bytes]:
        try:
            # Opened anew each time, which is when NFS looks for another machine's writes.
            with self.path.open("rb") as file:
                seen = os.fstat(file.fileno())
                if seen.st_ino != self._inode or seen.st_size < self._offset:
                    self._inode, self._offset, self._partial = seen.st_ino, 0, b""
                file.seek(self._offset)
                while self._offset < seen.st_size and (block := file.read(_BLOCK_BYTES)):
                    self._offset += len(block)
                    yield block
        except FileNotFoundError:
            return
        except OSError as error:
            raise InputError(
                f"{self.path}: cannot be read: {error.strerror}. Check --log."
            ) from None


def _text(line: bytes) -> str:
    return without_colours(line[:_LONGEST_BYTES].decode(errors="replace"))
