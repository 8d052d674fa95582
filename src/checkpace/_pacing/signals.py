"""Read the signals that a user names, and handle them as notices."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from checkpace._core.errors import InputError, quote

Signal = str | int
SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


def read_signals(given: Signal | Iterable[Signal] | None) -> tuple[signal.Signals, ...]:
    """Read one signal or several, by name or number, and drop the repeats."""
    if isinstance(given, str | int):
        given = [given]
    return tuple(dict.fromkeys(map(_read_signal, given or ())))


def _read_signal(given: Signal) -> signal.Signals:
    try:
        if isinstance(given, str):
            found = signal.Signals[f"SIG{given.strip().upper().removeprefix('SIG')}"]
        else:
            found = signal.Signals(given)
    except (KeyError, ValueError):
        raise InputError(f"{quote(given)} is not a signal. Name one, like 'TERM'.") from None
    if found in (signal.SIGKILL, signal.SIGSTOP):
        raise InputError(f"{found.name} cannot be caught. Choose another, like 'TERM'.")
    return found


def can_handle() -> bool:
    """Tell whether this thread may set a signal's handler. Only the main one may."""
    return threading.current_thread() is threading.main_thread()


class Interrupted(BaseException):
    """A notice has ended a block in which nothing was unsaved. It passes `except Exception`."""


class SignalHandlers:
    """Takes over some signals, and holds their earlier handlers back until the work is saved."""

    def __init__(self, signals: Iterable[signal.Signals], notify: Callable[[str], None]) -> None:
        self._notify = notify
        self._pid = os.getpid()
        self._may_interrupt = self._interrupting = False
        self._received: set[int] = set()
        self._passed_on: set[int] = set()
        self._earlier: dict[int, Any] = {
            number: signal.signal(number, self._handle) for number in signals
        }

    @contextmanager
    def allowing_interrupt(self) -> Iterator[None]:
        """Let `interrupt` end this block."""
        self._may_interrupt = can_handle()
        try:
            yield
        finally:
            self._may_interrupt = False

    def interrupt(self) -> None:
        """From another thread, raise `Interrupted` in the main one, if that allows it now."""
        main = threading.main_thread().ident
        ours = [number for number in self._earlier if signal.getsignal(number) == self._handle]
        if self._may_interrupt and ours and main:
            self._interrupting = True
            # Unlike a flag, a signal also ends a sleep or a wait for a loader's worker.
            signal.pthread_kill(main, ours[0])

    def run_earlier(self) -> None:
        """Run each handler that was there before ours, once, if its signal came."""
        for number in sorted(self._received - self._passed_on):
            self._passed_on.add(number)
            earlier = self._earlier[number]
            if callable(earlier) and earlier is not signal.default_int_handler:
                earlier(number, None)

    def remove(self, *, exiting: bool) -> None:
        """Put the earlier handlers back, except where someone has replaced ours since."""
        # If the process is about to exit, a repeated signal must not change its status.
        if exiting or not can_handle():
            return
        for number, earlier in self._earlier.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL if earlier is None else earlier)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:
            # This is a forked child. A pool ends its processes with a signal, so it must die.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if self._interrupting:
            self._interrupting = False
            if self._may_interrupt:
                raise Interrupted
            return
        self._received.add(number)
        self._notify(signal.Signals(number).name)
