"""One save, as the Pacer follows it: blocked, then lagging, then paid for."""

import inspect
import math
import subprocess
import threading
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, cast

from checkpace._core.errors import InputError, SaveError


class Saving:
    """What `Pacer.saving` yields. Set `bytes` to have the checkpoint's size in the ledger."""

    def __init__(self, step: int, baseline_s: float | None, *, seen: bool = True) -> None:
        self._seen = seen
        self._step = step
        self.bytes: int | None = None
        self._began = self._resumed = perf_counter()
        self._durable: float | None = None
        self._error: BaseException | None = None
        self._result: Any = None
        self._wait: Callable[[], Any] | None = None
        self._thread: threading.Thread | None = None
        self._baseline_s = baseline_s
        self._slowdown_s = 0.0

    def durable_when(self, future: Any) -> None:
        """For an asynchronous save: a future, or a function that returns once it is durable.

        It is waited for on another thread, and its error is raised in the loop.
        """
        self._wait = waiter(future, "durable_when was given")

    @property
    def _blocked_s(self) -> float:
        return self._resumed - self._began

    @property
    def _lag_s(self) -> float:
        return (self._durable or self._resumed) - self._resumed

    def _resume(self, ended: Callable[["Saving"], None]) -> None:
        self._resumed = perf_counter()
        if not (wait := self._wait):
            self._durable = self._resumed
            return ended(self)

        def follow() -> None:
            try:
                self._result = wait()
                self.bytes = self.bytes or self._told("bytes")
                self._durable = perf_counter()
            except BaseException as error:
                self._error = error
            ended(self)

        self._thread = threading.Thread(target=follow, name="checkpace-durable", daemon=True)
        return self._thread.start()

    def _told(self, name: str) -> int | None:
        """What a Store's result says, and another's may not."""
        value = getattr(self._result, name, None)
        return value if isinstance(value, int) else None

    def _join(self) -> None:
        if self._thread:
            self._thread.join()

    def _count(self, step_s: float) -> None:
        if self._baseline_s is not None:
            self._slowdown_s += step_s - self._baseline_s

    @property
    def _added_s(self) -> float:
        # A save cannot cost the steps more than it lasted. The rest was an evaluation, or a pause.
        most_s = self._blocked_s + self._lag_s if self._seen else math.inf
        return self._blocked_s + min(max(self._slowdown_s, 0), most_s)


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
