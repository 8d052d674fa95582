"""Run one job as a process of its own. The standard input is a socket to the launcher."""

import os
import signal
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import msgspec

from checkpace._bench.training.messages import FailureReport, SyncRequest, WorkerJob, WorkerReport
from checkpace._core.errors import InputError
from checkpace._core.exits import without_colours
from checkpace._core.locations.base import described
from checkpace._distributed.environment import (
    local_rank,
    master_address,
    torchrun_rank,
    torchrun_world_size,
)


class _LauncherChannel:
    """Talks to the launcher, and ends the worker if the launcher dies.

    It is a socket and not a file, so that a worker can still report a full disk.
    """

    def __init__(self) -> None:
        self._socket = Connection(os.dup(0))
        # A workload that reads its standard input must not take the launcher's messages.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self._received: SimpleQueue[bytes] = SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()
        self.job = msgspec.json.decode(self._received.get(), type=WorkerJob)

    def send(self, message: WorkerReport | SyncRequest) -> None:
        self._socket.send_bytes(msgspec.json.encode(message))

    def sync(self, folder: str) -> None:
        """Have the launcher fsync everything in a folder, and wait until it has."""
        self.send(SyncRequest(folder))
        if error := self._received.get():
            raise OSError(error.decode())

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._received.put(self._socket.recv_bytes())
        # The launcher was killed, so nothing else will end this worker's processes.
        os.killpg(0, signal.SIGKILL)


def main() -> None:
    channel, status = _LauncherChannel(), 0
    try:
        for report in _do_job(channel.job, channel.sync):
            channel.send(report)
    # DCP's errors do not derive from Exception.
    except BaseException as error:
        channel.send(FailureReport(_explain(error), time.time(), isinstance(error, InputError)))
        status = 1
    with suppress(OSError):
        sys.stdout.flush()
    # An engine's threads may never end, and with FSDP on gloo their teardown can abort.
    os._exit(status)


def _do_job(job: WorkerJob, sync: Callable[[str], None]) -> Iterator[WorkerReport]:
    # These import PyTorch. Here, a failure to do so is reported like any other.
    from checkpace._bench.training import fresh, trial
    from checkpace._bench.training.lockstep import RankBarrier

    sys.path += [folder for folder in job.import_path if folder not in sys.path]
    rank, world_size = _join_ranks(job.rendezvous) if job.rendezvous else (0, 1)
    if job.engine:
        yield from trial.EngineTrial(job, job.engine, rank, sync).run()
    else:
        for name in job.engines_to_check:
            trial.import_own_engine(name)
        yield from fresh.run(job, rank, world_size)
    # No rank may close its connections while another is still in a collective.
    RankBarrier().wait()


def _join_ranks(rendezvous: str) -> tuple[int, int]:
    """Start the workers' process group, and return this rank and the world size.

    They meet in torchrun's store, under a prefix that no earlier workers have used.
    """
    import torch

    dist: Any = torch.distributed
    rank, world_size = torchrun_rank(), torchrun_world_size()
    host, port = master_address()
    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(local_rank() % gpus)
    store = dist.TCPStore(host, port, timeout=timedelta(minutes=30))
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if gpus else "gloo",
        store=dist.PrefixStore(rendezvous, store),
        rank=rank,
        world_size=world_size,
    )
    return rank, world_size


def _explain(error: BaseException) -> str:
    """Put an error on one line, with the place where it was raised."""
    if isinstance(error, InputError):
        return str(error)
    # DCP wraps each rank's error in a page of tracebacks.
    for cause, _ in getattr(error, "failures", {}).values():
        error = cause
    text = " ".join(without_colours(described(error)).split())[:1000]
    if frames := traceback.extract_tb(error.__traceback__):
        # The user's own line says more than the library's below it.
        own_frames = [frame for frame in frames if not _is_library(frame.filename)]
        frame = (own_frames or frames)[-1]
        text += f" (at {Path(frame.filename).name}:{frame.lineno})"
    return text.encode(errors="backslashreplace").decode()


def _is_library(filename: str) -> bool:
    """Tell whether code is Python's, an installed package's or ours, or has no file at all."""
    checkpace = str(Path(__file__).parents[2])
    folders = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), checkpace)
    return filename.startswith((*folders, "<"))


if __name__ == "__main__":
    main()
