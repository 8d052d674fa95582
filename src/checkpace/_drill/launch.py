"""One launch of the user's command, watched until it ends or is ended."""

import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from checkpace._core import drilling
from checkpace._core.documents.drill import DrillInputs
from checkpace._core.endings import final_lines
from checkpace._core.patterns import step_of
from checkpace._core.processes import ProcessTree, process_tree
from checkpace._core.stopping import undisturbed
from checkpace._drill import scripts
from checkpace._drill.jobs import slurm
from checkpace._drill.jobs.local import Delegated, Job
from checkpace._drill.watching import readers
from checkpace._drill.watching.folder import Folder
from checkpace._drill.watching.ledgers import Ledgers
from checkpace._drill.watching.tail import Tail
from checkpace._drill.watching.trace import Save, Trace, Write

LEDGER, PATTERN = "ledger", "pattern"
_LINES = 8
_TORCHRUN_REPORT = re.compile(r"multiprocessing/api\.py:[0-9]+\] (Sending process|failed)")
_WORKER_DIED = re.compile(r"DataLoader worker \(pid.{1,99}(signal: (?!Killed)|exited unexpectedly)")
_SRUN_CHATTER = re.compile(r"srun: (?!error)")
_PAUSE_S, _ALERT_PAUSE_S = 0.004, 0.0002


@dataclass
class Setup:
    """What all launches share."""

    inputs: DrillInputs
    source: str | None = None
    """Of the steps, once a first run has shown which has them."""
    memory: readers.Epochs = field(default_factory=readers.Epochs)

    def readers(self) -> dict[str, readers.StepReader]:
        given = self.inputs.progress
        if given and given not in readers.PRESETS:
            return {PATTERN: readers.PatternReader(re.compile(given))}
        names = [name for name in readers.PRESETS if (given or self.source or name) == name]
        return {name: readers.preset_reader(name, self.memory) for name in names}


