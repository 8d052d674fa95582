"""Hash tensors and the values around them, to tell whether two states are the same.

Nothing is imported: a framework that the program has not loaded holds none of its values.
"""

import ctypes
import dataclasses
import sys
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

from xxhash import xxh3_64

Piece = bytes | memoryview
_MOST_FIELDS = 16
_SAMPLED_NUMBERS = 16384


def digest(value: Any) -> str:
    """Hash the tensors, arrays, numbers and text in any containers. Other objects do not count."""
    return digest_pieces(_pieces(value))


def field_digests(batch: Any) -> list[str]:
    """Hash each field of a batch by itself. Of a large tensor, only an even sample is read."""
    if dataclasses.is_dataclass(batch) and not isinstance(batch, Mapping):
        batch = getattr(batch, "__dict__", {})
    if isinstance(batch, Mapping):
        fields = [batch[key] for key in sorted(batch, key=str)]
    else:
        fields = list(batch) if isinstance(batch, list | tuple) else [batch]
    return [digest_pieces(_pieces(field, _SAMPLED_NUMBERS)) for field in fields[:_MOST_FIELDS]]


def digest_pieces(pieces: Iterable[Piece]) -> str:
    """Hash some pieces of memory, one at a time, as if they were joined."""
    hashed = xxh3_64()
    for piece in pieces:
        hashed.update(piece)
    return hashed.hexdigest()


def tensor_memory(tensor: Any) -> Iterator[Piece]:
    """Yield a dense tensor's memory, which is valid only until the iterator moves on."""
    on_host = tensor.cpu().contiguous()
    if on_host.nbytes:
        yield memoryview((ctypes.c_char * on_host.nbytes).from_address(on_host.data_ptr()))


def _pieces(value: Any, most: int | None = None) -> Iterator[Piece]:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        shard = (value.to_local() if hasattr(value, "to_local") else value).detach()
        # A quantized subclass or a sparse tensor has no plain memory to read.
        if type(shard) is torch.Tensor and shard.layout == torch.strided and not shard.is_meta:
            if most and shard.numel() > most:
                # An odd stride does not land on the same column of every row, which may be padding.
                shard = shard.flatten()[:: shard.numel() // most | 1]
            yield from tensor_memory(shard)
    elif isinstance(value, Mapping):
        yield from _pieces([[str(key), value[key]] for key in sorted(value, key=str)], most)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _pieces(item, most)
    elif isinstance(value, Real | str | bytes):
        yield f"{value!a};".encode()
    elif hasattr(type(value), "tobytes"):
        if str(getattr(value, "dtype", "")) != "object":
            yield value.tobytes()
    elif most and not callable(value):
        # A sample may be an object. Other objects that it holds could lead anywhere.
        for name, part in getattr(value, "__dict__", {}).items():
            is_data = isinstance(part, int | str) or hasattr(type(part), "dtype")
            if is_data and not str(name).startswith("_"):
                yield from _pieces(part, most)
