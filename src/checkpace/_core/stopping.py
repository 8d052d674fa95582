"""Ctrl-C and its kin, for commands that have processes to end and files to remove."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupted(KeyboardInterrupt):
    """Carries the results so far."""

    def __init__(self, document: object) -> None:
        super().__init__()
        self.document = document


@contextmanager
def stoppable() -> Iterator[None]:
    """The first signal raises KeyboardInterrupt, and no later one disturbs the clearing up."""
    seen = []

    def stop(number: int, frame: FrameType | None) -> None:
        seen.append(number)
        if len(seen) == 1:
            raise KeyboardInterrupt

    with _handling(stop):
        yield


@contextmanager
def undisturbed() -> Iterator[None]:
    """A signal takes effect after the block."""
    seen: list[int] = []
    try:
        with _handling(lambda number, frame: seen.append(number)):
            yield
    finally:
        if seen:
            signal.raise_signal(seen[0])


@contextmanager
def _handling(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    main = threading.current_thread() is threading.main_thread()
    # Under nohup, SIGHUP stays ignored.
    caught = [each for each in _SIGNALS if main and signal.getsignal(each) is not signal.SIG_IGN]
    earlier = {each: signal.signal(each, handler) for each in caught}
    try:
        yield
    finally:
        for each, was in earlier.items():
            signal.signal(each, was or signal.SIG_DFL)
