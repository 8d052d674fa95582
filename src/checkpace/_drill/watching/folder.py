"""Follow the files that a script writes in `{dir}`, by comparing one scan with the next.

The hard part is to tell four things apart with little more than `stat`: a new file, a file that was
renamed, a log that is appended to, and a checkpoint that is overwritten in place.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from checkpace._core.errors import InputError

_MAX_FILES = 200_000
_END_BYTES = 256
_MIN_REWRITES = 3
"""Inodes are used again, so two renames between two scans can pass for one rewrite."""

Scan = dict[str, os.stat_result]


@dataclass
class WatchedFile:
    """A file's history. Each step in it is the last that the script had shown at the time."""

    stat: os.stat_result
    created_step: int
    changed_step: int
    begun_step: int
    """With `begun_at`, it says when the present content was begun."""
    begun_at: float
    rewrites: int = 0
    """How often it was overwritten in place."""
    last_bytes: bytes | None = None
    """They are read once the file has been at rest for a step."""

    @property
    def size(self) -> int:
        return self.stat.st_size

    @property
    def is_from_this_launch(self) -> bool:
        return self.begun_at > 0

    def is_log(self, last_step: int) -> bool:
        """Tell whether it kept growing for over half of a run that reached `last_step`."""
        return not self.rewrites and self.changed_step - max(self.created_step, 0) > last_step / 2


class FolderWatcher:
    """Keeps the history of every file under a folder, by path."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files: dict[str, WatchedFile] = {}
        self.changed_at_steps: dict[str, set[int]] = defaultdict(set)
        self._replaced: set[str] = set()
        """The paths that another file has taken over, as a safe save's rename does."""
        self.update(self.scan(), now=0, shown=-1)

    def scan(self) -> Scan:
        """List the files as they are now."""
        found = {}
        for entry in _walk(str(self.path)):
            with suppress(OSError):
                found[entry.path] = entry.stat(follow_symlinks=False)
            if len(found) > _MAX_FILES:
                raise InputError(
                    f"The script put over {_MAX_FILES:,} files in {{dir}}, which is the limit. "
                    "Keep only its checkpoints there."
                )
        return found

    def update(self, scan: Scan, now: float, shown: int) -> list[str]:
        """Take in a scan, and return the files begun since the last. A rename begins none."""
        by_inode = {file.stat.st_ino: file for file in self.files.values()}
        begun, files = [], {}
        for path, stat in scan.items():
            file = self.files.get(path)
            if file and file.stat.st_ino != stat.st_ino:
                self._replaced.add(path)
                file = None
            if file is None:
                file = by_inode.get(stat.st_ino)
                if file is None or not _was_renamed(file, stat, shown):
                    file = WatchedFile(stat, shown, shown, shown, now)
                    begun.append(path)
            elif shown != file.changed_step and _was_rewritten(path, file, stat):
                file.rewrites += 1
                file.begun_step, file.begun_at = shown, now
                begun.append(path)

            if _differ(stat, file.stat):
                file.stat, file.changed_step, file.last_bytes = stat, shown, None
            elif file.last_bytes is None and file.changed_step != shown:
                file.last_bytes = _bytes_before(path, file.size)
            if file.changed_step == shown:
                self.changed_at_steps[path].add(shown)
            files[path] = file
        self.files = files
        return begun

    def without_logs(self, last_step: int) -> dict[str, WatchedFile]:
        return {path: file for path, file in self.files.items() if not file.is_log(last_step)}

    def overwritten(self, last_step: int) -> list[str]:
        """List the files that were overwritten in place again and again, over much of the run."""
        return [
            path
            for path, file in self.files.items()
            if file.rewrites >= _MIN_REWRITES
            and file.begun_step - file.created_step >= last_step / 4
            and path not in self._replaced
        ]

    def overwritten_only_copy(self, last_step: int) -> str | None:
        """Name the largest file, if it is overwritten and no other of its size could stand in."""
        sizes = {path: file.size for path, file in self.without_logs(last_step).items()}
        if not sizes:
            return None
        largest, *others = sorted(sizes, key=sizes.__getitem__, reverse=True)
        has_spare = any(sizes[path] > 0.9 * sizes[largest] for path in others)
        if has_spare or largest not in self.overwritten(last_step):
            return None
        return os.path.relpath(largest, self.path)


def large_files(files: dict[str, WatchedFile]) -> dict[str, WatchedFile]:
    """Keep the files that hold a checkpoint's bulk: those of at least half the largest size."""
    largest = max((file.size for file in files.values()), default=0)
    return {path: file for path, file in files.items() if 0 < largest <= 2 * file.size}


def _differ(one: os.stat_result, other: os.stat_result) -> bool:
    return (one.st_size, one.st_mtime_ns) != (other.st_size, other.st_mtime_ns)


def _was_renamed(file: WatchedFile, stat: os.stat_result, shown: int) -> bool:
    """Tell a known file under a new name from a new file that got a deleted one's inode."""
    was_being_written = stat.st_size >= file.size and file.changed_step >= shown - 1
    return was_being_written or not _differ(stat, file.stat)


def _was_rewritten(path: str, file: WatchedFile, stat: os.stat_result) -> bool:
    """Tell an overwrite from an append."""
    if stat.st_size <= file.size:
        return _differ(stat, file.stat)
    # A checkpoint can grow as a log does, but only a log keeps the bytes that it ended with.
    if not file.last_bytes:
        return False
    return _bytes_before(path, file.size) not in (file.last_bytes, b"")


def _bytes_before(path: str, end: int) -> bytes:
    """Read the bytes just before the offset `end`. A file that has gone gives none."""
    try:
        with Path(path).open("rb", buffering=0) as file:
            return os.pread(file.fileno(), min(end, _END_BYTES), max(end - _END_BYTES, 0))
    except OSError:
        return b""


def _walk(root: str) -> Iterator[os.DirEntry[str]]:
    """Yield every file under `root`. No link is followed, so nothing outside it is seen."""
    folders = [root]
    while folders:
        with suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                elif entry.is_file(follow_symlinks=False):
                    yield entry
