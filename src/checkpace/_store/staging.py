"""Copy a rank's share into one reused buffer, laid out as its files will be."""

import ctypes
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from checkpace._core.locations.folder import PAGE
from checkpace._core.parallel import cores, in_parallel
from checkpace._store import cuda
from checkpace._store.memory import Buffer
from checkpace._store.planning import Share
from checkpace._store.state import tensors

_TASK_BYTES = 32 * 2**20
_MOST_THREADS = 8
Move = tuple[int, int, int]
"""To an address, from an address, this many bytes."""


class Stager:
    def __init__(self) -> None:
        self._buffer: Buffer | None = None
        self._gpus = cuda.Downloads()

    def release(self) -> None:
        self._gpus.unpin()
        self._buffer = None

    def stage(self, share: Share) -> list[memoryview]:
        """The bytes of each of the share's files. They stay as they are until the next call."""
        buffer = self._fit(sum(_in_pages(shard.bytes) for shard in share.shards))
        files, base = [], 0
        moves: list[Move] = []
        copies: list[tuple[Tensor, Tensor]] = []
        for shard in share.shards:
            files.append(buffer.view[base : base + shard.bytes])
            files[-1][: len(shard.header)] = shard.header
            for item, start in shard.places:
                source = tensors.local(share.tensors[item.key])
                if tuple(source.shape) != item.sizes:
                    raise ValueError(f"{item.key} is not the shard that its placements describe")
                if tensors.is_flat(source):
                    moves.append((buffer.address + base + start, source.data_ptr(), source.nbytes))
                elif size := source.nbytes:
                    source = tensors.bits(source)
                    target = torch.frombuffer(files[-1][start : start + size], dtype=source.dtype)
                    copies.append((target.view(item.sizes), source))
            base += _in_pages(shard.bytes)
        with self._gpus.copying([pair for pair in copies if pair[1].is_cuda], buffer):
            # Threads of our own, since torchrun limits PyTorch's to one.
            in_parallel(_move, list(_tasks(moves)), min(cores(), _MOST_THREADS))
            for target, source in copies:
                if not source.is_cuda:
                    target.copy_(source)
        return files

    def _fit(self, size: int) -> Buffer:
        if self._buffer is None or not size <= len(self._buffer.view) <= 1.05 * size + PAGE:
            self.release()
            # Spare room is free until it is touched, and a state that creeps need not move.
            self._buffer = Buffer(size + size // 50)
        return self._buffer


def _in_pages(size: int) -> int:
    return size + -size % PAGE


def _tasks(moves: Sequence[Move]) -> Iterator[list[Move]]:
    task: list[Move] = []
    held = 0
    for target, source, size in moves:
        for start in range(0, size, _TASK_BYTES):
            task.append((target + start, source + start, min(_TASK_BYTES, size - start)))
            held += task[-1][2]
            if held >= _TASK_BYTES:
                yield task
                task, held = [], 0
    yield task


def _move(task: list[Move]) -> None:
    for move in task:
        ctypes.memmove(*move)
