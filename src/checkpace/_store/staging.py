"""Copy a rank's share into one reused buffer, laid out as its files will be."""

import ctypes
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from checkpace._core.locations.folder import PAGE
from checkpace._core.threads import cores, in_parallel
from checkpace._store.memory import Buffer
from checkpace._store.planning import Share
from checkpace._store.state import tensors

_TASK_BYTES = 32 * 2**20
_MAX_THREADS = 8
_CUDA_HOST_REGISTER_PORTABLE = 1
"""Memory that is pinned with this flag counts as pinned for every GPU."""

Move = tuple[int, int, int]
"""The arguments of memmove: the target's address, the source's, and the number of bytes."""


class Stager:
    """Owns the buffer that a save is copied into while training waits."""

    def __init__(self) -> None:
        self._buffer: Buffer | None = None
        self._gpus = GpuCopier()

    def release(self) -> None:
        """Free the buffer. The next save allocates another."""
        self._gpus.unpin()
        self._buffer = None

    def stage(self, share: Share) -> list[memoryview]:
        """Copy a share, and return the bytes of its files. They are valid until the next call."""
        buffer = self._buffer_for(sum(_round_up_to_page(shard.bytes) for shard in share.shards))
        files, base = [], 0
        # Plain host memory is moved by address, which is fastest. PyTorch copies the rest.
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
            base += _round_up_to_page(shard.bytes)
        from_gpus = [(target, source) for target, source in copies if source.is_cuda]
        with self._gpus.copying(from_gpus, buffer):
            move_all(moves)
            for target, source in copies:
                if not source.is_cuda:
                    target.copy_(source)
        return files

    def _buffer_for(self, size: int) -> Buffer:
        """Return the buffer, replacing it first if it is too small or much too large."""
        if self._buffer is None or not size <= len(self._buffer.view) <= 1.05 * size + PAGE:
            self.release()
            # Spare room is free until it is touched, and a state that creeps need not move.
            self._buffer = Buffer(size + size // 50)
        return self._buffer


class GpuCopier:
    """Copies tensors from GPUs into the buffer, which it pins, on a side stream for each GPU."""

    def __init__(self) -> None:
        self._streams: dict[torch.device, Any] = {}
        self._unpin: Callable[[], object] | None = None

    @contextmanager
    def copying(self, pairs: Sequence[tuple[Tensor, Tensor]], buffer: Buffer) -> Iterator[None]:
        """Copy each (target, source) pair while the block runs. The targets lie in `buffer`."""
        streams = {source.device: self._stream(source.device) for _, source in pairs}
        if pairs and not self._unpin:
            # Pinning opens a context on the current GPU, so that must be one that this rank uses.
            with torch.cuda.device(pairs[0][1].device):
                self._pin(buffer)
        try:
            for device, stream in streams.items():
                # The optimizer's kernels may still be running.
                stream.wait_stream(torch.cuda.current_stream(device))
                with torch.cuda.stream(stream):
                    for target, source in pairs:
                        if source.device == device:
                            target.copy_(source, non_blocking=True)
            yield
        finally:
            for stream in streams.values():
                stream.synchronize()

    def unpin(self) -> None:
        if self._unpin:
            self._unpin()
            self._unpin = None

    def _stream(self, device: torch.device) -> Any:
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        return self._streams[device]

    def _pin(self, buffer: Buffer) -> None:
        # PyTorch's own pinned allocator rounds up to a power of two, which can double the memory.
        status = torch.cuda.cudart().cudaHostRegister(
            buffer.address, len(buffer.view), _CUDA_HOST_REGISTER_PORTABLE
        )
        torch.cuda.check_error(int(status))
        # The finalizer holds the buffer, which must stay mapped for as long as it is pinned.
        finalizer = weakref.finalize(self, _unregister, buffer)
        finalizer.atexit = False
        self._unpin = finalizer


def move_all(moves: Sequence[Move]) -> None:
    """Copy ranges of host memory, on threads of our own, since torchrun limits PyTorch's to one."""
    in_parallel(_move, list(_tasks(moves)), min(cores(), _MAX_THREADS))


def _unregister(buffer: Buffer) -> None:
    torch.cuda.cudart().cudaHostUnregister(buffer.address)


def _round_up_to_page(size: int) -> int:
    return size + -size % PAGE


def _tasks(moves: Sequence[Move]) -> Iterator[list[Move]]:
    """Cut and group the moves into tasks of about equal size, for the threads to share."""
    task: list[Move] = []
    task_bytes = 0
    for target, source, size in moves:
        for start in range(0, size, _TASK_BYTES):
            length = min(_TASK_BYTES, size - start)
            task.append((target + start, source + start, length))
            task_bytes += length
            if task_bytes >= _TASK_BYTES:
                yield task
                task, task_bytes = [], 0
    yield task


def _move(task: list[Move]) -> None:
    for move in task:
        ctypes.memmove(*move)
