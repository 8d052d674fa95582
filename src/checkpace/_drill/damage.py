"""Corrupt the newest checkpoint in a trial's own folder."""

import os
from collections import Counter
from pathlib import Path

from checkpace._drill.launch import Launch
from checkpace._drill.reference import Reference
from checkpace._drill.watching.folder import large

_PLACES, _BYTES = (0.3, 0.5, 0.7), 16


def newest(launch: Launch, reference: Reference) -> tuple[list[str], int]:
    """The files that were damaged, and the step that they hold."""
    trace, folder = launch.trace, launch.folder
    # A file that also has a name outside the folder may be one of the user's own.
    names = Counter(each.stat.st_ino for each in folder.files.values())
    files = {
        each.stat.st_ino: (path, each)
        for path, each in folder.without_logs(trace.steps.last).items()
        if names[each.stat.st_ino] >= each.stat.st_nlink and each.begun >= 0
    }
    if reference.sees_saves:
        last = trace.saves[-1]
        since = max((each.at for each in trace.saves if each.step != last.step), default=0)
        step = reference.saved_step(last)
        saved = {path: each for path, each in files.values() if since < each.begun_at <= last.at}
    else:
        step = max((each.begun for each in large(dict(files.values())).values()), default=-1)
        saved = {path: each for path, each in files.values() if each.begun == step}
    return sorted(os.path.relpath(p, folder.path) for p in large(saved) if _flip(Path(p))), step


def _flip(path: Path) -> bool:
    """As a bad disk does: the size and the times stay."""
    try:
        before = path.stat()
        with path.open("r+b") as file:
            for share in _PLACES:
                file.seek(place := int(before.st_size * share))
                data = file.read(max(min(_BYTES, before.st_size // 10), 1))
                file.seek(place)
                file.write(bytes(byte ^ 0x01 for byte in data))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    except OSError:
        return False
    return True
