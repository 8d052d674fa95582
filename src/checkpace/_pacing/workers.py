"""Shield a loader's worker processes from a notice.

torchrun and Slurm signal the workers too. When one dies, PyTorch raises in the training process,
and the notice's save is lost.
"""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from multiprocessing.util import Finalize
from typing import Any, TypeVar

from checkpace._pacing.signals import SIGNALS, Signal, read_signals

L = TypeVar("L")


def protect(loader: L, signals: Signal | Iterable[Signal] = SIGNALS) -> L:
    """Make the workers of a DataLoader outlive these signals. Call it before iterating.

    Returns `loader`. Anything that has no workers is left as it is.
    """
    # Accelerate wraps the loader that has the workers.
    inner: Any = getattr(loader, "base_dataloader", loader)
    numbers = read_signals(signals)
    if numbers and hasattr(inner, "worker_init_fn") and inner.num_workers:
        if isinstance(inner.worker_init_fn, _Shield):
            inner.worker_init_fn.signals = {*inner.worker_init_fn.signals, *numbers}
        else:
            inner.worker_init_fn = _Shield(set(numbers), inner.worker_init_fn)
    return loader


@contextmanager
def starting(loader: Any) -> Iterator[None]:
    """Workers that start inside this block hold a signal back until their shield is up."""
    shield = getattr(getattr(loader, "base_dataloader", loader), "worker_init_fn", None)
    held = shield.signals if isinstance(shield, _Shield) else ()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, held)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@cache
def _exiting(process: int) -> Any:
    """Shared with the workers. At exit Python ends them with SIGTERM, and waits for them."""
    flag = multiprocessing.RawValue("b", 0)
    Finalize(None, setattr, (flag, "value", 1), exitpriority=0)
    return flag


class _Shield:
    def __init__(self, signals: set[signal.Signals], then: Callable[[int], object] | None) -> None:
        self.signals, self._then = signals, then
        self._exiting = _exiting(os.getpid())

    def __call__(self, worker: int) -> None:
        for number in self.signals:
            signal.signal(number, self._outlive)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self.signals)
        if self._then:
            self._then(worker)

    def __deepcopy__(self, _: object) -> "_Shield":
        return self

    def _outlive(self, *_: object) -> None:
        if self._exiting.value:
            os._exit(0)
