"""Make this host ask a shared file system's server, and not its own cache.

NFS remembers for up to a minute that a name was missing, which file a name stood for, and how
large that file was. So do most FUSE mounts. Nothing here changes the disk or waits for a cache to
expire, so it all works on a read-only mount. On a local disk it takes microseconds.
"""

import ctypes
import errno
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

R = TypeVar("R")

_statx = getattr(ctypes.CDLL(None, use_errno=True), "statx", None)
_AT_FDCWD = -100
_AT_STATX_FORCE_SYNC = 0x2000
_STATX_SIZE = 0x200
_STATX_STRUCT_BYTES = 256
_MAY_BE_CACHED = {errno.ENOENT, errno.ESTALE, errno.ENOTDIR, errno.EISDIR}


def call_fresh(action: Callable[[Path], R], path: Path) -> R:
    """Call `action` on the file that the server has at `path` now.

    A FileNotFoundError from here means that the server has no such file either.
    """
    revalidate(path)
    try:
        return action(path)
    except OSError as error:
        if error.errno not in _MAY_BE_CACHED:
            raise
    # Any folder above may be the stale one. Each costs a round trip, so they waited until now.
    revalidate_from_root(path)
    try:
        return action(path)
    except FileNotFoundError:
        _raise_if_hidden(path)
        raise


def revalidate(path: Path) -> None:
    """Renew what is cached about the last name of `path`. It need not exist."""
    # NFS trusts a name, present or missing, until it sees that the folder has changed: nfs(5).
    _fetch_attributes(path.parent)
    # FUSE trusts a name until a timer runs out, unless someone is about to create that name.
    # This link is never made, as its source is a folder and on another file system.
    with suppress(OSError):
        os.link("/proc", path)
    _fetch_attributes(path)


def revalidate_from_root(path: Path) -> None:
    """Renew every name on the way to `path`, and on the way to where its links lead."""
    _revalidate_each_name(path)
    if (target := Path(os.path.realpath(path))) != path:
        _revalidate_each_name(target)


def _revalidate_each_name(path: Path) -> None:
    for step in (*reversed(path.parents), path):
        revalidate(step)


def _fetch_attributes(path: Path) -> None:
    """Put the server's size and times in the cache. The caller's next call meets any error."""
    if _statx:
        unread = ctypes.create_string_buffer(_STATX_STRUCT_BYTES)
        failed = _statx(_AT_FDCWD, os.fsencode(path), _AT_STATX_FORCE_SYNC, _STATX_SIZE, unread)
        # An old kernel lacks the call, and an old container runtime forbids it.
        if not failed or ctypes.get_errno() not in (errno.ENOSYS, errno.EPERM, errno.EINVAL):
            return
    # NFS also asks its server whenever a file is opened.
    with suppress(OSError):
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))


def _raise_if_hidden(path: Path) -> None:
    """Raise ESTALE, which is retried, if a folder lists a name that still cannot be looked up.

    That is a cache which nothing here could clear, such as FUSE's before Linux 5.11.
    """
    missing = next((p for p in (*reversed(path.parents), path) if not os.path.lexists(p)), None)
    if missing is None or not _is_listed(missing):
        return
    # Another host may have made the file, or removed it, between any two of these calls.
    revalidate(missing)
    if not os.path.lexists(missing) and _is_listed(missing):
        raise OSError(errno.ESTALE, "Its folder lists it, but this host has it cached as missing")


def _is_listed(path: Path) -> bool:
    try:
        return path.name in os.listdir(path.parent)  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return False
