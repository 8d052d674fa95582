"""Start commands, and end them with all that they started, and nothing else."""

import ctypes
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from checkpace._core.stopping import undisturbed

_MARK = "CHECKPACE_FAMILY"
_SET_SUBREAPER, _GET_SUBREAPER = 36, 37
# A process that holds hundreds of GB, or a GPU, takes a while to go.
_DYING_S = 120


class Family:
    """A process can leave its parent, its session or its environment, so all three are followed."""

    def __init__(self, log: Path, env: Mapping[str, str]) -> None:
        self.log = log
        self._token = os.urandom(8).hex()
        self._env = {**os.environ, **env, _MARK: self._token}
        self._started: list[subprocess.Popen[bytes]] = []
        self._sessions: set[int] = set()
        self._alone = threading.active_count() == 1 and not psutil.Process().children()
        """Whether every orphan that comes to this process must be of this family."""
        self._known: set[psutil.Process] = set()

    def start(
        self, command: Sequence[str], *, log: Path | None = None, stdin: int = subprocess.DEVNULL
    ) -> "subprocess.Popen[bytes]":
        """In a session of its own, where Ctrl-C does not reach it and it holds no terminal."""
        with undisturbed(), (log or self.log).open("ab") as output:
            process = subprocess.Popen(
                command,
                stdin=stdin,
                stdout=output,
                stderr=output,
                env=self._env,
                start_new_session=True,
            )
            self._started.append(process)
            self._sessions.add(process.pid)
        return process

    def members(self) -> list[psutil.Process]:
        """Those that still run."""
        self._known = {each for each in self._known if each.is_running()}
        # Not process_iter, whose cache would hide a process that was restored under its old id.
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                each = psutil.Process(pid)
                # An orphan becomes our child. Without that test, a reused id could mislead.
                ours = each.ppid() == os.getpid() and (
                    self._alone or os.getsid(pid) in self._sessions
                )
                if ours or each.environ().get(_MARK) == self._token:
                    self._known.add(each)
        for each in list(self._known):
            with suppress(psutil.Error):
                self._known.update(each.children(recursive=True))
        return [each for each in self._known if _runs(each)]

    def freeze(self) -> None:
        """Stop those last seen by `members`, at once, so that none reacts to another's death."""
        for each in self._known:
            with suppress(psutil.Error):
                each.suspend()

    def end(self, grace_s: float = 0) -> None:
        """Kill and reap, so that the ids are free again. More may be started afterwards.

        With a grace period they get SIGTERM first, to remove their shared memory and locks.
        """
        with undisturbed():
            for each in self.members() if grace_s else ():
                with suppress(psutil.Error):
                    each.terminate()
                    each.resume()
            deadline = time.monotonic() + grace_s
            while time.monotonic() < deadline and self.members():
                time.sleep(0.02)
            deadline += _DYING_S
            while (alive := self.members()) and time.monotonic() < deadline:
                for each in alive:
                    with suppress(psutil.Error):
                        each.kill()
                time.sleep(0.02)
            for process in self._started:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(deadline - time.monotonic(), 0))
                if process.stdin:
                    process.stdin.close()
            psutil.wait_procs([each for each in self._known if each.is_running()], timeout=5)
            self._known.clear()
            self._started.clear()


def _runs(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        # A first thread that has ended shows as a zombie while the others still hold the files.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False


@contextmanager
def family(log: Path, env: Mapping[str, str], grace_s: float = 0) -> Iterator[Family]:
    with _reaping_orphans():
        started = Family(log, env)
        try:
            yield started
        finally:
            started.end(grace_s)


@contextmanager
def _reaping_orphans() -> Iterator[None]:
    """A container's first process may never reap them, and their ids would stay taken."""
    if sys.platform != "linux":
        yield
        return
    prctl, before = ctypes.CDLL(None).prctl, ctypes.c_int()
    prctl(_GET_SUBREAPER, ctypes.byref(before))
    prctl(_SET_SUBREAPER, ctypes.c_ulong(1))
    try:
        yield
    finally:
        prctl(_SET_SUBREAPER, ctypes.c_ulong(before.value))
