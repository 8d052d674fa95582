"""Time how fast this machine copies, writes and reads a rank's bytes, with no engine in the way."""

import ctypes
import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import perf_counter

import torch

from checkpace._bench.training.lockstep import RankBarrier
from checkpace._bench.training.messages import LimitsReport
from checkpace._bench.training.storage import PART_BYTES
from checkpace._core import scratch
from checkpace._core.files import evict_from_page_cache, reserve
from checkpace._core.locations import open_location
from checkpace._core.locations.base import Location
from checkpace._core.locations.folder import PAGE, Folder
from checkpace._core.threads import in_parallel
from checkpace._store.memory import Buffer

_MAX_BLOCK_BYTES = 2**31
_THREAD_COUNTS = (1, 8)


class LimitTimer:
    """Moves as many bytes as a rank holds, on all ranks at once.

    Where there are two plain ways to do so, the faster one counts. To spare memory, one block of
    random bytes is moved as many times as it takes, each time to a file of its own.
    """

    def __init__(
        self, rank_bytes: int, rank: int, device: torch.device, barrier: RankBarrier
    ) -> None:
        rank_bytes = max(rank_bytes, 1)
        blocks = math.ceil(rank_bytes / _MAX_BLOCK_BYTES)
        self._block_bytes = math.ceil(rank_bytes / blocks / PAGE) * PAGE
        self._file_names = [f"limit-{rank}-{block}" for block in range(blocks)]
        self._barrier = barrier
        words = torch.empty(self._block_bytes // 8, dtype=torch.int64, device=device)
        self._source = words.random_(-(2**63), None).view(torch.uint8)
        self._buffer = Buffer(self._block_bytes)
        self._target = torch.frombuffer(self._buffer.view, dtype=torch.uint8).copy_(self._source)

    def time_all(self, urls: Sequence[str]) -> LimitsReport:
        """Time a write, a read and a copy for each location."""
        report = LimitsReport(copy_s=[], write_s=[], read_s=[])
        for url in urls:
            write_s, read_s = self._time_storage(open_location(url, retry_s=scratch.RETRY_S))
            report.copy_s.append(self._time_copy())
            report.write_s.append(write_s)
            report.read_s.append(read_s)
        return report

    def _time_copy(self) -> float:
        source, target, size = self._source, self._target, self._block_bytes
        if source.is_cuda:
            target = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        copy_s = self._time_blocks(lambda _: target.copy_(source))
        if not source.is_cpu:
            return copy_s
        to, start = target.data_ptr(), source.data_ptr()
        return min(copy_s, self._time_blocks(lambda _: ctypes.memmove(to, start, size)))

    def _time_storage(self, location: Location) -> tuple[float, float]:
        """Return the time of a write, and that of a read."""
        if not isinstance(location, Folder):
            return self._time_round_trip(
                location, partial(self._upload, location), partial(self._download, location)
            )
        trips = [
            self._time_round_trip(
                location,
                partial(self._write_file, location, threads),
                partial(self._read_file, location, threads),
            )
            for threads in _THREAD_COUNTS
        ]
        return min(write_s for write_s, _ in trips), min(read_s for _, read_s in trips)

    def _time_round_trip(
        self, location: Location, write: Callable[[str], None], read: Callable[[str], None]
    ) -> tuple[float, float]:
        write_s = self._time_blocks(write)
        if isinstance(location, Folder):
            for name in self._file_names:
                evict_from_page_cache(location.path / name)
        read_s = self._time_blocks(read)
        location.delete(self._file_names)
        location.sync("")
        return write_s, read_s

    def _time_blocks(self, move: Callable[[str], object]) -> float:
        """Call `move` with each block's file name, and return the time until all ranks are done."""
        self._barrier.wait()
        began = perf_counter()
        for name in self._file_names:
            move(name)
        self._barrier.wait()
        return perf_counter() - began

    def _write_file(self, folder: Folder, threads: int, name: str) -> None:
        file = _open_direct(folder.path / name, os.O_WRONLY | os.O_CREAT)
        try:
            reserve(file, self._block_bytes)
            self._move_in_parts(threads, lambda part, offset: os.pwrite(file, part, offset))
            os.fsync(file)
        finally:
            os.close(file)

    def _read_file(self, folder: Folder, threads: int, name: str) -> None:
        file = _open_direct(folder.path / name, os.O_RDONLY)
        try:
            self._move_in_parts(threads, lambda part, offset: os.preadv(file, [part], offset))
        finally:
            os.close(file)

    def _upload(self, bucket: Location, name: str) -> None:
        bucket.write(name, self._buffer.view)

    def _download(self, bucket: Location, name: str) -> None:
        self._move_in_parts(
            bucket.read_threads, lambda part, offset: bucket.read(name, offset, part, cached=False)
        )

    def _move_in_parts(self, threads: int, move: Callable[[memoryview, int], int]) -> None:
        """Call `move` with each part of the block and its offset. It returns the bytes moved."""

        def move_part(offset: int) -> int:
            return move(view[offset : offset + PART_BYTES], offset)

        view, offsets = self._buffer.view, range(0, self._block_bytes, PART_BYTES)
        if sum(in_parallel(move_part, offsets, threads)) != self._block_bytes:
            raise OSError("The storage took only part of a file, as a full one does")


def _open_direct(path: Path, flags: int) -> int:
    """Open a file so as to bypass the page cache, where the file system allows that."""
    with suppress(OSError, AttributeError):
        return os.open(path, flags | os.O_DIRECT, 0o666)
    return os.open(path, flags, 0o666)
