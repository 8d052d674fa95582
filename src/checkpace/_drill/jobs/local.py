"""A command that runs on this machine, and one that the user's own command interrupts."""

import shlex
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from checkpace._core.endings import ending, last_lines
from checkpace._core.errors import InputError
from checkpace._core.processes import ProcessTree

_INTERRUPT_WITHIN_S = 120
_EXIT_WITHIN_S = 30


class Job:
    """Its output goes to the family's log."""

    id: str | None = None

    def __init__(self, family: ProcessTree, command: Sequence[str]) -> None:
        self._family = family
        self.began: float | None = time.monotonic()
        """None while it waits in a queue."""
        try:
            self._process = family.start(command)
        except (OSError, ValueError) as error:
            raise InputError(
                f"{command[0]} cannot be started ({getattr(error, 'strerror', error)}). Check the "
                "command after --"
            ) from None

    def status(self) -> int | None:
        return self._process.poll()

    def processes(self) -> list[psutil.Process]:
        """Call it before `kill`, which can then stop them without a search."""
        return self._family.members()

    def loader_workers(self) -> list[psutil.Process]:
        return list(filter(_loads_data, self.processes()))

    def notify(self, number: signal.Signals, workers: Sequence[psutil.Process]) -> None:
        self._process.send_signal(number)
        for each in workers:
            with suppress(psutil.Error):
                each.send_signal(number)

    def kill(self) -> None:
        """With no warning. Nothing of the job is left afterwards."""
        self._family.freeze()
        self._family.end()


def _loads_data(process: psutil.Process) -> bool:
    """Slurm and torchrun signal these along with the process that trains."""
    with suppress(psutil.Error):
        if process.name() == "pt_data_worker":
            return True
        parent = process.parent()
        if parent and "python" in Path(process.exe()).name:
            return process.cmdline() == parent.cmdline()
    return False


class Delegated(Job):
    """Another scheduler's job, for which the command is only a client."""

    def __init__(
        self,
        family: ProcessTree,
        command: Sequence[str],
        interrupt: str,
        folder: Path,
        *,
        detaches: bool,
    ) -> None:
        super().__init__(family, command)
        self._interrupt, self._folder, self._detaches = interrupt, folder, detaches
        self._killed = False

    def status(self) -> int | None:
        status = super().status()
        return None if status == 0 and self._detaches and not self._killed else status

    def notify(self, number: signal.Signals, workers: Sequence[psutil.Process]) -> None:
        self._send(number)

    def kill(self) -> None:
        try:
            if not self._killed and self.status() is None:
                self._killed = True
                self._send(signal.SIGKILL)
                self._process.wait(_EXIT_WITHIN_S)
        except subprocess.TimeoutExpired:
            raise InputError(
                f"The command still ran {_EXIT_WITHIN_S}s after --interrupt-command. Make that end "
                "the job, and check that none is left with your scheduler."
            ) from None
        finally:
            super().kill()

    def _send(self, number: signal.Signals) -> None:
        values = {"dir": self._folder, "pid": self._process.pid, "signal": number.name[3:]}
        text = self._interrupt
        for name, value in values.items():
            text = text.replace(f"{{{name}}}", shlex.quote(str(value)))
        log = self._family.log.with_name("interrupt.log")
        try:
            status = self._family.start(["sh", "-c", text], log=log).wait(_INTERRUPT_WITHIN_S)
        except subprocess.TimeoutExpired:
            status = None
        # The job may have ended by itself in the same moment.
        if status != 0 and (self._detaches or self._process.poll() is None):
            raise InputError(
                f"--interrupt-command {'did not return' if status is None else ending(status)}. "
                f"Mend it, and check that no job is left with your scheduler. {last_lines(log)}"
            )
