"""A save in flight."""

import concurrent.futures.thread  # noqa: F401  (see _finish_at_exit)
import threading
from concurrent.futures import Future, wait
from dataclasses import dataclass


@dataclass(frozen=True)
class Saved:
    step: int
    bytes: int
    """Over all ranks."""
    blocked_s: float
    """How long `save` took to return on this rank, with any wait for the save before it."""
    lag_s: float
    """From that return until the checkpoint was durable."""
    retries: int
    """Storage calls that this rank repeated after a passing error."""


class Save(Future[Saved]):
    """A future that is done when the checkpoint is durable. It cannot be cancelled."""

    def __init__(self, step: int) -> None:
        super().__init__()
        self.step = step
        self._seen = False
        self.set_running_or_notify_cancel()
        _IN_FLIGHT.add(self)
        self.add_done_callback(_IN_FLIGHT.discard)

    def wait(self, timeout: float | None = None) -> Saved:
        """Raises `SaveError`, on every rank, or `TimeoutError` after `timeout` seconds."""
        return self.result(timeout)

    def result(self, timeout: float | None = None) -> Saved:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._seen = True
        return error


_IN_FLIGHT: set[Future[Saved]] = set()


def _finish_at_exit() -> None:
    wait(list(_IN_FLIGHT))


# Thread pools refuse new work once their own hook has run, and that is before atexit's. These
# hooks run last first, so ours, registered after theirs, lets an unawaited save finish.
threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
