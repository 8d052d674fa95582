"""A command that starts with sbatch or srun, followed and signalled by its own id alone."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import psutil

from checkpace._core.errors import InputError
from checkpace._core.processes import ProcessTree
from checkpace._core.stopping import undisturbed
from checkpace._drill.jobs.local import Job
from checkpace._drill.scripts import is_script

_ANSWER_WITHIN_S = 120
_GONE_WITHIN_S = 600
_WAITING = ("PENDING", "CONFIGURING")
_ENDED = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT"
_OURS = ("--output", "--error", "--open-mode", "-o", "-e")
_OURS_JOINED = re.compile(r"--(output|error|open-mode)=|-[oe].")
_DROPPED = ("--wait", "-W", "--requeue", "--quiet", "-Q")


def launcher(command: Sequence[str]) -> str | None:
    name = Path(command[0]).name
    return name if name in ("sbatch", "srun") else None


def ask(*command: str) -> str | None:
    """What one of Slurm's programs prints, or None if it fails."""
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            stdin=subprocess.DEVNULL,
            timeout=_ANSWER_WITHIN_S,
            start_new_session=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return None if done.returncode else done.stdout.decode(errors="replace")


def settings(*what: str) -> dict[str, str]:
    """From `scontrol show`. The first of a key counts, as a job's name may imitate a later one."""
    text = re.sub(r"JobName=.*", "", ask("scontrol", "show", *what) or "", count=1)
    return dict(reversed(re.findall(r"(?<!\S)(\w+) *= ?(\S*)", text)))


def _kill_steps(job: str) -> None:
    """Slurm's own cancelling begins with SIGTERM, which would be a notice."""
    ask("scancel", "--signal=STOP", "--full", job)
    steps = (ask("squeue", "--noheader", "--steps", f"--jobs={job}", "--format=%i") or "").split()
    if numbered := [each for each in steps if re.fullmatch(rf"{job}\.[0-9]+", each)]:
        ask("scancel", "--signal=KILL", *numbered)
    ask("scancel", "--signal=KILL", "--batch", job)


class _Slurm(Job):
    facts: dict[str, str]
    """The job's last record."""

    def _cancel(self, job: str) -> None:
        # scancel retries a signal to a job that has not started for a minute and a half.
        if settings("job", job).get("JobState") not in _WAITING:
            _kill_steps(job)
        deadline = time.monotonic() + _GONE_WITHIN_S
        while ask("squeue", "--noheader", f"--jobs={job}", "--format=%i") != "":
            # Slurm forgets a job some minutes after its end, and then calls its id invalid.
            if not settings("job", job) and ask("squeue", "--noheader", "--me") is not None:
                return
            if time.monotonic() > deadline:
                raise InputError(f"Slurm's job {job} did not end. Cancel it: scancel {job}")
            ask("scancel", job)
            time.sleep(0.25)


class Batch(_Slurm):
    def __init__(
        self, family: ProcessTree, command: Sequence[str], *, notify: Sequence[str]
    ) -> None:
        self._notify, self.facts, self._next_look = notify, {}, 0.0
        self._status: int | None = None
        submitted = family.log.with_name(f"{family.log.stem}-sbatch.log")
        ours = [f"--{each}={str(family.log).replace('%', '%%')}" for each in ("output", "error")]
        words = [command[0], "--parsable", "--no-requeue", *ours, *_without_ours(command)]
        self._family, self._submitted, self.began = family, time.monotonic(), None
        try:
            self._process = family.start(words, log=submitted)
            self._process.wait(_ANSWER_WITHIN_S)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise InputError(f"sbatch did not answer ({error}). Check it, and squeue.") from None
        text = submitted.read_text(errors="replace")
        if not (found := re.search(r"(?m)^([0-9]+)(;\S+)?$", text)):
            raise InputError(f"sbatch submitted no job. It said: {' | '.join(text.splitlines())}")
        self.id = found[1]

    def status(self) -> int | None:
        now = time.monotonic()
        # The job opens its output as it starts, which no polling of the controller sees as soon.
        if self.began is None and self._family.log.exists():
            self.began = now
        if self._status is None and now >= self._next_look:
            self._next_look = now + min(max((now - self._submitted) / 30, 0.5), 10)
            self.facts = settings("job", str(self.id)) or self.facts
            state = self.facts.get("JobState", "PENDING")
            self.began = self.began or (None if state in _WAITING else now)
            if state in _ENDED.split():
                code, _, number = self.facts.get("ExitCode", "1:0").partition(":")
                self._status = int(code) or -int(number) or int(state != "COMPLETED")
        return self._status

    def notify(self, number: signal.Signals, workers: Sequence[psutil.Process]) -> None:
        ask("scancel", f"--signal={number.name[3:]}", *self._notify, str(self.id))

    def kill(self) -> None:
        with undisturbed():
            self._cancel(str(self.id))


def own_options(command: Sequence[str]) -> Sequence[str]:
    """sbatch's, which end at the script. Its own arguments follow that."""
    return list(takewhile(lambda word: not is_script(word), command[1:]))


def _without_ours(command: Sequence[str]) -> list[str]:
    options, kept = own_options(command), []
    words = iter(options)
    for word in words:
        if word in _OURS:
            next(words, None)
        elif word not in _DROPPED and not _OURS_JOINED.match(word):
            kept.append(word)
    return [*kept, *command[1 + len(options) :]]


class Step(_Slurm):
    """Inside the user's own allocation it is only a step, and the job is never touched."""

    def __init__(self, family: ProcessTree, command: Sequence[str]) -> None:
        inside = os.environ.keys() & {"SLURM_JOB_ID", "SLURM_JOBID"}
        self._owns_job = not inside and not any(each.startswith("--jobid") for each in command)
        self._step: str | None = None
        self.facts = {}
        super().__init__(family, [command[0], "--verbose", "--unbuffered", *command[1:]])
        self.began = None

    def status(self) -> int | None:
        if self._step is None:
            self._read_ids()
        return super().status()

    def _read_ids(self) -> None:
        """Up to its line of launching, all that the log holds is srun's own."""
        with self._family.log.open(errors="replace") as log:
            for line in log:
                if found := re.match(r"srun: (?:job |jobid )([0-9]+)(?: queued|:)", line):
                    self.id = self.id or found[1]
                if found := re.match(r"srun: launching (?:StepId=)?(([0-9]+)\.[0-9]+) ", line):
                    self._step, self.id, self.began = found[1], found[2], time.monotonic()
                    self.facts = settings("job", self.id)
                    return

    def notify(self, number: signal.Signals, workers: Sequence[psutil.Process]) -> None:
        ask("scancel", f"--signal={number.name[3:]}", str(self._step))

    def kill(self) -> None:
        with undisturbed():
            try:
                if self.status() is None and self._step:
                    ask("scancel", "--signal=KILL", self._step)
                    with suppress(subprocess.TimeoutExpired):
                        self._process.wait(_ANSWER_WITHIN_S)
            finally:
                # SIGTERM makes an srun that still waits give its request back.
                self._family.end(grace_s=10)
                self.status()
                if self.id and self._owns_job:
                    self._cancel(self.id)
