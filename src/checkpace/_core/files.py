"""Write files that are whole or absent whenever the power fails, and drop them from the cache."""

import ctypes
import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from checkpace._core.errors import InputError

DRAFT_PATTERN = r"\.checkpace-[0-9a-f]{16}"
# posix_fallocate would write every block itself where the file system cannot reserve them.
_fallocate = getattr(ctypes.CDLL(None), "fallocate64", None)


@contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `target` once it is written and synced."""
    draft = target.with_name(f".checkpace-{os.urandom(8).hex()}")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    sync_folder(target.parent)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Write a file that the user named, and turn a failure into an InputError."""
    try:
        if Path(path).exists() and not Path(path).is_file():
            # Renaming onto a pipe or a device would replace it.
            Path(path).write_text(text, encoding="utf-8")
        else:
            with replacing(Path(path).resolve()) as file:
                file.write(text.encode())
    except OSError as error:
        raise InputError(
            f"{path}: cannot be written: {error.strerror}. Choose another file."
        ) from None


def check_output(output: str, inputs: Iterable[str], flag: str) -> None:
    """Refuse an output that cannot be written, or that is an input, before any work is done."""
    path = Path(output)
    must_be_writable = path if path.exists() else path.resolve().parent
    if path.is_dir() or not os.access(must_be_writable, os.W_OK):
        raise InputError(f"{output}: cannot be written. Choose a file in a folder that exists.")
    if path.exists() and any(Path(name).exists() and path.samefile(name) for name in inputs):
        raise InputError(f"{flag} {output} would overwrite an input. Choose another file.")


def reserve(descriptor: int, size: int) -> None:
    """Allocate a file's space, which makes its writes faster. They will meet any error."""
    if _fallocate:
        _fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))


def sync_tree(folder: Path) -> None:
    """Sync every file and folder in a tree that another library wrote."""
    for path in (*folder.rglob("*"), folder):
        if path.is_file() or path.is_dir():
            sync_folder(path)


def sync_folder(folder: Path) -> None:
    """Make the names in a folder durable. Syncing a file does not sync its name."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems have no such call, as their server commits each name.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def real_files(path: Path) -> list[Path]:
    """List a tree's files with links followed, since a model hub's cache is made of links."""
    return [entry.resolve() for entry in (path, *path.rglob("*")) if entry.is_file()]


def evict_from_page_cache(path: Path) -> None:
    """Drop a tree from this node's page cache. Pages that are dirty or mapped would stay."""
    for real in real_files(path):
        with suppress(OSError, AttributeError), real.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
