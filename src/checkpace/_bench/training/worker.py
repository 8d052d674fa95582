"""The entry of each timed process. Its standard input is a socket to the benchmark."""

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

from checkpace._bench.training.messages import Answer, Failed, Job, Sync
from checkpace._core.endings import without_colours
from checkpace._core.errors import InputError
from checkpace._core.locations.base import described


class _Channel:
    def __init__(self) -> None:
        # Not a file, which a full disk would refuse.
        self._socket = Connection(os.dup(0))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self._replies: SimpleQueue[bytes] = SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()
        self.job = msgspec.json.decode(self._replies.get(), type=Job)

    def send(self, message: Answer | Sync) -> None:
        self._socket.send_bytes(msgspec.json.encode(message))

    def sync(self, folder: str) -> None:
        self.send(Sync(folder))
        if error := self._replies.get():
            raise OSError(error.decode())

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._replies.put(self._socket.recv_bytes())
        # The benchmark was killed.
        os.killpg(0, signal.SIGKILL)


def main() -> None:
    channel, status = _Channel(), 0
    try:
        for answer in _answers(channel.job, channel.sync):
            channel.send(answer)
    # DCP's errors are not Exceptions.
    except BaseException as error:
        channel.send(Failed(_explained(error), time.time(), isinstance(error, InputError)))
        status = 1
    with suppress(OSError):
        sys.stdout.flush()
    # An engine's threads may never end, and with FSDP on gloo their teardown can abort.
    os._exit(status)


def _answers(job: Job, sync: Callable[[str], None]) -> Iterator[Answer]:
    from checkpace._bench.training import fresh, trial
    from checkpace._bench.training.team import Team

    sys.path += [each for each in job.import_path if each not in sys.path]
    rank, ranks = _join(job.meeting) if job.meeting else (0, 1)
    if job.engine:
        yield from trial.Trial(job, job.engine, rank, sync).answers()
    else:
        for name in job.own_engines:
            trial.own_engine(name)
        yield from fresh.answers(job, rank, ranks)
    # No rank may close its connections while another is still in a collective.
    Team().all()


def _join(meeting: str) -> tuple[int, int]:
    """Through the launcher's own store, under a prefix that no other process has used."""
    import torch

    dist: Any = torch.distributed
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % gpus)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if gpus else "gloo",
        store=dist.PrefixStore(meeting, dist.TCPStore(host, port, timeout=timedelta(minutes=30))),
        rank=rank,
        world_size=ranks,
    )
    return rank, ranks


def _explained(error: BaseException) -> str:
    if isinstance(error, InputError):
        return str(error)
    # DCP wraps each rank's error in a page of tracebacks.
    for cause, _ in getattr(error, "failures", {}).values():
        error = cause
    frames = traceback.extract_tb(error.__traceback__)
    installed = (
        *map(sysconfig.get_path, ("stdlib", "purelib")),
        str(Path(__file__).parents[2]),
        "<",
    )
    # The user's own line says more than the library's below it.
    frames[:] = [each for each in frames if not each.filename.startswith(installed)] or frames
    where = "".join(f" (at {Path(each.filename).name}:{each.lineno})" for each in frames[-1:])
    text = " ".join(without_colours(described(error)).split())[:1000] + where
    return text.encode(errors="backslashreplace").decode()


if __name__ == "__main__":
    main()
