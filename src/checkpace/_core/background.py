"""One thread that runs saves in order, and finishes them before the program exits."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

_UNFINISHED: set[Future[None]] = set()

# Thread pools refuse new work once their own hook has run, and that is before atexit's. These
# hooks run last first, so ours, registered after theirs, lets an unawaited save finish.
threading._register_atexit(lambda: wait(list(_UNFINISHED)))  # type: ignore[attr-defined]
# A forked loader worker would wait at its exit for a thread that it does not have.
os.register_at_fork(after_in_child=_UNFINISHED.clear)


class Background:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="checkpace")
        self._last: Future[None] | None = None

    def start(self, work: Callable[[], None]) -> None:
        self._last = self._pool.submit(work)
        _UNFINISHED.add(self._last)
        self._last.add_done_callback(_UNFINISHED.discard)

    def wait(self) -> None:
        if self._last:
            self._last.result()

    def close(self) -> None:
        self._pool.shutdown()
