"""An attempt's saves, as they are followed: blocked, then lagging, then paid for."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, NamedTuple

from checkpace._core import ledger
from checkpace._core.errors import is_storage_trouble
from checkpace._pacing import facts
from checkpace._pacing.interval import Interval
from checkpace._pacing.ledger import Writer
from checkpace._pacing.progress import Progress
from checkpace._pacing.waiting import waiter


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

    def _join(self, timeout_s: float | None = None) -> None:
        if self._thread:
            self._thread.join(timeout_s)

    def _count(self, step_s: float) -> None:
        if self._baseline_s is not None:
            self._slowdown_s += step_s - self._baseline_s

    @property
    def _added_s(self) -> float:
        # A save cannot cost the steps more than it lasted. The rest was an evaluation, or a pause.
        most_s = self._blocked_s + self._lag_s if self._seen else math.inf
        return self._blocked_s + min(max(self._slowdown_s, 0), most_s)


class _Notice(NamedTuple):
    step: int
    source: str
    came: float


class Saves:
    """With `retried`, a periodic save that storage fails is tried again, and raises nothing."""

    def __init__(
        self, interval: Interval, progress: Progress, writer: Writer, *, retried: bool
    ) -> None:
        self.retried = retried
        self.durable_step: int | None = None
        self.durable_from = 0.0
        """When the last durable save began, or else when training did."""
        self.counted_from = 0.0
        """Where the interval under way began: after the last save, and the slowdown it caused."""
        self.blocked_s = 0.0
        """By the last save."""
        self.notice: _Notice | None = None
        self.rescued = False
        """Whether the notice's save is durable."""
        self._interval, self._progress, self._ledger = interval, progress, writer
        self._costing: Saving | None = None
        self._in_flight: list[Saving] = []

    @property
    def is_costing(self) -> bool:
        """Whether the last save's cost is still adding up."""
        return self._costing is not None

    @property
    def any_failed(self) -> bool:
        return any(save._error for save in self._in_flight)

    @property
    def fatal_error(self) -> BaseException | None:
        """The error of a save that will not be tried again, if one has failed."""
        errors = (save._error for save in self._in_flight if save._error)
        return next((e for e in errors if not (self.retried and is_storage_trouble(e))), None)

    def ages_s(self, now: float) -> list[float]:
        """Of those that are not durable yet."""
        return [now - each._began for each in self._in_flight if not each._durable]

    def note_notice(self, step: int, source: str, waited_s: float) -> None:
        self.notice = _Notice(step, source, perf_counter() - waited_s)
        self._ledger.add(ledger.Notice(step, source, waited_s))

    def expect(self, step: int, now: float) -> None:
        """It stands until `following` replaces it, so a loop that saves unseen is paced too."""
        self._costing = self._costing or Saving(step, self._progress.step_s, seen=False)
        self.counted_from = now

    @contextmanager
    def following(self, step: int, reason: ledger.Reason) -> Iterator[Saving]:
        self._ledger.add(ledger.Saving(step, reason))
        if self._costing and self._costing._wait and self._costing._durable:
            self._learn(self._costing)
        save = Saving(step, self._progress.step_s)
        try:
            yield save
        except BaseException as error:
            self._costing = None
            self._ledger.add_own(facts.failure(error, step, in_save=True))
            raise
        self._in_flight.append(save)
        self._costing = save
        save._resume(self._ended)
        self._interval.guess(save._blocked_s)
        self.counted_from, self.blocked_s = save._resumed, save._blocked_s

    def step_ended(self) -> None:
        self._in_flight = [each for each in self._in_flight if not each._durable]
        if save := self._costing:
            if self._progress.durations:
                save._count(self._progress.durations.pop())
            if save._durable or save._error or not save._wait:
                self._learn(save)

    def learn_the_last(self) -> None:
        """At the end, when no step will follow it."""
        if self._costing and self._costing._durable:
            self._learn(self._costing)

    def take_error(self) -> BaseException | None:
        """Give a fatal error, or else that of the last save if it failed, and forget them all."""
        error = self.fatal_error
        failed = [save for save in self._in_flight if save._error]
        self._in_flight = [save for save in self._in_flight if save not in failed]
        if failed and not error and failed[-1]._began > self.durable_from:
            return failed[-1]._error
        return error

    def join(self, timeout_s: float | None = None) -> None:
        """Wait until every save has ended, well or not."""
        for save in self._in_flight:
            save._join(timeout_s)

    def settle(self) -> None:
        """Wait until every save has ended, and raise only an error that ends the job."""
        self.join()
        if error := self.fatal_error:
            self.take_error()
            raise error

    def wait(self, timeout_s: float | None = None) -> None:
        """Wait until the last save is durable, or raise its error."""
        self.join(timeout_s)
        if error := self.take_error():
            raise error

    def _learn(self, save: Saving) -> None:
        self._costing = None
        if not save._error:
            self._interval.learn(save._added_s, save._lag_s, save.bytes)
            self.counted_from += save._added_s - save._blocked_s
            costs = (save._added_s, save._blocked_s, save._lag_s, save.bytes)
            self._ledger.add(ledger.Cost(save._step, *costs, self._interval.steady_s))

    def _ended(self, save: Saving) -> None:
        """On the thread that waited for it."""
        if save._error:
            self._ledger.add_own(facts.failure(save._error, save._step, in_save=True))
            return
        self.durable_step, self.durable_from = save._step, save._began
        durable = save._resumed + save._lag_s
        since_s = None
        if self.notice and save._step >= self.notice.step and not self.rescued:
            self.rescued, since_s = True, durable - self.notice.came
        told = (save.bytes, save._told("retries"), save._told("throttled"))
        self._ledger.add(
            ledger.Saved(save._step, save._blocked_s, durable - save._began, *told, since_s)
        )
