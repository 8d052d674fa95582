"""Decode JSON within stated limits, with errors that name the place."""

import re
from typing import TypeVar

import msgspec
import numpy as np

from checkpace._core.errors import InputError
from checkpace._tables.streams import BLOCK_BYTES

DEEPEST = 64
_OTHER_BYTES = bytes(set(range(256)) - set(b'"[]{}'))

T = TypeVar("T")


def check_depth(name: str, data: bytes | bytearray) -> None:
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(data.translate(None, _OTHER_BYTES), np.uint8)
    depth, quotes = 0, 0
    for start in range(0, len(marks), BLOCK_BYTES):
        part = marks[start : start + BLOCK_BYTES]
        is_quote = part == ord('"')
        in_text = np.logical_xor.accumulate(is_quote) ^ bool(quotes % 2)
        brackets = part[~in_text & ~is_quote]
        levels = depth + np.cumsum(np.where((brackets == ord("[")) | (brackets == ord("{")), 1, -1))
        if levels.max(initial=0) > DEEPEST:
            raise InputError(
                f"{name}: nests deeper than the limit of {DEEPEST} levels. "
                "Export the jobs as flat records."
            )
        depth = int(levels[-1]) if len(levels) else depth
        quotes += int(is_quote.sum())


def as_utf8(data: bytes | bytearray) -> bytes | bytearray:
    """Slurm copies a job's name into its JSON byte for byte, valid or not."""
    return data if data.isascii() else data.decode(errors="replace").encode()


def without_nan(data: bytes | bytearray) -> bytes | bytearray:
    """Python's json module writes a missing number as NaN, which is not JSON."""
    return re.sub(rb'("\s?: ?)NaN\b', rb"\1null", data) if b"NaN" in data else data


def decode(place: str, data: bytes | bytearray | msgspec.Raw, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=shape, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{place}: {error}. Export it again, unedited.") from None
    except msgspec.DecodeError as error:
        offset = re.search(r"\(byte (\d+)\)", str(error))
        if offset and (lines := bytes(memoryview(data)[: int(offset[1])]).count(b"\n")):
            place += f", line {lines + 1}"
        raise InputError(
            f"{place}: is not valid JSON ({error}). Export it again, with nothing else in the file."
        ) from None
