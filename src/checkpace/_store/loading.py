"""Fill tensors from a checkpoint, however it was sharded."""

import ctypes
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.tensor import DTensor

from checkpace._checkpoints.layout import Damaged
from checkpace._store.manifest import BLOCK_BYTES, Chunk, Stored
from checkpace._store.memory import Buffer
from checkpace._store.source import Block, Source
from checkpace._store.state import tensors

Sink = Callable[[int, Buffer, int, int], None]
"""Given an offset into a piece, a buffer, an offset into that, and a number of bytes."""


class _Piece(NamedTuple):
    """A run of bytes in a file, and where they go."""

    file: int
    start: int
    bytes: int
    sink: Sink


class Loader:
    def __init__(self, source: Source, targets: Sequence[tuple[str, Tensor]]) -> None:
        self.touched = False
        self._source, self._targets = source, [tensor for _, tensor in targets]
        self._pieces: dict[Block, list[_Piece]] = defaultdict(list)
        for piece in _pieces(source.manifest.tensors, targets):
            first, last = piece.start // BLOCK_BYTES, (piece.start + piece.bytes - 1) // BLOCK_BYTES
            for number in range(first, last + 1):
                self._pieces[piece.file, number].append(piece)
        files = {file for file, _ in self._pieces}
        source.require(files)
        # The header is not needed here, but whatever else reads the file depends on it.
        for file in files:
            self._pieces.setdefault((file, 0), [])

    def load(self, *, others_read: bool) -> None:
        """`others_read` says that other ranks on this machine may be loading too."""
        shares = list(map(tensors.local, self._targets))
        whole = sum(each.nbytes for each in self._targets if not isinstance(each, DTensor))
        cached = others_read and 2 * whole > sum(each.nbytes for each in shares)
        gpus = {each.device for each in shares if each.is_cuda}
        # The reading threads copy on the default stream, whichever one training is on.
        for device in gpus:
            torch.cuda.synchronize(device)
        try:
            self._source.read(self._pieces, self._use, cached=cached)
        finally:
            for device in gpus:
                torch.cuda.synchronize(device)
            torch.autograd.graph.increment_version([t for t in shares if not t.is_inference()])

    def _use(self, block: Block, buffer: Buffer) -> None:
        begin = block[1] * BLOCK_BYTES
        for piece in self._pieces[block]:
            start = max(piece.start, begin)
            end = min(piece.start + piece.bytes, begin + BLOCK_BYTES)
            self.touched = True
            piece.sink(start - piece.start, buffer, start - begin, end - start)


def _pieces(table: dict[str, Stored], targets: Sequence[tuple[str, Tensor]]) -> Iterator[_Piece]:
    for key, tensor in targets:
        stored = table[key]
        if not tensors.local(tensor).numel():
            continue
        if len(stored.chunks) == 1 and not isinstance(tensor, DTensor):
            yield _piece(stored.chunks[0], stored.chunks[0].offsets, tensor)
        else:
            yield from _resharded(key, stored, tensor)


def _resharded(key: str, stored: Stored, tensor: Tensor) -> Iterator[_Piece]:
    boxes = [
        metadata.ChunkStorageMetadata(torch.Size(each.offsets), torch.Size(each.sizes))
        for each in stored.chunks
    ]
    described = metadata.TensorStorageMetadata(
        metadata.TensorProperties(tensor.dtype), torch.Size(stored.shape), boxes
    )
    planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner({key: tensor.detach()}, metadata.Metadata({key: described}))
    with torch.device("cpu"):
        items = [item for item in planner.create_local_plan().items if prod(item.lengths)]
    if sum(prod(item.lengths) for item in items) != tensors.local(tensor).numel():
        raise Damaged(f"the chunks of {key} overlap")
    for item in items:
        assert item.storage_index.index is not None
        chunk = stored.chunks[item.storage_index.index]
        yield _piece(chunk, tuple(item.storage_offsets), planner.resolve_tensor(item))


def _piece(chunk: Chunk, offsets: tuple[int, ...], target: Tensor) -> _Piece:
    """For the box of `chunk` that begins at `offsets` and has the shape of `target`."""
    row_bytes = prod(chunk.sizes[1:]) * target.element_size()
    start = chunk.start + (offsets[0] * row_bytes if offsets else 0)
    if tuple(target.shape[1:]) == chunk.sizes[1:] and target.is_contiguous():
        if target.is_cpu:
            return _Piece(chunk.file, start, target.nbytes, partial(_to_address, target.data_ptr()))
        flat = tensors.as_bytes(tensors.bits(target))
        return _Piece(chunk.file, start, target.nbytes, partial(_to_device, flat))
    rows = _Rows(tensors.bits(target), chunk.sizes[1:], offsets[1:])
    return _Piece(chunk.file, start, len(target) * row_bytes, rows.add)


def _to_address(address: int, offset: int, buffer: Buffer, at: int, size: int) -> None:
    ctypes.memmove(address + offset, buffer.address + at, size)


def _to_device(flat: Tensor, offset: int, buffer: Buffer, at: int, size: int) -> None:
    with torch.inference_mode():
        source = torch.frombuffer(buffer.view[at : at + size], dtype=torch.uint8)
        flat[offset : offset + size].copy_(source)


class _Rows:
    """For a target that is not a run of the file: collects whole rows, and then copies its box."""

    def __init__(self, target: Tensor, row: tuple[int, ...], offsets: tuple[int, ...]) -> None:
        self._target, self._shape = target, (len(target), *row)
        self._box = [slice(at, at + n) for at, n in zip(offsets, target.shape[1:], strict=True)]
        self._left = prod(self._shape) * target.element_size()
        self._rows: Tensor | None = None
        self._lock = threading.Lock()

    def add(self, offset: int, buffer: Buffer, at: int, size: int) -> None:
        with self._lock, torch.inference_mode():
            if self._rows is None:
                self._rows = torch.empty(self._shape, dtype=self._target.dtype, device="cpu")
            _to_address(self._rows.data_ptr(), offset, buffer, at, size)
            self._left -= size
            if not self._left:
                self._target.copy_(self._rows[:, *self._box])
                self._rows = None
