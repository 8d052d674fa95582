"""Each trial launches the command in an empty folder, interrupts it, and launches it again."""

import random
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from checkpace._core import ledger, page_cache
from checkpace._core.documents.drill import Kind
from checkpace._core.endings import ending
from checkpace._core.errors import InputError
from checkpace._drill import damage
from checkpace._drill.launch import Launch, Setup, launched
from checkpace._drill.reference import Reference
from checkpace._drill.watching.trace import Trace

TRIES = 4
_HALF, _LATEST, _LAST_CHANCE = 0.5, 0.75, 0.9
_OVERRUN_S, _QUIET_S = 10, 1


@dataclass
class Trial:
    kind: Kind
    first: Trace = field(default_factory=Trace)
    second: Trace | None = None
    """None if the run ended before it could be interrupted."""
    at_step: int = -1
    aimed: bool = False
    """Whether the kill came as a file was begun."""
    damaged: list[str] = field(default_factory=list)
    damaged_step: int = -1
    notified_at: float = 0.0
    outlived: bool = False
    """Whether the launcher died of the notice and left its workers running."""


class Trials:
    def __init__(self, setup: Setup, reference: Reference, grace_s: float) -> None:
        self._setup, self._reference, self._grace_s = setup, reference, grace_s
        self._dice = random.Random(setup.inputs.seed)

    def kill(self, number: int, place: Path, retry: int) -> Trial:
        """Every other one comes in mid-save. After a miss, a retry aims earlier."""
        reference, trial = self._reference, Trial("kill")
        target = reference.at(self._dice.uniform(_HALF, _LATEST) if retry == 0 else _HALF)
        # The first goes for a save's first file, and the others for a later one.
        most = self._files_per_save()
        files = self._dice.randint(min(2, most), most) if number and not retry else 1
        end = min(reference.at(_LAST_CHANCE), reference.grid[-3])
        aims = number % 2 == 0 and retry < TRIES - 1
        start = self._save_near(target, end) if aims else None

        def interrupt(launch: Launch) -> bool:
            trace = launch.trace
            aim = target if start is None else start
            if not launch.until(lambda: trace.steps.last >= aim and self._has_saved(trace, 1)):
                return False
            if start is None:
                time.sleep(self._dice.uniform(0, reference.step_s))
                return True
            before = len(reference.writes(trace))

            def is_writing() -> bool:
                trial.aimed = len(reference.writes(trace)) >= before + files
                return trial.aimed or trace.steps.last > end

            return launch.until(is_writing, alert=True)

        return self._run(trial, place, interrupt, reference.every)

    def damage(self, place: Path) -> Trial:
        reference, trial = self._reference, Trial("damage")
        latest = reference.at(_LATEST)

        def is_ready(trace: Trace) -> bool:
            if trace.steps.last < reference.at(_HALF) or not self._has_saved(trace, 2):
                return False
            shown, at = (reference.writes(trace) or [(-1, 0)])[-1]
            begun = len(trace.all(ledger.Saving))
            if reference.has_ledger:
                return begun <= len(trace.saves) or trace.steps.last > latest
            if reference.sees_saves:
                return at <= trace.saves[-1].at
            # Just after a save, the next is furthest off.
            return trace.steps.last == reference.after(shown) or shown < trace.steps.last > latest

        def interrupt(launch: Launch) -> bool:
            return launch.until(lambda: is_ready(launch.trace))

        def corrupt(launch: Launch) -> bool:
            # An unseen save that began as the kill came may be whole, or may not.
            shown, _ = (reference.writes(launch.trace) or [(-1, 0)])[-1]
            if not reference.sees_saves and shown >= launch.trace.steps.last:
                return False
            trial.damaged, trial.damaged_step = damage.newest(launch, reference)
            return True

        return self._run(trial, place, interrupt, reference.every, corrupt)

    def notice(self, place: Path) -> Trial:
        reference, inputs, trial = self._reference, self._setup.inputs, Trial("notice")
        pace_s = reference.stride * reference.step_s
        target = reference.at(self._dice.uniform(0.2, _HALF))

        def has_stopped(trace: Trace) -> bool:
            """For a job whose exit cannot be seen, or takes long."""
            saved = trace.saves and trace.saves[-1].step > max(trial.at_step, trace.steps.last - 1)
            return bool(saved) and time.monotonic() > trace.saves[-1].at + _QUIET_S + 3 * pace_s

        def interrupt(launch: Launch) -> bool:
            trace = launch.trace
            if not launch.until(lambda: trace.steps.last >= target):
                return False
            # Kubernetes signals the first process alone.
            workers = [] if inputs.manifest else launch.job.loader_workers()
            number = signal.Signals[f"SIG{inputs.notice}"]
            if not self._wait_for_quiet(launch):
                return False
            trial.at_step, trial.notified_at = trace.steps.last, time.monotonic()
            launch.job.notify(number, workers)
            # Past the grace period too, to learn how much would have been enough.
            patience_s = self._grace_s + max(self._grace_s, _OVERRUN_S)
            last = inputs.steps or float("inf")
            launch.until(
                lambda: trace.steps.last >= last or has_stopped(trace), within_s=patience_s
            )
            trial.outlived = trace.status == -number and bool(launch.job.processes())
            return True

        return self._run(trial, place, interrupt, None)

    def _wait_for_quiet(self, launch: Launch) -> bool:
        """Until no regular save is near, which could be taken for the notice's."""
        reference, steps, run = self._reference, launch.trace.steps, self._reference.runs[0]
        events = [*reference.writes(run), *((each.shown, each.at) for each in run.saves)]
        busy = {shown - n * reference.stride for shown, _ in events for n in range(3)}
        launch.poll()
        ahead = [each for each in reference.grid if steps.last < each <= reference.at(_LATEST)]
        step = next((each for each in ahead if each not in busy), ahead[0] if ahead else steps.last)
        if not launch.until(lambda: steps.last >= step):
            return False
        times = [at for shown, at in events if shown == step]
        if times and (later := reference.after(step)) and not reference.has_ledger:
            # Halfway from that save's last sign to the next step that is shown.
            wait_s = (max(times) + run.steps.seen[later]) / 2 - run.steps.seen[step]
            launch.until(lambda: steps.last > step, within_s=wait_s)
        return launch.trace.status is None

    def _run(
        self,
        trial: Trial,
        place: Path,
        interrupt: Callable[[Launch], bool],
        every: int | None,
        between: Callable[[Launch], bool] = lambda _: True,
    ) -> Trial:
        with launched(self._setup, place, "interrupted", every) as launch:
            if launch.until(lambda: launch.trace.steps.seen or launch.trace.records):
                launch.job.processes()
            interrupted = interrupt(launch)
        trace = trial.first = launch.trace
        if not interrupted and (trace.status or trace.hung):
            how = ending(trace.status) if trace.status else "ran out of time"
            raise InputError(
                f"The command {how} before it was interrupted, though it had run through before. "
                f"Make it run reliably. {trace.output}"
            )
        too_late = trace.steps.last >= self._reference.grid[-1] and trial.kind != "notice"
        if interrupted and not too_late and between(launch):
            trial.at_step = trial.at_step if trial.notified_at else trace.steps.last
            trial.second = self._relaunch(place, every)
        return trial

    def _relaunch(self, place: Path, every: int | None) -> Trace:
        # A real relaunch is on another machine, or long after.
        page_cache.evict(place / "run")
        slowest_s = max(run.ended - run.began for run in self._reference.runs)
        with launched(self._setup, place, "relaunch", every) as launch:
            launch.finish(within_s=5 * slowest_s + 60)
        return launch.trace

    def _has_saved(self, trace: Trace, count: int) -> bool:
        """Where saves cannot be seen, the run's second half is taken to have one."""
        reference = self._reference
        if reference.sees_saves:
            shown = {each.step for each in trace.saves if each.step >= reference.grid[0]}
            return len(shown) >= count
        return count == 1 or len({shown for shown, _ in reference.writes(trace)}) >= count

    def _save_near(self, target: int, end: int) -> int | None:
        """A step from which to wait for a save that is neither the run's first nor its last."""
        reference = self._reference
        if reference.every:
            return min(target, reference.at(_HALF))
        steps = sorted({shown for shown, _ in reference.writes(reference.runs[0])})
        earliest = reference.grid[0] if reference.sees_saves else reference.at(_HALF)
        later = [each for each in steps[1:] if earliest <= each <= end and each > steps[0] + 1]
        if not later:
            return None
        nearest = min(later, key=lambda each: abs(each - target))
        # Well before it, since a save that goes by time moves, and after the one before.
        return (nearest + max(each for each in steps if each < nearest) + 1) // 2

    def _files_per_save(self) -> int:
        writes = self._reference.writes(run := self._reference.runs[0])
        saves = len(run.saves) or len({shown for shown, _ in writes})
        return max(len(writes) // max(saves, 1), 1)
