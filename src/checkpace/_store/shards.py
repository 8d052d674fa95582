"""Lay tensors out as safetensors files, without touching their data."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import msgspec

from checkpace._core.locations.folder import PAGE

_SAFETENSORS_DTYPES = {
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
_FILES_PER_RANK = 8
_SMALL_FILE_BYTES, _LARGE_FILE_BYTES = 192 * 2**20, 4 * 2**30
# safetensors reads a header of up to 100 MB.
_MAX_TENSORS_PER_FILE = 50_000


class ShardEntry(NamedTuple):
    """A tensor, or one rank's shard of a tensor, that goes into a file."""

    key: str
    dtype: str
    item_bytes: int
    sizes: tuple[int, ...]
    is_steady: bool = False
    """Whether it is expected to be the same at the next save."""

    @property
    def bytes(self) -> int:
        return prod(self.sizes) * self.item_bytes

    @property
    def is_native(self) -> bool:
        """Tell whether safetensors has this dtype. Any other is stored as bytes."""
        return self.dtype in _SAFETENSORS_DTYPES


class Shard(NamedTuple):
    """The layout of one safetensors file."""

    header: bytes
    places: list[tuple[ShardEntry, int]]
    """Each item, and where in the file it starts."""
    bytes: int


def lay_out(items: Iterable[ShardEntry]) -> Shard:
    """Lay out one file that holds all these items."""
    # The format allows no gaps, so the order alone has to keep each tensor aligned.
    ordered = sorted(items, key=lambda item: -_alignment(item.bytes))
    table: dict[str, Any] = {METADATA: {"format": "pt"}}
    end = 0
    for item in ordered:
        start, end = end, end + item.bytes
        table[item.key] = {
            "dtype": _SAFETENSORS_DTYPES.get(item.dtype, "U8"),
            "shape": item.sizes if item.is_native else (*item.sizes, item.item_bytes),
            "data_offsets": (start, end),
        }
    text = msgspec.json.encode(table)
    # The header is padded so that the data starts on a page. Its length takes 8 bytes.
    text += b" " * (-(len(text) + 8) % PAGE)
    header = len(text).to_bytes(8, "little") + text
    places = [(item, len(header) + table[item.key]["data_offsets"][0]) for item in ordered]
    return Shard(header, places, len(header) + end)


def divide(items: Sequence[ShardEntry]) -> list[Shard]:
    """Lay out one rank's items as a few files, which are written in parallel and retried whole.

    Steady items get files of their own, which a later save need not write again. Those come first,
    so that they keep their names when the rest of the state grows.
    """
    steady = [item for item in items if item.is_steady]
    changing = [item for item in items if not item.is_steady]
    return _files_of(steady) + _files_of(changing)


def _files_of(items: Sequence[ShardEntry]) -> list[Shard]:
    share = sum(item.bytes for item in items) // _FILES_PER_RANK
    limit = min(max(share, _SMALL_FILE_BYTES), _LARGE_FILE_BYTES)
    return list(map(lay_out, batches(items, limit)))


def batches(items: Iterable[ShardEntry], limit: int) -> Iterator[list[ShardEntry]]:
    """Group items in order, into batches of up to `limit` bytes or of one larger item."""
    batch: list[ShardEntry] = []
    size = 0
    for item in items:
        if batch and (size + item.bytes > limit or len(batch) == _MAX_TENSORS_PER_FILE):
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += item.bytes
    if batch:
        yield batch


def _alignment(size: int) -> int:
    """Return the largest power of two, up to 64, that divides `size`."""
    if size == 0:
        return 64
    return min(size & -size, 64)
