"""Describe a file that has yet to be written, and write it while hashing it."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple, cast

from torch import Tensor, serialization
from xxhash import xxh3_64

_PART_BYTES = 4 * 2**20
"""A part is written while its hashing has left it in the processor's cache."""


class FilePiece(NamedTuple):
    """Some bytes of a file. A tensor here is one row of bytes, and is not empty."""

    name: str
    data: bytes | Tensor


class Checksum(NamedTuple):
    size: int
    xxh3: str


@dataclass(frozen=True)
class HeldFile:
    """The records of an archive of `torch.save`, or the header and tensors of safetensors."""

    format: Literal["torch", "safetensors"]
    pieces: list[FilePiece]

    @property
    def tensors(self) -> list[Tensor]:
        return [piece.data for piece in self.pieces if isinstance(piece.data, Tensor)]

    def with_tensors(self, tensors: list[Tensor]) -> "HeldFile":
        """Return the same file with other tensors, given in the order of its own."""
        others = iter(tensors)
        pieces = [
            FilePiece(name, next(others) if isinstance(data, Tensor) else data)
            for name, data in self.pieces
        ]
        return replace(self, pieces=pieces)

    def without_tensors(self) -> "HeldFile":
        return replace(self, pieces=[p for p in self.pieces if not isinstance(p.data, Tensor)])

    def write(self, path: Path, *, sync: bool) -> Checksum:
        with path.open("wb") as file:
            checksum = self.write_to(file)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        return checksum

    def write_to(self, file: BinaryIO) -> Checksum:
        stream = _HashingStream(file)
        if self.format == "torch":
            # PyTorch's own writer makes the archive, so it is what `torch.save` would have made.
            with serialization._open_zipfile_writer(cast(BinaryIO, stream)) as archive:
                for name, data in self.pieces:
                    if isinstance(data, Tensor):
                        archive.write_record(name, data.cpu().untyped_storage(), data.nbytes)
                    else:
                        archive.write_record(name, data, len(data))
        else:
            for _, data in self.pieces:
                stream.write(data.cpu().numpy().data if isinstance(data, Tensor) else data)
        if stream.error:
            raise stream.error
        return Checksum(stream.size, stream.digest.hexdigest())


class _HashingStream:
    """Keeps its first error for later, since PyTorch's writer would hide it behind its own."""

    def __init__(self, file: BinaryIO) -> None:
        self.size, self.digest = 0, xxh3_64()
        self.error: OSError | None = None
        self._file = file

    def write(self, data: bytes | memoryview) -> int:
        view = memoryview(data)
        for start in range(0, len(view), _PART_BYTES):
            if self.error:
                break
            part = view[start : start + _PART_BYTES]
            self.digest.update(part)
            try:
                self._file.write(part)
            except OSError as error:
                self.error = OSError(error.errno, error.strerror, self._file.name)
        self.size += len(view)
        return len(view)

    def flush(self) -> None:
        """Leave flushing to the file's owner."""
