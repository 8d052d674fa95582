"""Launch a worker on every rank, and collect its reports."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from threading import Thread
from typing import Any, TypeVar

import msgspec

from checkpace._bench.training.messages import (
    FailureReport,
    SaveReport,
    SyncRequest,
    WorkerJob,
    WorkerReport,
)
from checkpace._core import processes
from checkpace._core.exits import describe_exit, last_lines
from checkpace._core.files import sync_tree
from checkpace._core.locations.base import described
from checkpace._core.wording import format_duration
from checkpace._distributed.environment import (
    leads_a_machine,
    local_world_size,
    torchrun_world_size,
)

T = TypeVar("T")
_POLL_S = 0.2
_BEFORE_ALL_ERRORS = 0
"""The time given to a worker's death, so that it sorts before the errors that it causes."""


@dataclass
class JobReports:
    """Holds what the workers of one job reported."""

    by_rank: list[list[WorkerReport]]
    own_digests: dict[str, str]
    """The digests of the state that this rank's worker saved, if it saved."""

    def first_failure(self) -> FailureReport | None:
        """Return the earliest failure, since any later one is likely to follow from it."""
        return min(self._all(FailureReport), key=lambda failure: failure.at_s, default=None)

    def from_every_rank(self, kind: type[T]) -> list[T]:
        """Return each rank's report of this kind, or an empty list unless every rank sent one."""
        reports = self._all(kind)
        return reports if len(reports) == len(self.by_rank) else []

    def _all(self, kind: type[T]) -> list[T]:
        return [report for rank in self.by_rank for report in rank if isinstance(report, kind)]


class WorkerLauncher:
    """Starts this rank's workers. Every rank has one, and makes the same calls. It holds no GPU."""

    def __init__(self, timeout_s: float) -> None:
        self.rank, self.world_size = 0, torchrun_world_size()
        self.local_size = local_world_size()
        self.leads_node = leads_a_machine()
        self._timeout_s, self._launches = timeout_s, 0
        self._ranks: Any = None
        self._torchrun_store: Any = None
        if self.world_size > 1:
            # A launcher that is alone has no need of PyTorch, which is slow to import.
            import torch.distributed as dist

            from checkpace._distributed.ranks import Ranks

            if not dist.is_initialized():
                dist.init_process_group("gloo")
            self._torchrun_store = dist.distributed_c10d._get_default_store()
            self._ranks = Ranks(distributed=True, timeout_s=2 * timeout_s + 600)
            self.rank = self._ranks.rank

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Call `work` on every rank, and give every rank all of the results, or any one's error."""
        if self._ranks is None:
            return [work()]
        from checkpace._distributed.ranks import Lost

        try:
            return list(self._ranks.gather_and_broadcast(work, list))
        except Lost:
            # torchrun is ending the job, and its signal has yet to arrive here.
            raise KeyboardInterrupt from None

    def run(self, job: WorkerJob, temporary: Path, benchmark_name: str) -> JobReports:
        """Run the job in a new worker on every rank. A worker's failure is reported, not raised."""
        self._launches += 1
        if self.world_size > 1:
            job.rendezvous = f"{benchmark_name}/{self._launches}"
        job.import_path = [os.fspath(folder) for folder in sys.path]
        own_digests: dict[str, str] = {}

        def run_here() -> list[WorkerReport]:
            reports = self._run_worker(job, temporary / f"rank-{self.rank}.log")
            for report in reports:
                if isinstance(report, SaveReport):
                    # There is a digest for every tensor, and no other rank has a use for them.
                    own_digests.update(report.digests)
                    report.digests = {}
                elif isinstance(report, FailureReport) and self.world_size > 1:
                    report.message = f"On rank {self.rank}: {report.message}"
                    # The other ranks' workers may be waiting for this one, and must be ended.
                    self._torchrun_store.set(f"{job.rendezvous}/failed", "")
            return reports

        # The ranks launch together, since the restore's clock starts at the launch.
        self.gather(lambda: None)
        return JobReports(self.gather(run_here), own_digests)

    def _run_worker(self, job: WorkerJob, log: Path) -> list[WorkerReport]:
        reports: list[WorkerReport] = []
        try:
            log.write_bytes(b"")
            # A worker that is killed cannot remove its temporary files, so they go in our folder.
            with processes.process_tree(log, {"TMPDIR": str(log.parent)}) as tree:
                if failure := self._follow_worker(job, tree, reports):
                    reports.append(failure)
        except OSError as error:
            message = f"Its process could not be started: {error}"
            reports.append(FailureReport(message, _BEFORE_ALL_ERRORS))
        return reports

    def _follow_worker(
        self, job: WorkerJob, tree: processes.ProcessTree, reports: list[WorkerReport]
    ) -> FailureReport | None:
        """Start a worker and add to `reports` until it ends. Return a failure that it left unsaid.

        The worker may still be running on return, and the caller ends it.
        """
        ours, theirs = Pipe()
        with ours, theirs:
            job.launched_s = time.monotonic()
            # With -P, a file in the working folder cannot shadow a library.
            command = [sys.executable, "-P", "-m", f"{__package__}.worker"]
            process = tree.start(command, stdin=theirs.fileno())
            # A large job would block the sender for good if the worker died before reading it.
            Thread(target=_send, args=[ours, msgspec.json.encode(job)], daemon=True).start()
            while process.poll() is None:
                _receive(ours, reports, _POLL_S)
                if time.monotonic() - job.launched_s > self._timeout_s:
                    late = (
                        f"Its {_stage(job, reports)} outlasted --timeout "
                        f"{format_duration(self._timeout_s)}"
                    )
                    return FailureReport(late, time.time())
                if self._has_failed_elsewhere(job):
                    return None
            _receive(ours, reports, 0)
        if process.returncode and not any(isinstance(report, FailureReport) for report in reports):
            message = f"Its process {describe_exit(process.returncode)}. {last_lines(tree.log, 4)}"
            return FailureReport(message, _BEFORE_ALL_ERRORS)
        return None

    def _has_failed_elsewhere(self, job: WorkerJob) -> bool:
        return self.world_size > 1 and self._torchrun_store.check([f"{job.rendezvous}/failed"])


def _send(channel: Connection, data: bytes) -> None:
    with suppress(OSError):
        channel.send_bytes(data)


def _receive(channel: Connection, reports: list[WorkerReport], wait_s: float) -> None:
    """Take a worker's reports and serve its requests, until it has been silent for `wait_s`."""
    while channel.poll(wait_s):
        message = msgspec.json.decode(channel.recv_bytes(), type=WorkerReport | SyncRequest)
        if isinstance(message, SyncRequest):
            channel.send_bytes(_sync(message.folder))
        else:
            reports.append(message)


def _sync(folder: str) -> bytes:
    """Serve a `SyncRequest`, and return the reply."""
    try:
        sync_tree(Path(folder))
    except OSError as error:
        return f"fsync failed: {described(error)}".encode(errors="replace")
    return b""


def _stage(job: WorkerJob, reports: list[WorkerReport]) -> str:
    """Name what a worker is busy with, going by what it has reported so far."""
    if not job.engine:
        return "process"
    if job.expected_digests and not reports:
        return "restore"
    return "training and saving"
