"""Shield a loader's worker processes from a notice.

torchrun and Slurm signal the workers too. When one dies, PyTorch raises in the training process,
and the notice's save is lost.
"""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from multiprocessing.util import Finalize
from typing import Any, TypeVar

from checkpace._core.findings import LOG
from checkpace._pacing.signals import SIGNALS, Signal, can_handle, read_signals

L = TypeVar("L")
_PYTORCH_HANDLERS = "torch.utils.data._utils.signal_handling"
_SIGNAL_LAG_S = 1


def protect(loader: L, *, signals: Signal | Iterable[Signal] = SIGNALS) -> L:
    """Make the workers of a DataLoader outlive these signals. Call it before iterating.

    Returns `loader`. Anything that has no workers is left as it is.
    """
    inner = unwrap(loader)
    numbers = read_signals(signals)
    if numbers and hasattr(inner, "worker_init_fn") and inner.num_workers:
        if shield := _shield_of(inner):
            shield.signals = {*shield.signals, *numbers}
        else:
            inner.worker_init_fn = _Shield(set(numbers), inner.worker_init_fn, os.getpid())
    return loader


def unwrap(loader: Any) -> Any:
    """Return the loader that has the workers, which Accelerate and Fabric wrap in their own."""
    attributes = getattr(loader, "__dict__", {})
    return attributes.get("base_dataloader", attributes.get("_dataloader", loader))


def _shield_of(loader: Any) -> "_Shield | None":
    """Find a loader's shield. Each of our `worker_init_fn`s names the one that it wraps."""
    function = getattr(loader, "worker_init_fn", None)
    while function is not None and not isinstance(function, _Shield):
        function = getattr(function, "wrapped", None)
    return function


def forgive_dead_workers(has_notice: Callable[[], bool]) -> ExitStack:
    """Keep PyTorch from raising over a worker that a notice killed, until the stack is closed.

    A worker that started before the attempt has no shield. Its loader may not be needed again
    before the save, but PyTorch raises as soon as it hears of the death.
    """
    stack = ExitStack()
    theirs = signal.getsignal(signal.SIGCHLD)
    if not (callable(theirs) and getattr(theirs, "__module__", "") == _PYTORCH_HANDLERS):
        return stack

    def handle(number: int, frame: Any) -> None:
        try:
            theirs(number, frame)
        except RuntimeError as error:
            # The launcher may have signalled the worker a moment before this process.
            deadline = time.monotonic() + _SIGNAL_LAG_S
            while not has_notice() and time.monotonic() < deadline:
                time.sleep(0.01)
            if not has_notice():
                raise
            LOG.warning("checkpace: going on to the notice's save, though %s", error)

    def put_back() -> None:
        if can_handle() and not has_notice() and signal.getsignal(signal.SIGCHLD) is handle:
            signal.signal(signal.SIGCHLD, theirs)

    signal.signal(signal.SIGCHLD, handle)
    stack.callback(put_back)
    return stack


@contextmanager
def starting(loader: Any) -> Iterator[None]:
    """Make workers that start inside this block hold a signal back until their shield is up."""
    shield = _shield_of(unwrap(loader))
    held = shield.signals if shield else ()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, held)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


_SHIELDED: list[tuple[signal.Signals, ...]] = []
"""The signals of each open attempt, from which forked workers are shielded."""


def shield_forked(signals: tuple[signal.Signals, ...]) -> ExitStack:
    """Shield every loader's worker that is forked, until the returned stack is closed.

    This covers the loaders that nobody gave to `protect`, such as an evaluation's.
    """
    _SHIELDED.append(signals)
    stack = ExitStack()
    stack.callback(_SHIELDED.remove, signals)
    return stack


def _before_a_fork() -> None:
    """Make the exit flag in the parent, so that the child shares its memory."""
    if any(_SHIELDED) and _PYTORCH_HANDLERS in sys.modules:
        _exit_flag(os.getpid())


def _in_a_forked_child() -> None:
    """Put the shield up when PyTorch sets its own handlers, which only a loader's worker does."""
    wanted = {number for signals in _SHIELDED for number in signals}
    _SHIELDED.clear()
    if wanted and (module := sys.modules.get(_PYTORCH_HANDLERS)):
        shield = _Shield(wanted, None, parent=os.getppid())
        theirs = module._set_worker_signal_handlers

        def theirs_and_then_ours() -> None:
            theirs()
            shield(0)

        vars(module)["_set_worker_signal_handlers"] = theirs_and_then_ours


os.register_at_fork(before=_before_a_fork, after_in_child=_in_a_forked_child)


@cache
def _exit_flag(pid: int) -> Any:
    """Make a flag, shared with the workers, that is set when the process `pid` exits.

    At exit Python sends its workers SIGTERM and waits for them, so then they must obey it.
    """
    flag = multiprocessing.RawValue("b", 0)
    Finalize(None, setattr, (flag, "value", 1), exitpriority=0)
    return flag


class _Shield:
    """A `worker_init_fn` that makes its worker outlive `signals`, and calls the user's own."""

    def __init__(
        self, signals: set[signal.Signals], then: Callable[[int], object] | None, parent: int
    ) -> None:
        self.signals, self._then = signals, then
        self._parent_is_exiting = _exit_flag(parent)

    def __call__(self, worker: int) -> None:
        for number in self.signals:
            signal.signal(number, self._outlive)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self.signals)
        if self._then:
            self._then(worker)

    def __deepcopy__(self, _: object) -> "_Shield":
        # A copy of the loader must still share the exit flag.
        return self

    def _outlive(self, *_: object) -> None:
        if self._parent_is_exiting.value:
            os._exit(0)
