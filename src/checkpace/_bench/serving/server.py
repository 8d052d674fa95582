"""One life of the server: its launch, and perhaps a snapshot and a restore."""

import itertools
import os
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from checkpace._bench.serving import phases
from checkpace._bench.serving.client import Broken, Client, Failure, NotYet
from checkpace._bench.serving.systems import System
from checkpace._core import processes
from checkpace._core.documents.serve import ServeInputs
from checkpace._core.endings import ending, last_lines
from checkpace._core.errors import quote
from checkpace._core.files import sync_tree
from checkpace._core.stopping import undisturbed
from checkpace._core.wording import span

_POLL_S = 0.01
_BROKEN_S = 30
_STOP_S = 20
_LARGE_BYTES = 50e6


class Server:
    def __init__(
        self,
        inputs: ServeInputs,
        client: Client,
        family: processes.ProcessTree,
        system: System | None,
        folder: Path,
    ) -> None:
        self._inputs, self._client, self._family = inputs, client, family
        self._system, self._folder = system, folder
        self.waiting_for = ""
        """Why it does not count as ready yet, for the progress."""
        self._launched: subprocess.Popen[bytes] | None = None
        self._stop_error = ""
        self._values = {"dir": str(folder), "id": f"checkpace-{os.urandom(6).hex()}"}
        self._logs = (family.log.with_suffix(f".{number}") for number in itertools.count())

    def launch(self) -> tuple[float, dict[str, float], bytes]:
        """The cold start, its phases, and the first answer."""
        self.require_free("before the launch")
        command = self._filled("launch") if self._system else self._inputs.command
        with phases.watching(self._family.log, self._inputs.phases) as seen:
            began = time.monotonic()
            self._launched = process = self._start(command, self._family.log)
            self._values["pid"] = str(process.pid)
            answer = self._first_answer(process, self._family.log, began)
            answered = time.monotonic()
        return answered - began, phases.split(seen, began, answered), answer

    def mapped(self) -> dict[Path, int]:
        """Large files other than libraries, which a snapshot refers to and does not hold."""
        found = {}
        for process in self._family.members():
            with suppress(psutil.Error):
                for each in process.memory_maps():
                    path, size = Path(each.path), each.rss - each.anonymous
                    if size > _LARGE_BYTES and ".so" not in path.name and path.is_file():
                        found[path] = size
        return found

    def snapshot(self, system: System) -> float:
        if system.needs_foreground and self._launched and self._launched.poll() is not None:
            raise Failure("The command has ended. Keep the server in the foreground, as with exec.")
        pids = [each.pid for each in self._family.members()]
        began = time.monotonic()
        system.before_snapshot(pids, self.run)
        self.run(self._filled("snapshot"))
        sync_tree(self._folder)
        snapshot_s = time.monotonic() - began
        if not system.keeps_process:
            self.stop()
            # With no grace period, in which it might remove files that its restore needs.
            self._family.end()
            self.require_free("after the snapshot, so there is nothing to restore")
        return snapshot_s

    def restore(self, system: System) -> tuple[float, bytes]:
        began = time.monotonic()
        process = self._start(self._filled("restore"), log := next(self._logs))
        if system.waits_for_restore:
            self._finish(process, log, self._inputs.timeout_s)
            system.after_restore(self.run)
        answer = self._first_answer(process, log, began)
        return time.monotonic() - began, answer

    def run(self, command: Sequence[str], timeout_s: float | None = None) -> str:
        process = self._start(command, log := next(self._logs))
        self._finish(process, log, timeout_s or self._inputs.timeout_s)
        return log.read_text(encoding="utf-8", errors="replace")

    def stop(self) -> None:
        """For a server that a daemon started, which only the system can end."""
        if self._launched and self._system and self._system.stop:
            with undisturbed():
                try:
                    self.run(self._filled("stop"), _STOP_S)
                except Failure as error:
                    # No harm if the server had already gone.
                    self._stop_error = f" Its stop command failed: {error}"

    def _filled(self, name: str) -> list[str]:
        assert self._system
        return self._system.filled(name, self._inputs.command, self._values)

    def _start(self, command: Sequence[str], log: Path) -> "subprocess.Popen[bytes]":
        try:
            return self._family.start(command, log=log)
        except OSError as error:
            raise Failure(
                f"{quote(command[0])} could not be started: {error.strerror}. No shell reads the "
                "command, so give the program first and each argument apart; env sets variables."
            ) from None

    def _finish(self, process: "subprocess.Popen[bytes]", log: Path, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        # Popen.wait's pauses grow to 50 ms, which the clock would include.
        while process.poll() is None and time.monotonic() < deadline:
            time.sleep(_POLL_S / 5)
        if (status := process.poll()) != 0:
            how = f"ran past {span(timeout_s)}" if status is None else ending(status)
            raise Failure(f"{_named(process)} {how}. {last_lines(log)}")

    def _first_answer(self, process: "subprocess.Popen[bytes]", log: Path, began: float) -> bytes:
        """A command that ends well may have left the server behind it, or with a daemon."""
        deadline, looked, sound = began + self._inputs.timeout_s, began, began
        by_daemon = bool(self._system and self._system.stop)
        while True:
            try:
                answer = self._client.first_answer(max(deadline - time.monotonic(), _POLL_S))
                self.waiting_for = ""
                return answer
            except NotYet as error:
                self.waiting_for = str(error)
                sound = sound if isinstance(error, Broken) else time.monotonic()
            now, status, gone = time.monotonic(), process.poll(), False
            # Looking through all processes is slow, so it is done once a second.
            if status == 0 and not by_daemon and now > looked + 1:
                looked, gone = now, not self._family.members()
            if status or gone:
                raise Failure(
                    f"{_named(process)} {ending(status or 0)} before the server "
                    f"answered. {last_lines(log)}"
                )
            if now > min(deadline, sound + _BROKEN_S):
                limit = f"within --timeout {span(self._inputs.timeout_s)}"
                raise Failure(
                    f"The server did not answer {limit if now > deadline else 'the request'}: "
                    f"{self.waiting_for} {last_lines(self._family.log)}"
                )
            time.sleep(_POLL_S)

    def require_free(self, when: str) -> None:
        deadline = time.monotonic() + 2
        while self._client.is_taken():
            if time.monotonic() > deadline:
                raise Failure(
                    f"Something still listens at {self._client.ready} {when}. Stop it, or use "
                    "another port. A system's stop command must end the server that it started."
                    + self._stop_error
                )
            time.sleep(0.1)


def _named(process: "subprocess.Popen[bytes]") -> str:
    assert isinstance(process.args, list | tuple)
    return " ".join(map(str, process.args[:2]))
