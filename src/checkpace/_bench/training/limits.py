"""How fast this machine copies, writes and reads a rank's bytes, with no engine in the way."""

import ctypes
import math
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import perf_counter

import torch

from checkpace._bench.training.keeping import PART_BYTES
from checkpace._bench.training.team import Team
from checkpace._core import page_cache
from checkpace._core.files import reserve
from checkpace._core.locations.base import Location
from checkpace._core.locations.folder import PAGE, Folder
from checkpace._core.parallel import in_parallel
from checkpace._store.memory import Buffer

# A larger share is moved in several turns of one block.
_BLOCK_BYTES = 2**31
_THREADS = (1, 8)


class Machine:
    """Where there are two plain ways, the faster counts. All ranks work at once."""

    def __init__(self, share_bytes: int, rank: int, device: torch.device, team: Team) -> None:
        turns = math.ceil(max(share_bytes, 1) / _BLOCK_BYTES)
        self._size = math.ceil(max(share_bytes, 1) / turns / PAGE) * PAGE
        self._names = [f"limit-{rank}-{turn}" for turn in range(turns)]
        self._team = team
        words = torch.empty(self._size // 8, dtype=torch.int64, device=device)
        self._source = words.random_(-(2**63), None).view(torch.uint8)
        self._buffer = Buffer(self._size)
        self._target = torch.frombuffer(self._buffer.view, dtype=torch.uint8).copy_(self._source)

    def copy_s(self) -> float:
        source, target = self._source, self._target
        if source.is_cuda:
            target = torch.empty(self._size, dtype=torch.uint8, pin_memory=True)
        ways: list[Callable[[], object]] = [partial(target.copy_, source)]
        if source.is_cpu:
            ways.append(partial(ctypes.memmove, target.data_ptr(), source.data_ptr(), self._size))
        return min(map(self._timed_copy, ways))

    def _timed_copy(self, way: Callable[[], object]) -> float:
        return self._timed(lambda _: way())

    def write_and_read_s(self, place: Location) -> tuple[float, float]:
        if not isinstance(place, Folder):
            return self._there_and_back(place, partial(self._put, place), partial(self._get, place))
        writes, reads = zip(
            *(
                self._there_and_back(
                    place, partial(self._write, place, threads), partial(self._read, place, threads)
                )
                for threads in _THREADS
            ),
            strict=True,
        )
        return min(writes), min(reads)

    def _there_and_back(
        self, place: Location, write: Callable[[str], None], read: Callable[[str], None]
    ) -> tuple[float, float]:
        write_s = self._timed(write)
        if isinstance(place, Folder):
            for name in self._names:
                page_cache.evict(place.path / name)
        read_s = self._timed(read)
        place.delete(self._names)
        place.sync("")
        return write_s, read_s

    def _timed(self, work: Callable[[str], object]) -> float:
        self._team.all()
        began = perf_counter()
        for name in self._names:
            work(name)
        self._team.all()
        return perf_counter() - began

    def _write(self, place: Folder, threads: int, name: str) -> None:
        file = _opened(place.path / name, os.O_WRONLY | os.O_CREAT)
        try:
            reserve(file, self._size)
            self._in_parts(threads, lambda part, at: os.pwrite(file, part, at))
            os.fsync(file)
        finally:
            os.close(file)

    def _read(self, place: Folder, threads: int, name: str) -> None:
        file = _opened(place.path / name, os.O_RDONLY)
        try:
            self._in_parts(threads, lambda part, at: os.preadv(file, [part], at))
        finally:
            os.close(file)

    def _put(self, place: Location, name: str) -> None:
        place.write(name, self._buffer.view)

    def _get(self, place: Location, name: str) -> None:
        self._in_parts(place.read_threads, lambda to, at: place.read(name, at, to, cached=False))

    def _in_parts(self, threads: int, move: Callable[[memoryview, int], int]) -> None:
        view, starts = self._buffer.view, range(0, self._size, PART_BYTES)
        moved = in_parallel(lambda at: move(view[at : at + PART_BYTES], at), starts, threads)
        if sum(moved) != self._size:
            raise OSError("The storage took only part of a file, as a full one does")


def _opened(path: Path, flags: int) -> int:
    """Around the page cache, where the file system allows."""
    with suppress(OSError, AttributeError):
        return os.open(path, flags | os.O_DIRECT, 0o666)
    return os.open(path, flags, 0o666)
