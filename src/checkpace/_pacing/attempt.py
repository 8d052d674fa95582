"""One attempt on one rank, from its launch to its end. A Pacer, a Run or an adapter drives it."""

import atexit
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from time import perf_counter, time
from typing import Any, Literal, NoReturn

from checkpace._core import ledger
from checkpace._core.findings import Finding, FindingLog
from checkpace._core.threads import patience_s
from checkpace._core.wording import format_seconds
from checkpace._distributed.agreement import connect
from checkpace._pacing.decider import Decider
from checkpace._pacing.interruptible import interruptible
from checkpace._pacing.interval import REMEMBERED_SAVES, Interval
from checkpace._pacing.ledger import (
    EarlierSave,
    LedgerWriter,
    earlier_costs,
    earlier_save,
    failure_record,
    launch_record,
)
from checkpace._pacing.notices import NoticeWatcher
from checkpace._pacing.process_state import ProcessState
from checkpace._pacing.progress import StepProgress
from checkpace._pacing.resume_check import ResumeCheck
from checkpace._pacing.saves import Saves, TimedSave
from checkpace._pacing.settings import Settings
from checkpace._pacing.status import Status, StatusLines

RESTART_STATUS = 75
"""The exit status after a notice. It is EX_TEMPFAIL, which no scheduler takes for success."""


