"""Launch a timed process on every rank, and collect what they answer."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from threading import Thread
from typing import Any, TypeVar

import msgspec

from checkpace._bench.training.messages import Answer, Failed, Job, Saved, Sync
from checkpace._core import processes
from checkpace._core.endings import ending, last_lines
from checkpace._core.files import sync_tree
from checkpace._core.locations.base import described
from checkpace._core.wording import span

T = TypeVar("T")
_POLL_S = 0.2


class Launchers:
    """The benchmark's own process on each rank. It holds no GPU."""

    def __init__(self, timeout_s: float) -> None:
        self.rank, self.size = 0, int(os.environ.get("WORLD_SIZE") or 1)
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        self.leads_node = os.environ.get("LOCAL_RANK", "0") == "0"
        self._timeout_s, self._launched = timeout_s, 0
        self.digests: dict[str, int] = {}
        """Of this rank's last save."""
        self._ranks: Any = None
        self._store: Any = None
        if self.size > 1:
            import torch.distributed as dist

            from checkpace._store.ranks import Ranks

            if not dist.is_initialized():
                dist.init_process_group("gloo")
            self._store = dist.distributed_c10d._get_default_store()
            self._ranks = Ranks(distributed=True, timeout_s=2 * timeout_s + 600)
            self.rank = self._ranks.rank

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Each rank's result, on every rank. One's error is raised on all."""
        if self._ranks is None:
            return [work()]
        from checkpace._store.ranks import Lost

        try:
            return list(self._ranks.decide(work, list))
        except Lost:
            # The launcher is ending the job, and its signal has yet to arrive here.
            raise KeyboardInterrupt from None

    def run(self, job: Job, local: Path, name: str) -> list[list[Answer]]:
        """What each rank answered, a failure included."""
        self._launched += 1
        job.meeting = f"{name}/{self._launched}" * (self.size > 1)
        job.import_path = list(map(os.fspath, sys.path))
        self.gather(lambda: None)
        return self.gather(lambda: self._run(job, local / f"rank-{self.rank}.log"))

    def _run(self, job: Job, log: Path) -> list[Answer]:
        answers: list[Answer] = []
        try:
            log.write_bytes(b"")
            # A process that is killed cannot remove its own temporary files.
            with processes.process_tree(log, {"TMPDIR": str(log.parent)}) as family:
                self._follow(job, family, answers)
        except OSError as error:
            answers.append(Failed(f"Its process could not be started: {error}", 0))
        for each in answers:
            if isinstance(each, Saved):
                self.digests, each.digests = each.digests, {}
            elif isinstance(each, Failed) and self.size > 1:
                each.message = f"On rank {self.rank}: {each.message}"
        if self._store and any(isinstance(each, Failed) for each in answers):
            self._store.set(f"{job.meeting}/failed", "")
        return answers

    def _follow(self, job: Job, family: processes.ProcessTree, answers: list[Answer]) -> None:
        ours, theirs = Pipe()
        with ours, theirs:
            job.launched_s = time.monotonic()
            # -P, so that a file in the working folder cannot shadow a library.
            command = [sys.executable, "-P", "-m", f"{__package__}.worker"]
            process = family.start(command, stdin=theirs.fileno())
            # On a thread, since a process that dies at once would never read a large one.
            Thread(target=_send, args=[ours, msgspec.json.encode(job)], daemon=True).start()
            while True:
                status = process.poll()
                while ours.poll(0 if status is not None else _POLL_S):
                    message = msgspec.json.decode(ours.recv_bytes(), type=Answer | Sync)
                    if isinstance(message, Sync):
                        ours.send_bytes(_sync(message.folder))
                    else:
                        answers.append(message)
                if status is not None:
                    break
                if time.monotonic() - job.launched_s > self._timeout_s:
                    late = f"Its {_doing(job, answers)} outlasted --timeout {span(self._timeout_s)}"
                    return answers.append(Failed(late, time.time()))
                if self._store and self._store.check([f"{job.meeting}/failed"]):
                    return None
        if status and not any(isinstance(each, Failed) for each in answers):
            # At 0, so that it comes before the errors that it caused on the other ranks.
            last = last_lines(family.log, 4)
            answers.append(Failed(f"Its process {ending(status)}. {last}", 0))
        return None


def _doing(job: Job, answers: list[Answer]) -> str:
    if not job.engine:
        return "process"
    return "restore" if job.expected and not answers else "training and saving"


def _send(channel: Connection, data: bytes) -> None:
    with suppress(OSError):
        channel.send_bytes(data)


def _sync(folder: str) -> bytes:
    try:
        sync_tree(Path(folder))
    except OSError as error:
        return f"fsync failed: {described(error)}".encode(errors="replace")
    return b""


def failure(answers: list[list[Answer]]) -> Failed | None:
    """The first, as the others are its echoes."""
    failed = (each for rank in answers for each in rank if isinstance(each, Failed))
    return min(failed, key=lambda each: each.at_s, default=None)


def of_kind(answers: list[list[Answer]], kind: type[T]) -> list[T]:
    """Every rank's answer of that kind, or none unless all gave one."""
    found: list[T] = [each for rank in answers for each in rank if isinstance(each, kind)]
    return found if len(found) == len(answers) else []
