"""Take the server through one launch and, under a system, a snapshot and a restore."""

import itertools
import os
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from checkpace._bench.serving import phases
from checkpace._bench.serving.client import Client, NotReady, RequestRaised, ServingError
from checkpace._bench.serving.systems import System
from checkpace._core import processes
from checkpace._core.documents.serve import ServeInputs
from checkpace._core.errors import quote
from checkpace._core.exits import describe_exit, last_lines
from checkpace._core.files import sync_tree
from checkpace._core.stopping import undisturbed
from checkpace._core.wording import format_duration

_POLL_S = 0.01
_REQUEST_ERRORS_S = 30
"""A server that keeps raising errors on the request is given up on after this long."""
_STOP_TIMEOUT_S = 20
_LARGE_FILE_BYTES = 50e6


class _StartedCommand(NamedTuple):
    """This is a command that has been started, with the file that takes its output."""

    process: "subprocess.Popen[bytes]"
    name: str
    log: Path


class Server:
    """Runs the server's command and the system's, and raises `ServingError` if one fails.

    `system` is None for the baseline. `folder` is where the snapshot goes.
    """

    def __init__(
        self,
        inputs: ServeInputs,
        client: Client,
        tree: processes.ProcessTree,
        system: System | None,
        folder: Path,
    ) -> None:
        self._inputs, self._client, self._tree = inputs, client, tree
        self._system, self._folder = system, folder
        self.waiting_for = ""
        """Why the server does not count as ready yet. It is shown with the progress."""
        self._launched: _StartedCommand | None = None
        self._stop_error = ""
        self._placeholders = {"dir": str(folder), "id": f"checkpace-{os.urandom(6).hex()}"}
        self._logs = (tree.log.with_suffix(f".{number}") for number in itertools.count())

    def launch(self) -> tuple[float, dict[str, float], bytes]:
        """Launch the server. Return the cold start's time, its phases and the first answer."""
        self.require_free_port("before the launch")
        command = self._system_command("launch") if self._system else self._inputs.command
        with phases.watching(self._tree.log, self._inputs.phases) as matched_at:
            began = time.monotonic()
            self._launched = self._start(command, self._tree.log)
            self._placeholders["pid"] = str(self._launched.process.pid)
            answer = self._wait_for_answer(self._launched, began)
            answered = time.monotonic()
        return answered - began, phases.durations(matched_at, began, answered), answer

    def mapped_files(self) -> dict[Path, int]:
        """Return the resident bytes of each large file, other than a library, that is mapped.

        A snapshot may refer to such a file without holding it.
        """
        sizes = {}
        for process in self._tree.members():
            with suppress(psutil.Error):
                for mapping in process.memory_maps():
                    path, size = Path(mapping.path), mapping.rss - mapping.anonymous
                    if size > _LARGE_FILE_BYTES and ".so" not in path.name and path.is_file():
                        sizes[path] = size
        return sizes

    def snapshot(self) -> float:
        """Take the snapshot, and return its time. Then end the server, unless it only sleeps."""
        system = self._system
        assert system
        assert self._launched
        if system.needs_foreground and self._launched.process.poll() is not None:
            raise ServingError(
                "The command has ended. Keep the server in the foreground, as with exec."
            )
        pids = [process.pid for process in self._tree.members()]
        began = time.monotonic()
        system.before_snapshot(pids, self.run)
        self.run(self._system_command("snapshot"))
        sync_tree(self._folder)
        snapshot_s = time.monotonic() - began
        if not system.keeps_process:
            self.run_stop_command()
            # It gets no grace period, in which it might remove files that its restore needs.
            self._tree.end()
            self.require_free_port("after the snapshot, so there is nothing to restore")
        return snapshot_s

    def restore(self) -> tuple[float, bytes]:
        """Restore the snapshot. Return the time until the first answer, and that answer."""
        assert self._system
        began = time.monotonic()
        restoring = self._start(self._system_command("restore"), next(self._logs))
        if self._system.waits_for_restore:
            _wait_for_success(restoring, self._inputs.timeout_s)
            self._system.after_restore(self.run)
        answer = self._wait_for_answer(restoring, began)
        return time.monotonic() - began, answer

    def run(self, command: Sequence[str], timeout_s: float | None = None) -> str:
        """Run a command to its end, and return its output."""
        started = self._start(command, next(self._logs))
        _wait_for_success(started, timeout_s or self._inputs.timeout_s)
        return started.log.read_text(encoding="utf-8", errors="replace")

    def run_stop_command(self) -> None:
        """Have the system end a server that its daemon started. Do nothing for another server."""
        if not (self._launched and self._is_run_by_daemon):
            return
        with undisturbed():
            try:
                self.run(self._system_command("stop"), _STOP_TIMEOUT_S)
            except ServingError as error:
                # The server may have gone already, so this matters only if the port stays taken.
                self._stop_error = f" Its stop command failed: {error}"

    def require_free_port(self, when: str) -> None:
        """Raise if something listens at the server's address, since it would be timed instead."""
        deadline = time.monotonic() + 2
        while self._client.is_port_taken():
            if time.monotonic() > deadline:
                raise ServingError(
                    f"Something still listens at {self._client.ready_url} {when}. Stop it, or use "
                    "another port. A system's stop command must end the server that it started."
                    + self._stop_error
                )
            time.sleep(0.1)

    @property
    def _is_run_by_daemon(self) -> bool:
        return bool(self._system and self._system.stop)

    def _system_command(self, name: str) -> list[str]:
        assert self._system
        return self._system.filled(name, self._inputs.command, self._placeholders)

    def _start(self, command: Sequence[str], log: Path) -> _StartedCommand:
        try:
            return _StartedCommand(self._tree.start(command, log=log), " ".join(command[:2]), log)
        except OSError as error:
            raise ServingError(
                f"{quote(command[0])} could not be started: {error.strerror}. No shell reads the "
                "command, so give the program first and each argument apart; env sets variables."
            ) from None

    def _wait_for_answer(self, command: _StartedCommand, began: float) -> bytes:
        """Poll the server that `command` starts until it answers, dies or runs out of time."""
        deadline = began + self._inputs.timeout_s
        errors_since = last_search = began
        while True:
            try:
                answer = self._client.first_answer(max(deadline - time.monotonic(), _POLL_S))
            except NotReady as error:
                self.waiting_for = str(error)
                if not isinstance(error, RequestRaised):
                    errors_since = time.monotonic()
            else:
                self.waiting_for = ""
                return answer

            now, status = time.monotonic(), command.process.poll()
            has_died = status not in (None, 0)
            # A command that succeeds may have left the server running, by itself or under a daemon.
            # The search for its processes is slow, so it is made only once a second.
            if status == 0 and not self._is_run_by_daemon and now > last_search + 1:
                last_search = now
                has_died = not self._tree.members()
            if has_died:
                raise ServingError(
                    f"{command.name} {describe_exit(status or 0)} before the server answered. "
                    f"{last_lines(command.log)}"
                )
            if now > deadline:
                raise self._no_answer(f"within --timeout {format_duration(self._inputs.timeout_s)}")
            if now > errors_since + _REQUEST_ERRORS_S:
                raise self._no_answer("the request")
            time.sleep(_POLL_S)

    def _no_answer(self, what: str) -> ServingError:
        return ServingError(
            f"The server did not answer {what}: {self.waiting_for} {last_lines(self._tree.log)}"
        )


def _wait_for_success(command: _StartedCommand, timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    # Popen.wait sleeps for up to 50 ms between its polls, which the clock would include.
    while command.process.poll() is None and time.monotonic() < deadline:
        time.sleep(_POLL_S / 5)
    status = command.process.poll()
    if status != 0:
        how = f"ran past {format_duration(timeout_s)}" if status is None else describe_exit(status)
        raise ServingError(f"{command.name} {how}. {last_lines(command.log)}")
