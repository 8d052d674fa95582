"""Signals as notices: the training process notes them, and its loaders' workers outlive them."""

import os
import signal
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from checkpace._core.errors import InputError, quote

Signal = str | int
SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


def read_signals(given: Signal | Iterable[Signal] | None) -> tuple[signal.Signals, ...]:
    found = []
    for each in [given] if isinstance(given, str | int) else given or ():
        try:
            name = f"SIG{str(each).strip().upper().removeprefix('SIG')}"
            found.append(signal.Signals[name] if isinstance(each, str) else signal.Signals(each))
        except (KeyError, ValueError):
            raise InputError(f"{quote(each)} is not a signal. Name one, like 'TERM'.") from None
        if found[-1] in (signal.SIGKILL, signal.SIGSTOP):
            raise InputError(f"{found[-1].name} cannot be caught. Choose another, like 'TERM'.")
    return tuple(dict.fromkeys(found))


def can_handle() -> bool:
    return threading.current_thread() is threading.main_thread()


class Handlers:
    def __init__(self, signals: Iterable[signal.Signals], notify: Callable[[str], None]) -> None:
        self._notify = notify
        self._process = os.getpid()
        self._received: set[int] = set()
        self._passed: set[int] = set()
        self._earlier: dict[int, Any] = {each: signal.signal(each, self._note) for each in signals}

    def pass_on(self) -> None:
        """Run each handler that was there before ours, once, if its signal came."""
        for number in sorted(self._received - self._passed):
            self._passed.add(number)
            earlier = self._earlier[number]
            if callable(earlier) and earlier is not signal.default_int_handler:
                earlier(number, None)

    def remove(self, *, exiting: bool) -> None:
        """If the process is about to exit, a repeated signal must not change its status."""
        for number, earlier in self._earlier.items():
            if can_handle() and signal.getsignal(number) == self._note and not exiting:
                signal.signal(number, signal.SIG_DFL if earlier is None else earlier)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:
            # A forked child: a pool of processes ends its own this way.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self._received.add(number)
        self._notify(signal.Signals(number).name)
