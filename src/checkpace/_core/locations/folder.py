"""A folder on a local or shared file system."""

import errno
import fcntl
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from checkpace._core.files import replacing, sync_folder
from checkpace._core.locations.base import Entries, Location, retried

PAGE = 4096
_DIRECT = getattr(os, "O_DIRECT", 0)
_WRITE_BYTES = 16 * 2**20


class Folder(Location):
    write_threads = 8
    read_threads = 8

    def __init__(self, path: Path, retry_s: float) -> None:
        # Resolved now, since a training script may change its working folder.
        self.path = path.expanduser().resolve()
        super().__init__(str(self.path), retry_s)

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
        with (self.path / name).open("rb", buffering=0) as file:
            return _transfer(
                file.fileno(),
                len(into),
                lambda done, end: os.preadv(file.fileno(), [into[done:end]], start + done),
                direct=not cached,
            )

    @retried
    def put(self, name: str, data: bytes) -> None:
        with replacing(self.path / name) as file:
            file.write(data)

    @retried
    def write(self, name: str, data: memoryview) -> None:
        # A retry writes everything again: after a failed fsync, the next one proves nothing.
        with (self.path / name).open("wb", buffering=0) as file:
            written = _transfer(
                file.fileno(),
                len(data),
                lambda done, end: file.write(data[done : min(end, done + _WRITE_BYTES)]),
                direct=True,
            )
            if written < len(data):
                raise OSError(errno.EIO, "The file system took only part of the file")
            os.fsync(file.fileno())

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


def _transfer(descriptor: int, size: int, move: Callable[[int, int], int], *, direct: bool) -> int:
    """Whole pages go around the page cache where that is allowed, and the rest through it."""
    done = 0

    def move_until(end: int) -> None:
        nonlocal done
        while done < end and (moved := move(done, end)):
            done += moved

    if direct and size >= PAGE:
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, _DIRECT)
            move_until(size - size % PAGE)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
    move_until(size)
    return done
