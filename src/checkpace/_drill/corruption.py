"""Flip bits in a trial's newest checkpoint, as a bad disk would."""

import os
from collections import Counter
from pathlib import Path

from checkpace._drill.reference import Reference
from checkpace._drill.watching.folder import FolderWatcher, WatchedFile, large_files
from checkpace._drill.watching.trace import LaunchTrace

_POSITIONS = (0.3, 0.5, 0.7)
"""These shares of a file's length miss its header and its index, whose damage is easy to see."""
_BYTES_AT_EACH = 16


def corrupt_newest_checkpoint(
    folder: FolderWatcher, trace: LaunchTrace, reference: Reference
) -> tuple[list[str], int]:
    """Damage the checkpoint's large files, and return their names and the step that they hold."""
    files = _own_files(folder, trace.steps.last)
    if reference.sees_saves:
        last = trace.saves[-1]
        since = max((save.at for save in trace.saves if save.step != last.step), default=0)
        step = reference.step_of(last)
        newest = {path: file for path, file in files.items() if since < file.begun_at <= last.at}
    else:
        step = max((file.begun_step for file in large_files(files).values()), default=-1)
        newest = {path: file for path, file in files.items() if file.begun_step == step}
    damaged = [path for path in large_files(newest) if _flip_bits(Path(path))]
    return sorted(os.path.relpath(path, folder.path) for path in damaged), step


def _own_files(folder: FolderWatcher, last_step: int) -> dict[str, WatchedFile]:
    """Find the files that were written during training, and that are safe to damage."""
    links_inside = Counter(file.stat.st_ino for file in folder.files.values())
    # Keyed by inode, since flipping the same bits through a second link would restore them.
    by_inode = {}
    for path, file in folder.without_logs(last_step).items():
        # A file that also has a name outside the folder may be one of the user's own.
        is_linked_outside = links_inside[file.stat.st_ino] < file.stat.st_nlink
        if file.begun_step >= 0 and not is_linked_outside:
            by_inode[file.stat.st_ino] = (path, file)
    return dict(by_inode.values())


def _flip_bits(path: Path) -> bool:
    """Change a few bytes, but not the file's size or times. Return False if that failed."""
    try:
        before = path.stat()
        count = max(min(_BYTES_AT_EACH, before.st_size // 10), 1)
        with path.open("r+b") as file:
            for share in _POSITIONS:
                offset = int(before.st_size * share)
                file.seek(offset)
                data = file.read(count)
                file.seek(offset)
                file.write(bytes(byte ^ 0x01 for byte in data))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    except OSError:
        return False
    return True
