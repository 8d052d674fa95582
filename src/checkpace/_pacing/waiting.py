"""Wait for an asynchronous save, whichever library began it."""

import inspect
import subprocess
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from checkpace._core.errors import InputError, SaveError


def waiter(future: Any, source: str) -> Callable[[], Any]:
    """A function that returns when the save has ended, and raises its error."""
    # DCP returns a pair of futures when it is given a stager.
    future = getattr(future, "upload_completion", future)
    if isinstance(future, subprocess.Popen):
        future = partial(_succeed, future)
    # The ones that raise a save's error come first.
    names = ("result", "get", "wait_until_finished", "wait", "__call__")
    wait = next((getattr(future, name) for name in names if hasattr(future, name)), None)
    if not callable(wait) or inspect.iscoroutinefunction(future) or isinstance(future, dict):
        raise InputError(
            f"{source} {future!r:.60}. Give a future, or a function that returns once the save "
            "is durable."
        )
    return cast(Callable[[], Any], wait)


def _succeed(process: "subprocess.Popen[Any]") -> None:
    if status := process.wait():
        raise SaveError(f"The process that was saving ended with status {status}. See its output.")
