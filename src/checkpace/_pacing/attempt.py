"""One attempt on one rank, from its launch to its end. A Pacer, a Run or a callback drives it."""

import atexit
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from time import perf_counter
from typing import Any, Literal, NoReturn

from checkpace._core import ledger
from checkpace._core.background import patience_s
from checkpace._core.findings import FindingLog
from checkpace._pacing import facts
from checkpace._pacing.agreement import connect
from checkpace._pacing.decider import Decider
from checkpace._pacing.interval import REMEMBERED, Interval
from checkpace._pacing.ledger import Writer
from checkpace._pacing.live import Live
from checkpace._pacing.notices import Notices
from checkpace._pacing.progress import Progress
from checkpace._pacing.recall import recall
from checkpace._pacing.restart import RESTART_STATUS, leave_marker
from checkpace._pacing.saves import Saves, Saving
from checkpace._pacing.settings import Settings


class Attempt:
    """`retried` is for saves that checkpace commits, and so can try again when storage fails."""

    def __init__(self, settings: Settings, format_: str, *, retried: bool = False) -> None:
        self.finished = False
        """Whether the loop has reached its last step, which only its driver can tell."""
        self.log = FindingLog()
        agreement = connect(settings.reduce, settings.rank) if settings.distributed else None
        self._agreement = agreement
        rank, size = (agreement.rank, agreement.size) if agreement else (0, 1)
        self.notices = Notices(settings, self.log, leads=rank == 0)
        self._ledger = writer = Writer(settings.ledger, rank, self.log)
        self.log.also = lambda found: writer.add_own(ledger.Warned(found.code, found.message))
        launch = facts.launch(settings, size, format_)
        # Only rank 0's interval is followed.
        log = FindingLog(loud=False) if rank else self.log
        interval = Interval(settings.pacing, settings.plan, log)
        if settings.ledger and rank == 0:
            costs, same_pacing = recall(settings.ledger, launch, REMEMBERED)
            interval.recall(costs, same_pacing=same_pacing)
        writer.add(launch)
        self._progress = progress = Progress(writer)
        self.saves = saves = Saves(interval, progress, writer, retried=retried)
        self.decider = Decider(
            settings, agreement, self.notices, interval, progress, saves, self.log
        )
        self._live, self._process = Live(), os.getpid()
        atexit.register(self._close_at_exit)

    @property
    def is_untried(self) -> bool:
        """Whether no step has been taken yet."""
        return self.decider.step is None

    def restored(self, step: int | None, load_s: float | None = None) -> None:
        self._ledger.add(ledger.Restore(step, load_s))
        self.decider.begin(step or 0)
        self.saves.durable_step = step

    def record(self, metrics: Mapping[str, Any]) -> None:
        for name, value in metrics.items():
            self._progress.metrics[name] = value.detach() if hasattr(value, "detach") else value

    @contextmanager
    def saving(self, step: int) -> Iterator[Saving]:
        step = int(step)
        with self.saves.following(step, self.decider.reason_for(step)) as save:
            yield save
        self.decider.saved(self.saves.blocked_s)

    def note_digests(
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
            self.decider.leave_out(took_s)

    def exit_to_restart(self) -> NoReturn:
        self.saves.wait()
        leave_marker(self.saves.notice.source if self.saves.notice else "")
        # An earlier handler that exits with 0 would pass the job off as finished.
        with suppress(SystemExit):
            self.close(SystemExit(RESTART_STATUS))
        raise SystemExit(RESTART_STATUS)

    def withdraw(self, error: BaseException) -> None:
        """Close a launch that was refused as another run's, and leave no trace in that ledger."""
        self.close(error)
        self._ledger.delete()

    def close(self, error: BaseException | None = None) -> None:
        decider = self.decider
        # A forked child has none of the threads that it would wait for.
        if decider.closed or os.getpid() != self._process:
            return
        decider.close()
        atexit.unregister(self._close_at_exit)
        code = error.code if isinstance(error, SystemExit) else bool(error)
        failed = bool(code) and code != RESTART_STATUS
        if error and failed:
            self._ledger.add_own(facts.failure(error, decider.step, in_save=False))
        try:
            self.saves.wait(patience_s(error) if failed and self._agreement else None)
        except Exception as unsaved:
            if not isinstance(error, Exception):
                failed = True
                raise
            error.add_note(f"A save also failed: {unsaved}")
        finally:
            self._finish(failed=failed, exiting=decider.should_stop and code == RESTART_STATUS)
        if not failed:
            self.notices.handlers.pass_on()

    def _close_at_exit(self) -> None:
        self.close(getattr(sys, "last_value", None))

    def _finish(self, *, failed: bool, exiting: bool) -> None:
        step, stopped = self.decider.step, self.decider.should_stop
        self.saves.learn_the_last()
        if step is not None:
            self._progress.beat(step)
        if not (failed or stopped):
            self.notices.report_unheeded()
        how: Any = "finished" if self.finished else "notice" if stopped else "left"
        self._ledger.add(ledger.End(step, "failed" if failed else how))
        self._ledger.close()
        if self._agreement:
            self._agreement.close()
        self.notices.close(exiting=exiting)
