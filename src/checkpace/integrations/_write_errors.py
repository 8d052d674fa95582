"""Recognise a failure of storage in the errors that a framework's save raises."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_SYSTEM_ERROR = re.compile(r"\(os error (\d+)\)")
"""This is how safetensors reports one."""
_CUT_SHORT = re.compile(r"unexpected pos|failed writing file|file write failed")
_NOT_OPENED = re.compile(r"open file failed|cannot be opened|Parent directory .* does not exist")


def storage_error_in(error: BaseException) -> OSError | None:
    """Find or rebuild the OSError behind a failed save, or return None if it had another cause."""
    if isinstance(error, OSError):
        return error
    # DCP gathers each rank's error with its traceback.
    inner = [failure for failure, _ in getattr(error, "failures", {}).values()]
    for cause in filter(None, (*inner, error.__cause__, error.__context__)):
        if found := storage_error_in(cause):
            return found
    text = " ".join(str(error).split())[:300]
    if match := _SYSTEM_ERROR.search(text):
        code = int(match[1])
    elif _CUT_SHORT.search(text):
        # torch.save does not say why, and a full disk is the usual reason.
        code = errno.ENOSPC
    elif _NOT_OPENED.search(text):
        code = errno.EIO
    else:
        return None
    return OSError(code, f"{os.strerror(code)} ({text})")


@contextmanager
def errors_deferred(owner: object, method: str) -> Iterator[None]:
    """Hold back a method's failure of storage until the block ends.

    The rank that failed then still reaches the barrier at which the framework's other ranks wait.
    """
    original, was_own = getattr(owner, method), method in vars(owner)
    failures: list[OSError] = []

    def call(*args: Any, **kwargs: Any) -> None:
        try:
            original(*args, **kwargs)
        except Exception as error:
            if not (failure := storage_error_in(error)):
                raise
            failures.append(failure)

    vars(owner)[method] = call
    try:
        yield
    finally:
        if was_own:
            vars(owner)[method] = original
        else:
            del vars(owner)[method]
    if failures:
        raise failures[0]
