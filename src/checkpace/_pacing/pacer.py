"""Say at which steps to save, and when to stop."""

import atexit
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import perf_counter, time
from types import TracebackType
from typing import Any, Literal, NoReturn, Self, Unpack

from checkpace._core import ledger
from checkpace._core.errors import InputError, SaveError
from checkpace._core.findings import LOG, FindingLog
from checkpace._core.ledger import Reason
from checkpace._pacing import facts
from checkpace._pacing.agreement import connect
from checkpace._pacing.interval import REMEMBERED, Interval
from checkpace._pacing.ledger import Writer, recall
from checkpace._pacing.live import Live
from checkpace._pacing.notices import SOURCES, Notices
from checkpace._pacing.progress import Progress
from checkpace._pacing.restart import RESTART_STATUS, leave_marker
from checkpace._pacing.rounds import Rounds, Vote
from checkpace._pacing.saves import Saving
from checkpace._pacing.settings import PacerOptions, Settings, read_settings

_LOOK_AGAIN_S = 1
_MEASURE_AGAIN_S = 30
_MEASURE_AT_CALL = 3
"""After two whole steps, which are what the slowdown is measured against."""


class Pacer:
    """Paces any way of saving, in any framework. Every rank makes one, and gets the same answers.

    Give one of `plan`, `mtbf="8h"` and `every="30m"` (or `"500 steps"`). docs/training.md has the
    other arguments: the ledger, the notices, and the ways for ranks to agree.
    """

    def __init__(self, **options: Unpack[PacerOptions]) -> None:
        self._open(read_settings(options), "own")

    @classmethod
    def _of(cls, settings: Settings, format_: str) -> Self:
        pacer = cls.__new__(cls)
        pacer._open(settings, format_)
        return pacer

    def _open(self, settings: Settings, format_: str) -> None:
        self.should_stop = False
        """Whether a notice has been agreed. It changes only inside `should_save`."""
        self._log = FindingLog()
        self.findings = self._log.all
        agreement = connect(settings.reduce, settings.rank) if settings.distributed else None
        self._rounds = agreement and Rounds(agreement)
        self._rank, self._size = (agreement.rank, agreement.size) if agreement else (0, 1)
        self._settings, self._process = settings, os.getpid()
        self._notices = Notices(settings, self._log, leads=self._rank == 0)
        self._seen = self._notices.seen
        self._interval = Interval(settings.pacing, settings.plan, FindingLog(loud=False))
        self._ledger = Writer(settings.ledger, self._rank, self._log)
        self._log.also = lambda found: self._ledger.add_own(
            ledger.Warned(found.code, found.message)
        )
        launch = facts.launch(settings, self._size, format_)
        if self._rank == 0:
            self._interval = Interval(settings.pacing, settings.plan, self._log)
            if settings.ledger:
                costs, same_pacing = recall(settings.ledger, launch, REMEMBERED)
                self._interval.recall(costs, same_pacing=same_pacing)
        self._ledger.add(launch)

        left_s = math.inf if settings.deadline_s is None else settings.deadline_s - time()
        self._deadline, self._spare_s = perf_counter() + left_s, left_s / 10
        self._step: Any = None
        self._answer = self._closed = self._finished = self._measured = False
        self._calls, self._agreed_interval_s = 0, 0.0
        self._progress = Progress(self._ledger)
        self._durations = self._progress.durations
        self._live = Live()
        self._reason: Reason = "asked"
        self._costing: Saving | None = None
        self._in_flight: list[Saving] = []
        self._notice: tuple[str, float] | None = None
        self._rescued = False
        # A Run or a callback has more to do before an earlier handler may end the process.
        self._is_alone_in_charge = format_ == "own"
        self._last = self._wake = self._wake_call = self._due_step = 0.0
        self._begin(None)
        atexit.register(self._close_at_exit)

    @property
    def interval_s(self) -> float | None:
        """The interval now being counted. None before a cost is known, and for a count of steps."""
        if self._rank:
            return self._agreed_interval_s or None
        return self._interval.next_s(self._resumed - self._launched)

    def should_save(self, step: int) -> bool:
        """Call it on every rank after every step. It raises the error of a save that failed."""
        # A counter in a tensor is the same object at every step.
        if (step := int(step)) == self._step:
            return self._answer
        now = perf_counter()
        self._durations.append(now - self._last)
        self._last, self._step = now, step
        self._calls = calls = self._calls + 1
        if (
            now < self._wake
            and calls < self._wake_call
            and step < self._due_step
            and not self._seen
        ):
            return False
        self._answer = False
        self._answer = self._decide(step, now)
        return self._answer

    @contextmanager
    def saving(self, step: int) -> Iterator[Saving]:
        """Around a save. It is durable when the block ends, unless `durable_when` is called."""
        self._check_open()
        step = int(step)
        reason = self._reason if self._answer and step == self._step else "asked"
        if self._is_alone_in_charge:
            self._note_digests(step, "save")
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
        self._last += save._blocked_s
        self._resumed, self._wake = save._resumed, -math.inf
        self._pass_signals_on()

    def restored(self, step: int | None, *, load_s: float | None = None) -> None:
        """Tell the ledger where the run resumed (None for a fresh start). Time counts from here."""
        self._ledger.add(ledger.Restore(step, load_s))
        if self._is_alone_in_charge and step is not None:
            self._note_digests(step, "restore")
        self._begin(step or 0)

    def record(self, **metrics: Any) -> None:
        """The latest values go into the ledger's next heartbeat. A tensor is read only then."""
        for name, value in metrics.items():
            self._progress.metrics[name] = value.detach() if hasattr(value, "detach") else value

    def close(self) -> None:
        """Wait for saves to be durable, finish the ledger, and give the signals back."""
        self._close(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._close(error)

    def _note_digests(
        self,
        step: int,
        at: Literal["save", "restore"],
        parts: Callable[[Live], dict[str, str]] = Live.digests,
    ) -> None:
        """In a drill. The time that it takes is no step's, and no save's."""
        if self._progress.drill:
            began = perf_counter()
            found, took_s = parts(self._live), perf_counter() - began
            self._ledger.add_own(ledger.Digests(step, at, found, took_s))
            self._last += took_s

    def _begin(self, step: int | None) -> None:
        self._launched = self._resumed = self._last = perf_counter()
        self._wake, self._wake_call, self._due_step = -math.inf, math.inf, math.inf
        self._saved_step = step

    def _decide(self, step: int, now: float) -> bool:
        self._check_open()
        self._observe(step, now)
        rounds = self._rounds
        agreed = rounds.read(self._calls) if rounds else self._vote(now, ahead=0)
        reason = self._act_on(step, agreed) if agreed else None
        if every := self._settings.pacing.interval_steps:
            before = step - 1 if self._saved_step is None else self._saved_step
            reason = reason or ("interval" if step // every > before // every else None)
            self._saved_step, self._due_step = step, (step // every + 1) * every
        if reason:
            # It stands until `saving` replaces it, so a loop that never calls that is paced too.
            self._reason, self._measured = reason, True
            self._costing = self._costing or Saving(step, self._progress.step_s, seen=False)
            self._resumed = now
        if rounds and self._calls >= rounds.next_call:
            rounds.start(self._calls, step, self._vote(now, ahead=1))
        self._wake_call = rounds.next_call if rounds else math.inf
        self._wake = -math.inf if reason else self._next_wake(now)
        return bool(reason)

    def _observe(self, step: int, now: float) -> None:
        if self._calls == 1:
            # It holds the start-up.
            self._durations.clear()
        elif self._durations:
            self._progress.longest_s = max(self._progress.longest_s, self._durations[-1])
        if save := self._costing:
            if self._durations:
                save._count(self._durations.pop())
            if save._durable or save._error or not save._wait:
                self._learn(save)
        self._progress.note(step, now)
        self._pass_signals_on()

    def _pass_signals_on(self) -> None:
        if self._rescued and self._is_alone_in_charge:
            self._notices.handlers.pass_on()

    def _learn(self, save: Saving) -> None:
        self._costing = None
        if not save._error:
            self._interval.learn(save._added_s, save._lag_s, save.bytes)
            self._resumed += save._added_s - save._blocked_s
            costs = (save._added_s, save._blocked_s, save._lag_s, save.bytes)
            self._ledger.add(ledger.Cost(save._step, *costs, self._interval.steady_s))

    def _vote(self, now: float, ahead: int) -> Vote:
        """`ahead` is the number of steps until it is acted on."""
        step_s = self._progress.step_s or 0
        if now >= self._stop_by(step_s):
            self._notices.notify(self._settings.deadline_source)
        seen = dict(self._seen)
        # Only rank 0 keeps the time, and has the ledger's memory.
        due = self._rank == 0 and now + ahead * step_s >= self._due_at(step_s)
        return Vote(
            due=due,
            notice=max((SOURCES.index(source) + 1 for source in seen), default=0),
            waited_s=now - min(seen.values(), default=now),
            failed=any(each._error for each in self._in_flight),
            step_s=step_s,
            interval_s=0 if self._rank else self.interval_s or 0,
        )

    def _act_on(self, step: int, agreed: Vote) -> Reason | None:
        self._agreed_interval_s = agreed.interval_s
        if agreed.failed:
            raise self._take_error() or SaveError("A save failed on another rank. See its log.")
        if agreed.notice and not self.should_stop:
            source, waited_s = SOURCES[int(agreed.notice) - 1], max(agreed.waited_s, 0)
            waited_s += agreed.step_s if self._rounds else 0
            self.should_stop, self._notice = True, (source, perf_counter() - waited_s)
            self._ledger.add(ledger.Notice(step, source, waited_s))
            if self._rank == 0:
                LOG.warning("checkpace: notice from %s: saving step %s to stop.", source, step)
            return "notice"
        if agreed.due:
            return "measure" if self._must_measure() else "interval"
        return None

    def _must_measure(self) -> bool:
        needed = self._settings.pacing.mtbf_s or self._settings.deadline_s
        return bool(needed) and not (self._interval.knows_cost or self._measured or self._costing)

    def _due_at(self, step_s: float) -> float:
        """One save is in flight at a time."""
        if self._costing:
            return math.inf
        if self._must_measure() and self._calls >= _MEASURE_AT_CALL:
            return -math.inf
        if (interval_s := self.interval_s) is None:
            # A first save that failed has measured nothing.
            unmeasured = self._measured and self._settings.pacing.mtbf_s
            return self._resumed + _MEASURE_AGAIN_S if unmeasured else math.inf
        # A save waits for a step to end, which must not carry it past the recovery point.
        return self._resumed + min(interval_s, self._interval.longest_s - self._delay(step_s))

    def _delay(self, step_s: float) -> float:
        return step_s * (self._rounds.every + 1 if self._rounds else 1)

    def _stop_by(self, step_s: float) -> float:
        """The last moment to give notice, for a save to be durable before the deadline."""
        pending = [each for each in self._in_flight if not each._durable]
        slowest_s = max([self._interval.slowest_s, *(self._last - s._began for s in pending)])
        stall_s = min(self._progress.longest_s, self._spare_s)
        margin_s = min(self._spare_s, 30) + (1.5 + bool(pending)) * slowest_s
        return self._deadline - self._delay(step_s) - stall_s - margin_s

    def _next_wake(self, now: float) -> float:
        self._in_flight = [each for each in self._in_flight if not each._durable]
        if self._costing or self._progress.drill or self._calls < _MEASURE_AT_CALL:
            return -math.inf
        if self._rounds:
            return now + _LOOK_AGAIN_S
        step_s = self._progress.step_s or 0
        return min(now + _LOOK_AGAIN_S, self._due_at(step_s), self._stop_by(step_s))

    def _ended(self, save: Saving) -> None:
        """On the thread that waited for it."""
        if save._error:
            self._ledger.add_own(facts.failure(save._error, save._step, in_save=True))
            return
        durable = save._resumed + save._lag_s
        since_s = None
        if self._notice and save._step >= self._step and not self._rescued:
            self._rescued, since_s = True, durable - self._notice[1]
        told = (save.bytes, save._told("retries"), save._told("throttled"))
        self._ledger.add(
            ledger.Saved(save._step, save._blocked_s, durable - save._began, *told, since_s)
        )

    def _take_error(self) -> BaseException | None:
        failed = [each for each in self._in_flight if each._error]
        self._in_flight = [each for each in self._in_flight if each not in failed]
        return failed[0]._error if failed else None

    def _wait(self) -> None:
        """Until every save is durable."""
        for save in self._in_flight:
            save._join()
        if error := self._take_error():
            raise error

    def _exit_to_restart(self) -> NoReturn:
        self._wait()
        leave_marker(self._notice[0] if self._notice else "")
        # An earlier handler that exits with 0 would pass the job off as finished.
        with suppress(SystemExit):
            self._close(SystemExit(RESTART_STATUS))
        raise SystemExit(RESTART_STATUS)

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("This Pacer is closed. Make a new one.")

    def _close_at_exit(self) -> None:
        if os.getpid() == self._process:
            self._close(getattr(sys, "last_value", None))

    def _close(self, error: BaseException | None) -> None:
        if self._closed:
            return
        self._closed, self._wake = True, -math.inf
        atexit.unregister(self._close_at_exit)
        code = error.code if isinstance(error, SystemExit) else bool(error)
        failed = bool(code) and code != RESTART_STATUS
        if error and failed:
            self._ledger.add_own(facts.failure(error, self._step, in_save=False))
        try:
            self._wait()
        except Exception as unsaved:
            if not isinstance(error, Exception):
                failed = True
                raise
            error.add_note(f"A save also failed: {unsaved}")
        finally:
            self._finish(failed=failed, exiting=self.should_stop and code == RESTART_STATUS)
        if not failed:
            self._notices.handlers.pass_on()

    def _finish(self, *, failed: bool, exiting: bool) -> None:
        if self._costing and self._costing._durable:
            self._learn(self._costing)
        if self._step is not None:
            self._progress.beat(self._step)
        if not (failed or self.should_stop):
            self._notices.report_unheeded()
        how: Any = "finished" if self._finished else "notice" if self.should_stop else "left"
        self._ledger.add(ledger.End(self._step, "failed" if failed else how))
        self._ledger.close()
        if self._rounds:
            self._rounds.agreement.close()
        self._notices.close(exiting=exiting)