class Attempt:
    """Builds the parts that pace a job, and closes them when the job ends.

    `format_` is the ledger's name for the way that checkpoints are written. `retried` says that
    checkpace commits the saves, and so can try one again when storage fails.
    """

    def __init__(self, settings: Settings, format_: str, *, retried: bool = False) -> None:
        self.finished = False
        """Whether the loop has reached its last step, which only its driver can tell."""
        self.log = FindingLog()
        agreement = connect(settings.reduce, settings.rank) if settings.distributed else None
        self._agreement = agreement
        rank, world_size = (agreement.rank, agreement.size) if agreement else (0, 1)
        self.notices = NoticeWatcher(settings, self.log, is_rank_0=rank == 0)
        self._ledger = LedgerWriter(settings.ledger, rank, self.log)
        self.log.also = self._record_finding

        # Only rank 0's interval is followed, so the other ranks keep quiet about theirs.
        interval_log = self.log if rank == 0 else FindingLog(loud=False)
        interval = Interval(settings.pacing, settings.plan, interval_log)
        launch = launch_record(settings, world_size, format_)
        if settings.ledger and rank == 0:
            costs, same_pacing = earlier_costs(settings.ledger, launch, REMEMBERED_SAVES)
            interval.recall(costs, same_pacing=same_pacing)
        self._ledger.add(launch)

        self.resume_check = ResumeCheck(self._ledger, self.log)
        self._progress = StepProgress(self._ledger, self.resume_check)
        self._lines = StatusLines(settings.pacing, quiet=settings.quiet or rank != 0)
        self.saves = Saves(interval, self._progress, self._ledger, self._lines, retried=retried)
        self.saves.first_launch_s = self._launched_s = launch.process_start_s or launch.time_s
        self._settings, self._interval, self._world_size = settings, interval, world_size
        self.decider = Decider(
            settings, agreement, self.notices, interval, self._progress, self.saves, self.log
        )
        self._process_state = ProcessState()
        self._pid = os.getpid()
        atexit.register(self._close_at_exit)

    @property
    def is_untried(self) -> bool:
        """Whether no step has been taken yet."""
        return self.decider.step is None

    def restored(
        self, step: int | None, load_s: float | None = None, source: object | None = None
    ) -> None:
        """Note that training resumes from `step` now. None stands for a fresh start.

        `source` is the place that it was restored from, or that a fresh run saves in.
        """
        earlier = EarlierSave(trained_s=0, first_launch_s=self._launched_s)
        if step and self._settings.ledger and self._ledger.takes_all_records:
            earlier = earlier_save(self._settings.ledger, step, self._world_size)
            self.resume_check.restored(step, earlier)
        self._ledger.add(ledger.Restore(step, load_s))
        self.decider.begin(step or 0)
        self.saves.durable_step = step
        # Without the earlier attempts' figures, the goodput is that of this attempt and later ones.
        self.saves.first_launch_s = earlier.first_launch_s or self._launched_s
        self.saves.trained_from = perf_counter() - (earlier.trained_s or 0)

        if step is None:
            beginning = f"Starting a new run in {source}." if source else "Starting a new run."
        else:
            place = f" from {source}" if source else ""
            took = f", loaded in {format_seconds(load_s)}" if load_s else ""
            beginning = f"Resumed step {step}{place}{took}."
        self._lines.start(beginning, self._interval.steady_s)

    def status(self) -> Status:
        """Say where the run stands. Only rank 0 knows the goodput of earlier attempts."""
        saves, now = self.saves, perf_counter()
        every, step_s = self._settings.pacing.interval_steps, self._progress.step_s
        elapsed_s = time() - (saves.first_launch_s or self._launched_s)
        is_all_saved = self.is_untried or saves.durable_step == self.decider.step
        return Status(
            interval_s=every * step_s if every and step_s else self.decider.interval_s,
            durable_step=saves.durable_step,
            at_risk_s=0.0 if is_all_saved else now - saves.durable_from,
            goodput=None if self.is_untried else min((now - saves.trained_from) / elapsed_s, 1.0),
        )

    def record(self, metrics: Mapping[str, Any]) -> None:
        """Keep the latest values for the next heartbeat, and the loss for the next resume."""
        for name, value in metrics.items():
            # A tensor that is still attached would keep its whole graph in memory.
            self._progress.metrics[name] = value.detach() if hasattr(value, "detach") else value
        if "loss" in metrics:
            self.resume_check.note_loss(self._progress.metrics["loss"])

    def interruptible(self) -> AbstractContextManager[None]:
        """Let a notice end a block in which nothing is unsaved. Every rank enters it together.

        The block then raises `Interrupted`, from wherever it was. Another rank may still be inside
        a collective, so begin none before `exit_to_restart`.
        """
        return interruptible(self.decider, self.notices.handlers)

    @contextmanager
    def not_training(self) -> Iterator[None]:
        """Keep a block, such as a loader's replay, out of the step's time and of the goodput."""
        began = perf_counter()
        yield
        took_s = perf_counter() - began
        self.decider.leave_out(took_s)
        self.saves.trained_from += took_s

    @contextmanager
    def saving(self, step: int) -> Iterator[TimedSave]:
        """Time the save that the block makes, and follow it until it is durable."""
        step = int(step)
        with self.saves.following(step, self.decider.reason_for(step)) as save:
            yield save
        self.decider.saved(self.saves.last_blocked_s)

    def note_digests(
        self,
        step: int,
        at: Literal["save", "restore"],
        parts: Callable[[ProcessState], dict[str, str]] = ProcessState.digests,
    ) -> None:
        """In a drill, record the state's digests. Their time counts for no step and no save."""
        if not self._progress.in_drill:
            return
        began = perf_counter()
        digests = parts(self._process_state)
        took_s = perf_counter() - began
        self._ledger.add_on_any_rank(ledger.Digests(step, at, digests, took_s))
        self.decider.leave_out(took_s)

    def exit_to_restart(self) -> NoReturn:
        """Wait for a notice's save, and exit with the status that asks for another launch."""
        self.saves.wait()
        # torchrun hides its workers' status, so a launch script looks for this file instead.
        if marker := os.environ.get("CHECKPACE_STOP_MARKER"):
            source = self.saves.notice.source if self.saves.notice else ""
            with suppress(OSError):
                Path(marker).write_text(f"{source}\n")
        # An earlier signal handler that exits with 0 would pass the job off as finished.
        with suppress(SystemExit):
            self.close(SystemExit(RESTART_STATUS))
        raise SystemExit(RESTART_STATUS)

    def withdraw(self, error: BaseException) -> None:
        """Close a launch that was refused as another run's, and leave no trace in that ledger."""
        self.close(error)
        self._ledger.delete()

    def close(self, error: BaseException | None = None) -> None:
        """Wait for the saves and end the attempt. `error` is what ended the loop, if one did."""
        # A forked child has none of the threads that it would wait for.
        if self.decider.closed or os.getpid() != self._pid:
            return
        self.decider.close()
        atexit.unregister(self._close_at_exit)

        if isinstance(error, SystemExit):
            restarting = error.code == RESTART_STATUS
            failed = bool(error.code) and not restarting
        else:
            restarting, failed = False, error is not None
        if error is not None and failed:
            self._ledger.add_on_any_rank(failure_record(error, self.decider.step, in_save=False))

        try:
            # After a failure another rank may be dead, and then a shared save would never end.
            self.saves.wait(patience_s(error) if failed and self._agreement else None)
        except Exception as save_error:
            if not isinstance(error, Exception):
                failed = True
                raise
            error.add_note(f"A save also failed: {save_error}")
        finally:
            self._close_parts(failed=failed, exiting=restarting and self.decider.should_stop)
        if not failed:
            self.notices.handlers.run_earlier()

    def _record_finding(self, finding: Finding) -> None:
        self._ledger.add_on_any_rank(ledger.Warned(finding.code, finding.message))

    def _close_at_exit(self) -> None:
        self.close(getattr(sys, "last_value", None))

    def _close_parts(self, *, failed: bool, exiting: bool) -> None:
        """Write the ledger's last records, and release the threads, the group and the signals."""
        step, stopped = self.decider.step, self.decider.should_stop
        self.saves.finish_measuring()
        self.resume_check.conclude()
        if step is not None:
            self._progress.heartbeat(step)
        if not (failed or stopped):
            self.notices.report_too_late()

        if failed:
            end = ledger.End(step, "failed")
        elif self.finished:
            end = ledger.End(step, "finished")
        else:
            end = ledger.End(step, "notice" if stopped else "left")
        self._ledger.add(end)

        self._ledger.close()
        if self._agreement:
            self._agreement.close()
        self.notices.close(exiting=exiting)
