"""One life of the server: its launch, and perhaps a snapshot and a restore."""

import itertools
import os
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from checkpace._bench.serving import phases
from checkpace._bench.serving.client import Client, Failure, NotYet
from checkpace._bench.serving.systems import System
from checkpace._core import processes
from checkpace._core.documents.serve import ServeInputs
from checkpace._core.files import sync_tree
from checkpace._core.stopping import undisturbed
from checkpace._core.wording import span

_POLL_S = 0.01
_TELL_S = 10
_STOP_S = 20
_LARGE_BYTES = 50e6


class Server:
    def __init__(
        self,
        inputs: ServeInputs,
        client: Client,
        family: processes.Family,
        system: System | None,
        folder: Path,
        tell: Callable[[str], None],
    ) -> None:
        self._inputs, self._client, self._family = inputs, client, family
        self._system, self._folder, self._tell = system, folder, tell
        self._values = {"dir": str(folder), "id": f"checkpace-{os.urandom(6).hex()}"}
        self._logs = (family.log.with_suffix(f".{number}") for number in itertools.count())

    def launch(self) -> tuple[float, dict[str, float], bytes]:
        """The cold start, its phases, and the first answer."""
        self._require_free("before the launch")
        command = self._filled("launch") if self._system else self._inputs.command
        with phases.watching(self._family.log, self._inputs.phases) as seen:
            began = time.monotonic()
            process = self._start(command, self._family.log)
            self._values["pid"] = str(process.pid)
            answer = self._first_answer(process, self._family.log, began)
            answered = time.monotonic()
        return answered - began, phases.split(seen, began, answered), answer

    def mapped(self) -> dict[str, int]:
        """Large files other than libraries, which a snapshot refers to and does not hold."""
        found = {}
        for process in self._family.members():
            with suppress(psutil.Error):
                for each in process.memory_maps():
                    name, size = Path(each.path).name, each.rss - each.anonymous
                    if size > _LARGE_BYTES and ".so" not in name and Path(each.path).is_file():
                        found[name] = size
        return found

    def snapshot(self, system: System) -> float:
        pids = [each.pid for each in self._family.members()]
        began = time.monotonic()
        system.before_snapshot(pids, self.run)
        self.run(self._filled("snapshot"))
        sync_tree(self._folder)
        snapshot_s = time.monotonic() - began
        if not system.keeps_process:
            self.stop()
            self._family.end()
            self._require_free("after the snapshot, so there is nothing to restore")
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
        with undisturbed(), suppress(Failure):
            if "pid" in self._values and self._system and self._system.stop:
                self.run(self._filled("stop"), _STOP_S)

    def _filled(self, name: str) -> list[str]:
        assert self._system
        return self._system.filled(name, self._inputs.command, self._values)

    def _start(self, command: Sequence[str], log: Path) -> "subprocess.Popen[bytes]":
        try:
            return self._family.start(command, log=log)
        except OSError as error:
            raise Failure(f"{command[0]} could not be started: {error.strerror}.") from None

    def _finish(self, process: "subprocess.Popen[bytes]", log: Path, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        # Popen.wait's pauses grow to 50 ms, which the clock would include.
        while process.poll() is None and time.monotonic() < deadline:
            time.sleep(_POLL_S / 5)
        if (status := process.poll()) != 0:
            how = f"ran past {span(timeout_s)}" if status is None else processes.ending(status)
            raise Failure(f"{_named(process)} {how}. {processes.last_lines(log)}")

    def _first_answer(self, process: "subprocess.Popen[bytes]", log: Path, began: float) -> bytes:
        """A command that ends well may have left the server behind it, or with a daemon."""
        deadline, tell_at, looked = began + self._inputs.timeout_s, began + _TELL_S, began
        by_daemon = bool(self._system and self._system.stop)
        while True:
            try:
                return self._client.first_answer(max(deadline - time.monotonic(), _POLL_S))
            except NotYet as error:
                reason = str(error)
            now, status, gone = time.monotonic(), process.poll(), False
            # Looking through all processes is slow, so it is done once a second.
            if status == 0 and not by_daemon and now > looked + 1:
                looked, gone = now, not self._family.members()
            if status or gone:
                raise Failure(
                    f"{_named(process)} {processes.ending(status or 0)} before the server "
                    f"answered. {processes.last_lines(log)}"
                )
            if now > deadline:
                raise Failure(
                    f"The server did not answer within --timeout {span(self._inputs.timeout_s)}: "
                    f"{reason} {processes.last_lines(self._family.log)}"
                )
            if now > tell_at:
                tell_at = now + max(_TELL_S, now - began)
                self._tell(f"waiting; {reason}")
            time.sleep(_POLL_S)

    def _require_free(self, when: str) -> None:
        deadline = time.monotonic() + 2
        while self._client.is_taken():
            if time.monotonic() > deadline:
                raise Failure(
                    f"Something still listens at {self._client.ready} {when}. Stop it, or use "
                    "another port. A system's stop command must end the server that it started."
                )
            time.sleep(0.1)


def _named(process: "subprocess.Popen[bytes]") -> str:
    assert isinstance(process.args, list | tuple)
    return " ".join(map(str, process.args[:2]))
