"""What every location does, and its retries."""

import errno
import os
import random
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
L = TypeVar("L", bound="Location")

_PASSING = {
    errno.EIO,
    errno.ETIMEDOUT,
    errno.EAGAIN,
    errno.EBUSY,
    errno.ENOTCONN,
    errno.ESTALE,  # NFS, after another host has replaced the file.
    errno.ESHUTDOWN,  # Lustre, while an evicted client connects again.
}
_XML_REPLY = re.compile(r"(?s)code: (\d{3}) .*<Code>(.*?)</Code>\s*<Message>(.*?)</")
_THROTTLED = re.compile(r"\b(429|503)\b|SlowDown")
# Not the global generator: a retry must not change the training run's random numbers.
_JITTER = random.SystemRandom()


class Entries(NamedTuple):
    files: dict[str, int]
    """Bytes, by name."""
    folders: list[str]


class UploadLost(Exception):
    """The server has forgotten an upload, so sending one part again would not help."""


class Location(ABC):
    """Names are relative, with slashes. Every failure is an OSError that names its place."""

    write_threads: int
    read_threads = 16

    def __init__(self, url: str, retry_s: float) -> None:
        self.url = url
        self.retry_s = retry_s
        self.retries = self.throttled = 0

    @abstractmethod
    def entries(self, folder: str = "") -> Entries:
        """What is directly in a folder. One that does not exist is empty."""

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def get(self, name: str) -> bytes: ...

    @abstractmethod
    def read(self, name: str, start: int, into: memoryview, *, cached: bool) -> int:
        """The number of bytes read. `into` and `start` are aligned to a page."""

    @abstractmethod
    def put(self, name: str, data: bytes) -> None:
        """The file appears whole or not at all, and is durable on return."""

    @abstractmethod
    def write(self, name: str, data: memoryview) -> None:
        """A large file, which is durable once its folder has been synced too."""

    @abstractmethod
    def duplicate(self, source: str, name: str) -> None:
        """Do as `write` does with the bytes of `source`, without sending them."""

    @abstractmethod
    def version(self, name: str) -> str | None:
        """Return a tag that changes whenever the file does, or None if nothing vouches for that."""

    @abstractmethod
    def delete(self, names: Collection[str]) -> None:
        """Files that are already gone are no error."""

    # An object store has no folders or open files, so these have nothing to do there.

    def done_reading(self) -> None:
        return None

    def make(self, folder: str = "") -> None:
        return None

    def sync(self, folder: str) -> None:
        return None

    def remove_if_empty(self, folder: str) -> None:
        return None

    def would_share(self, source: str, other: str) -> bool:
        """Tell whether damage to a duplicate of `source` would be damage to `other` too."""
        return False

    def is_link(self, folder: str) -> bool:
        return False

    def _code(self, error: Exception) -> int | None:
        """Return the errno that stands for a client's error, or None if it is not about storage."""
        return (error.errno or errno.EIO) if isinstance(error, OSError) else None

    def _retry(self, name: str, action: Callable[[], R]) -> R:
        """Repeat `action` after a passing error, for `retry_s` from the first one."""
        return self._repeat(name, action, self._code)

    def _restart_if_lost(self, name: str, upload: Callable[[], None]) -> None:
        """Begin an upload again only if the server has lost it. It retries its own parts."""
        self._repeat(
            name, upload, lambda error: errno.EIO if isinstance(error, UploadLost) else None
        )

    def _repeat(
        self, name: str, action: Callable[[], R], code_of: Callable[[Exception], int | None]
    ) -> R:
        deadline, pause = None, 0.1
        while True:
            try:
                return action()
            except Exception as error:
                if (code := code_of(error)) is None:
                    raise
                deadline = deadline or time.monotonic() + self.retry_s
                left = deadline - time.monotonic()
                if code not in _PASSING or left <= 0:
                    place = f"{self.url}/{name}".rstrip("/")
                    raise OSError(code, _reason(error, code), place) from error
                self.retries += 1
                if _THROTTLED.search(_reason(error, code)):
                    self.throttled += 1
            time.sleep(min(left, pause * _JITTER.uniform(0.5, 1)))
            pause = min(2 * pause, 10)

    @contextmanager
    def without_retries(self) -> Iterator[None]:
        retry_s, self.retry_s = self.retry_s, 0
        try:
            yield
        finally:
            self.retry_s = retry_s


def retried(method: Callable[Concatenate[L, P], R]) -> Callable[Concatenate[L, P], R]:
    """Repeat the whole call after a passing error, for `retry_s` from the first one."""

    @wraps(method)
    def call(self: L, /, *args: P.args, **kwargs: P.kwargs) -> R:
        name = args[0] if args and isinstance(args[0], str) else ""
        return self._retry(name, lambda: method(self, *args, **kwargs))

    return call


def _reason(error: Exception, code: int) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if code == errno.ENOENT:
        return "No such file or bucket"
    if reply := _XML_REPLY.search(str(error)):
        return f"{reply[1]} {reply[2]}: {reply[3]}"
    # obstore follows its message with a dump of the Rust error.
    return " ".join(str(error).partition("\n\nDebug source")[0].split())[:500] or os.strerror(code)


def described(error: BaseException) -> str:
    """Put an error into words for a message, with no full stop."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}".rstrip(".")
    return f"{type(error).__name__}: {error}".rstrip(".")
