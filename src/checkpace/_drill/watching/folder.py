"""The files that a script writes in its scratch folder, as they change."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from checkpace._core.errors import InputError

MOST_FILES = 200_000
_END_BYTES = 256
_SURE_AFTER = 3
"""Two renames between two looks can pass for one rewrite, as an inode is used again."""


@dataclass
class File:
    stat: os.stat_result
    born: int
    """The step shown when it appeared. The next is a step as well."""
    changed: int
    rewrites: int = 0
    """In place."""
    begun_at: float = 0.0
    begun: int = -1
    """With `begun_at`, when its present content was begun."""
    end: bytes | None = None
    """Its last bytes, once it has been at rest for a step."""

    @property
    def size(self) -> int:
        return self.stat.st_size


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.files: dict[str, File] = {}
        self._replaced: set[str] = set()
        self.changes: dict[str, set[int]] = defaultdict(set)
        """The steps at which each path changed."""
        self.take(self.look(), 0, -1)

    def look(self) -> dict[str, os.stat_result]:
        found = {}
        for entry in _walk(str(self.path)):
            with suppress(OSError):
                found[entry.path] = entry.stat(follow_symlinks=False)
            if len(found) > MOST_FILES:
                raise InputError(
                    f"The script put over {MOST_FILES:,} files in {{dir}}, which is the limit. "
                    "Keep only its checkpoints there."
                )
        return found

    def take(self, found: dict[str, os.stat_result], now: float, shown: int) -> list[str]:
        """The files that were begun since the last look. A rename or an append begins none."""
        moved = {each.stat.st_ino: each for each in self.files.values()}
        begun, files = [], {}
        for path, stat in found.items():
            file = self.files.get(path)
            if file and file.stat.st_ino != stat.st_ino:
                self._replaced.add(path)
                file = None
            if file is None:
                file = moved.get(stat.st_ino)
                if file is None or not _is_moved(file, stat, shown):
                    file = File(stat, shown, shown, 0, now, shown)
                    begun.append(path)
            elif shown != file.changed and _is_rewritten(path, file, stat):
                file.rewrites, file.begun, file.begun_at = file.rewrites + 1, shown, now
                begun.append(path)
            if _differs(stat, file.stat):
                file.stat, file.changed, file.end = stat, shown, None
            elif file.end is None and file.changed != shown:
                file.end = _bytes_before(path, file.size)
            if file.changed == shown:
                self.changes[path].add(shown)
            files[path] = file
        self.files = files
        return begun

    def without_logs(self, last_step: int) -> dict[str, File]:
        return {path: each for path, each in self.files.items() if not _is_log(each, last_step)}

    def overwritten(self, last_step: int) -> list[str]:
        """The files that were written again and again in place."""
        return [
            path
            for path, each in self.files.items()
            if each.rewrites >= _SURE_AFTER
            and each.begun - each.born >= last_step / 4
            and path not in self._replaced
        ]

    def only_copy(self, last_step: int) -> str | None:
        """The largest file, if it is overwritten and no other of its size could stand in."""
        files = sorted(self.without_logs(last_step).items(), key=lambda each: -each[1].size)
        spare = len(files) > 1 and files[1][1].size > 0.9 * files[0][1].size
        exposed = files and not spare and files[0][0] in self.overwritten(last_step)
        return os.path.relpath(files[0][0], self.path) if exposed else None


def large(files: dict[str, File]) -> dict[str, File]:
    """A checkpoint's bulk: the files of at least half the largest size."""
    largest = max((each.size for each in files.values()), default=0)
    return {path: each for path, each in files.items() if 2 * each.size >= largest > 0}


def _differs(one: os.stat_result, other: os.stat_result) -> bool:
    return (one.st_size, one.st_mtime_ns) != (other.st_size, other.st_mtime_ns)


def _is_rewritten(path: str, file: File, stat: os.stat_result) -> bool:
    """A checkpoint can grow as a log does, but only a log keeps what it ended with."""
    if stat.st_size <= file.size:
        return _differs(stat, file.stat)
    return bool(file.end) and _bytes_before(path, file.size) not in (file.end, b"")


def _bytes_before(path: str, end: int) -> bytes:
    with suppress(OSError), Path(path).open("rb", buffering=0) as file:
        return os.pread(file.fileno(), min(end, _END_BYTES), max(end - _END_BYTES, 0))
    return b""


def _is_moved(file: File, stat: os.stat_result, shown: int) -> bool:
    """Or else a new file has the number of one that was deleted."""
    being_written = stat.st_size >= file.size and file.changed >= shown - 1
    return being_written or not _differs(stat, file.stat)


def _is_log(file: File, last_step: int) -> bool:
    return not file.rewrites and file.changed - max(file.born, 0) > last_step / 2


def _walk(root: str) -> Iterator[os.DirEntry[str]]:
    """No link is followed, so nothing outside the folder is seen."""
    folders = [root]
    while folders:
        with suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                elif entry.is_file(follow_symlinks=False):
                    yield entry
