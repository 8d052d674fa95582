"""Where each tensor lies in a safetensors file."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import msgspec

from checkpace._core.locations.folder import PAGE

_CODES = {
    "bool": "BOOL",
    "uint8": "U8",
    "uint16": "U16",
    "uint32": "U32",
    "uint64": "U64",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "bfloat16": "BF16",
    "float16": "F16",
    "float32": "F32",
    "float64": "F64",
    "complex64": "C64",
}
METADATA = "__metadata__"
_FILES_A_RANK = 8
_SMALL_FILE_BYTES, _LARGE_FILE_BYTES = 192 * 2**20, 4 * 2**30
# safetensors reads a header of up to 100 MB.
_MOST_TENSORS = 50_000


class Item(NamedTuple):
    key: str
    dtype: str
    item_bytes: int
    sizes: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return prod(self.sizes) * self.item_bytes

    @property
    def is_native(self) -> bool:
        return self.dtype in _CODES


class Shard(NamedTuple):
    header: bytes
    places: list[tuple[Item, int]]
    """Each item, and where in the file it starts."""
    bytes: int


def lay_out(items: Iterable[Item]) -> Shard:
    # The format allows no gaps, so the order alone has to keep each tensor aligned.
    ordered = sorted(items, key=lambda item: -_alignment(item.bytes))
    table: dict[str, Any] = {METADATA: {"format": "pt"}}
    end = 0
    for item in ordered:
        table[item.key] = {
            "dtype": _CODES.get(item.dtype, "U8"),
            "shape": item.sizes if item.is_native else (*item.sizes, item.item_bytes),
            "data_offsets": (end, end := end + item.bytes),
        }
    text = msgspec.json.encode(table)
    text += b" " * (-(len(text) + 8) % PAGE)
    header = len(text).to_bytes(8, "little") + text
    places = [(item, len(header) + table[item.key]["data_offsets"][0]) for item in ordered]
    return Shard(header, places, len(header) + end)


def divide(items: Sequence[Item]) -> list[Shard]:
    """Files are written in parallel, and each is retried whole."""
    share = sum(item.bytes for item in items) // _FILES_A_RANK
    limit = min(max(share, _SMALL_FILE_BYTES), _LARGE_FILE_BYTES)
    return list(map(lay_out, batches(items, limit)))


def batches(items: Iterable[Item], limit: int) -> Iterator[list[Item]]:
    """In order, each up to `limit` bytes, or one larger item."""
    batch: list[Item] = []
    size = 0
    for item in items:
        if batch and (size + item.bytes > limit or len(batch) == _MOST_TENSORS):
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += item.bytes
    if batch:
        yield batch


def _alignment(size: int) -> int:
    return min(size & -size, 64) or 64
