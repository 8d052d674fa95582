"""A folder on a local or shared file system."""

import errno
import fcntl
import os
import threading
from collections.abc import Callable, Collection
from contextlib import closing, suppress
from pathlib import Path

from checkpace._core.files import replacing, reserve, sync_folder
from checkpace._core.locations.base import Entries, Location, retried

PAGE = 4096
_DIRECT = getattr(os, "O_DIRECT", 0)
_CALL_BYTES = 16 * 2**20


class Folder(Location):
    write_threads = 8

    def __init__(self, path: Path, retry_s: float) -> None:
        # Resolved now, since a training script may change its working folder.
        self.path = path.expanduser().resolve()
        super().__init__(str(self.path), retry_s)
        self._reading: dict[int, _File] = {}
        """The file that each thread read last."""

    @retried
    def entries(self, folder: str = "") -> Entries:
        found = Entries({}, [])
        with suppress(FileNotFoundError), os.scandir(self.path / folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if entry.is_dir():
                        found.folders.append(entry.name)
                    elif entry.is_file():
                        found.files[entry.name] = entry.stat().st_size
        return found

    @retried
    def size(self, name: str) -> int:
        return (self.path / name).stat().st_size

    @retried
    def get(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    @retried
    def read(self, name: str, start: int, into: memoryview, *, cached: bool) -> int:
        # Opening for each block is a round trip on a shared file system, and slow on any.
        thread = threading.get_ident()
        file = self._reading.pop(thread, None)
        if file and file.opened_for != (name, cached):
            file.close()
            file = None
        file = file or _File(self.path, name, os.O_RDONLY, cached=cached)
        try:
            size = file.transfer(into, lambda part, at: os.preadv(file.fd, [part], start + at))
        except OSError:
            file.close()
            raise
        self._reading[thread] = file
        return size

    def done_reading(self) -> None:
        while self._reading:
            self._reading.popitem()[1].close()

    @retried
    def put(self, name: str, data: bytes) -> None:
        with replacing(self.path / name) as file:
            file.write(data)

    @retried
    def write(self, name: str, data: memoryview) -> None:
        # A retry writes everything again: after a failed fsync, the next one proves nothing.
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        with closing(_File(self.path, name, flags, cached=False)) as file:
            if len(data) > _CALL_BYTES:
                reserve(file.fd, len(data))
            written = file.transfer(data, lambda part, at: os.pwrite(file.fd, part, at))
            if written < len(data):
                raise OSError(errno.EIO, "The file system took only part of the file")
            os.fsync(file.fd)

    @retried
    def delete(self, names: Collection[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    @retried
    def make(self, folder: str = "") -> None:
        path = self.path / folder
        new = [each for each in (path, *path.parents) if not each.exists()]
        path.mkdir(parents=True, exist_ok=True)
        for each in new:
            sync_folder(each.parent)

    @retried
    def sync(self, folder: str) -> None:
        sync_folder(self.path / folder)

    def remove_if_empty(self, folder: str) -> None:
        with suppress(OSError):
            (self.path / folder).rmdir()

    def is_link(self, folder: str) -> bool:
        return (self.path / folder).is_symlink()


class _File:
    """Whole pages go around the page cache where that is allowed, and the rest through it."""

    def __init__(self, folder: Path, name: str, flags: int, *, cached: bool) -> None:
        self.fd = os.open(folder / name, flags, 0o666)
        self.opened_for = (name, cached)
        self._may_be_direct, self._direct = not cached, False

    def close(self) -> None:
        os.close(self.fd)

    def transfer(self, data: memoryview, move: Callable[[memoryview, int], int]) -> int:
        done = 0
        while left := min(len(data) - done, _CALL_BYTES):
            direct = self._may_be_direct and left >= PAGE
            try:
                if direct != self._direct:
                    fcntl.fcntl(self.fd, fcntl.F_SETFL, _DIRECT * direct)
                    self._direct = direct
                moved = move(data[done : done + left - direct * (left % PAGE)], done)
            except OSError as error:
                if not direct or error.errno != errno.EINVAL:
                    raise
                self._may_be_direct = False
                continue
            if not moved:
                break
            done += moved
        return done