class Launch:
    """`place` is a trial's folder. It holds the logs, the ledger, and `run`, which is {dir}."""

    job: Job

    def __init__(self, setup: Setup, place: Path, log: Path) -> None:
        self.trace, self.folder = Trace(), Folder(place / "run")
        self._setup, self._inputs, self._log = setup, setup.inputs, log
        self._ledgers = Ledgers(place / drilling.LEDGER, self.trace)
        own = [Path(self._filled(self._inputs.log))] if self._inputs.log else []
        self._streams = [(Tail(path), setup.readers()) for path in (*own, log)]
        self._saved = re.compile(self._inputs.saved) if self._inputs.saved else None
        self._saved_files: set[str] = set()
        self._submitted, self._next_look = time.monotonic(), 0.0

    def start(self, processes: ProcessTree) -> None:
        inputs = self._inputs
        command = [self._filled(word) for word in inputs.command]
        if inputs.interrupt_command:
            detaches = bool(inputs.log and inputs.steps)
            self.job = Delegated(
                processes, command, inputs.interrupt_command, self.folder.path, detaches=detaches
            )
        elif slurm.launcher(command) == "sbatch":
            self.job = slurm.Batch(processes, command, notify=scripts.whom_slurm_signals(inputs))
        else:
            self.job = (slurm.Step if slurm.launcher(command) else Job)(processes, command)

    def until(
        self, condition: Callable[[], object], *, within_s: float = math.inf, alert: bool = False
    ) -> bool:
        """False if the launch ended first, or ran out of time. `alert` costs a whole core."""
        deadline = time.monotonic() + within_s
        while self.trace.status is None:
            status = self.job.status()
            self.poll(alert=alert, last=status is not None)
            self.trace.status = status
            now = time.monotonic()
            self.trace.ended = now
            if status is None and condition():
                return True
            if now > self._submitted + self._inputs.timeout_s:
                self.trace.hung = status is None
                break
            if now > deadline:
                break
            time.sleep(_ALERT_PAUSE_S if alert else _PAUSE_S)
        return False

    def finish(self, *, within_s: float = math.inf) -> None:
        """Run to the end, or to --steps. `within_s` leaves out the time in a queue."""
        last = self._inputs.steps or math.inf
        self.until(lambda: self.job.began is not None)
        reached = self.until(lambda: self.trace.steps.last >= last, within_s=within_s)
        self.trace.hung = not reached and self.trace.status is None

    def poll(self, *, alert: bool = True, last: bool = False) -> None:
        """The folder first, so that a file counts under the step whose line came before it."""
        trace, began = self.trace, time.monotonic()
        found = self.folder.look() if alert or last or began >= self._next_look else None
        now, saves = time.monotonic(), len(trace.saves)
        if found is not None:
            # A large or remote folder is looked at less often.
            self._next_look = now + 4 * (now - began)
        self._ledgers.poll(now)
        self._choose()
        for tail, candidates in self._streams:
            for line, at in tail.lines(now, last=last):
                self._read(line, at, candidates)
        self._choose()
        if len(trace.saves) > saves:
            found = self.folder.look()
        if found is not None:
            shown = trace.steps.last
            trace.writes += [
                Write(Path(each).name, now, shown) for each in self.folder.take(found, now, shown)
            ]
            self._note_saved_files(now)

    def end(self) -> None:
        trace = self.trace
        self.job.kill()
        self.poll(last=True)
        trace.began, trace.job_id = self.job.began or self._submitted, self.job.id
        files = self.folder.without_logs(trace.steps.last).values()
        trace.files = [(each.begun_at, each.size) for each in files]
        trace.lines = _telling_lines(self._log)
        if trace.status is None:
            # The last line may have been cut short.
            trace.steps.losses.pop(trace.steps.last, None)

    def _read(self, line: str, at: float, candidates: dict[str, readers.StepReader]) -> None:
        self.trace.workers_died |= bool(_WORKER_DIED.search(line))
        reader = candidates.get(self.trace.source)
        pattern = self._saved or (reader and reader.saved_line)
        if match := pattern and pattern.search(line):
            self._choose()
            self._note_save(step_of(match, "--saved"), at)
            # "saved step 20" shows no step, but a step's own line may also tell of a save.
            if "loss" not in line.lower():
                return
        for each in candidates.values():
            each.read_line(line, at)
        if not self.trace.source:
            self._choose()

    def _choose(self) -> None:
        """The first source that has losses, or else steps. A --progress goes before the ledger."""
        found = [(n, each.steps) for _, all_ in self._streams for n, each in all_.items()]
        if not self._inputs.progress:
            found.insert(0, (LEDGER, self._ledgers.steps))
        found = [each for each in found if each[1].seen and self._setup.source in (None, each[0])]
        if found:
            self.trace.source, self.trace.steps = min(found, key=lambda each: not each[1].losses)

    def _note_save(self, step: int | None, at: float) -> None:
        shown = self.trace.steps.last
        if not self.trace.records:
            self.trace.saves.append(
                Save(shown if step is None else step, at, shown, step is not None)
            )

    def _note_saved_files(self, now: float) -> None:
        for name, reader in self._streams[-1][1].items():
            if not (pattern := reader.saved_file) or self._saved:
                continue
            for path, file in self.folder.files.items():
                if file.size and path not in self._saved_files and (match := pattern.search(path)):
                    self._saved_files.add(path)
                    reader.read_saved_file(Path(path))
                    self._choose()
                    if file.begun_at and self.trace.source in (name, ""):
                        self._note_save(int(match["step"]), now)

    def _filled(self, word: str) -> str:
        return word.replace("{dir}", str(self.folder.path))


def _telling_lines(log: Path) -> tuple[str, ...]:
    """The last ones, but before torchrun's long report, which hides the worker's own error."""
    lines = final_lines(log, 200) if log.exists() else ()
    lines = tuple(each for each in lines if not _SRUN_CHATTER.match(each))
    report = next((n for n, each in enumerate(lines) if _TORCHRUN_REPORT.search(each)), 0)
    return lines[: report or None][-_LINES:]


@contextmanager
def launched(setup: Setup, place: Path, name: str, every: int | None = None) -> Iterator[Launch]:
    """However the block is left, the launch is killed, and its trace is then complete."""
    (place / "run").mkdir(parents=True, exist_ok=True)
    log = place / f"{name}.log"
    env = {"PYTHONUNBUFFERED": "1", **drilling.variables(place, every)}
    if (setup.inputs.progress or setup.source) in (None, "trainer", "lightning"):
        env |= readers.DRAW_EVERY_STEP
    launch = Launch(setup, place, log)
    with process_tree(log, env) as processes:
        try:
            # Ctrl-C must not come between a job's submission and the knowledge of its id.
            with undisturbed():
                launch.start(processes)
            yield launch
        finally:
            if hasattr(launch, "job"):
                with undisturbed():
                    launch.end()
