"""Find the values that are not finite in a tensor's bytes, whichever framework it came from."""

from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from checkpace._core.wording import listing

_CHUNK_BYTES = 2**19
"""The second pass over a chunk then finds it in the processor's cache."""
_INFINITY = {
    "float16": (2, 0x7C00),
    "bfloat16": (2, 0x7F80),
    "float32": (4, 0x7F80_0000),
    "complex64": (4, 0x7F80_0000),
    "float64": (8, 0x7FF0 << 48),
    "complex128": (8, 0x7FF0 << 48),
    "float8_e5m2": (1, 0x7C),
    # This one has no infinity, and its only NaN lies above the largest number.
    "float8_e4m3fn": (1, 0x7E + 0.5),
}
"""For each dtype, the bytes of a number and the bits of +inf. Every NaN has larger bits."""


class Level(IntEnum):
    """The worst value in a tensor. Checkpoints store these numbers."""

    FINITE = 0
    MINUS_INFINITY = 1
    """An attention mask has this, and nothing worse."""
    INFINITY = 2
    NAN = 3


class Span(NamedTuple):
    """Where a tensor lies in a buffer."""

    name: str
    dtype: str
    start: int
    end: int


def level(data: memoryview, dtype: str) -> Level:
    """Give the worst value in the bytes of a tensor. A dtype that is not a float is finite.

    It compares the bits as integers, which is as fast for bfloat16 as for float32, uses one core,
    and releases the GIL.
    """
    if dtype not in _INFINITY:
        return Level.FINITE
    size, infinity = _INFINITY[dtype]
    sign = 1 << (8 * size - 1)
    positive = negative = 0
    for start in range(0, len(data), _CHUNK_BYTES):
        chunk = data[start : start + _CHUNK_BYTES]
        positive = max(positive, int(np.frombuffer(chunk, f"<i{size}").max()))
        negative = max(negative, int(np.frombuffer(chunk, f"<u{size}").max()) - sign)
    if max(positive, negative) > infinity:
        return Level.NAN
    if positive == infinity:
        return Level.INFINITY
    return Level.MINUS_INFINITY if negative == infinity else Level.FINITE


def scan(data: memoryview, spans: Iterable[Span]) -> dict[str, Level]:
    """Give the level of each tensor that is not finite. The spans come in the buffer's order."""
    found = {}
    for run in _runs(spans):
        # One look at many neighbours saves two calls for each small tensor.
        if level(data[run[0].start : run[-1].end], run[0].dtype):
            for span in run:
                if worst := level(data[span.start : span.end], span.dtype):
                    found[span.name] = worst
    return found


def _runs(spans: Iterable[Span]) -> Iterator[list[Span]]:
    run: list[Span] = []
    for span in spans:
        if run and (span.start, span.dtype) != (run[-1].end, run[-1].dtype):
            yield run
            run = []
        run.append(span)
    if run:
        yield run


def worst(scans: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """Join the scans of several ranks."""
    found: dict[str, int] = {}
    for scanned in scans:
        for name, value in scanned.items():
            found[name] = max(found.get(name, 0), int(value))
    return found


def turned(found: Mapping[str, int], masks: Mapping[str, int]) -> str | None:
    """Say what is worse than it was at the start of the run, or return None if nothing is."""
    names = [name for name, value in found.items() if value > masks.get(name, Level.FINITE)]
    if not names:
        return None
    what = "NaN" if any(found[name] == Level.NAN for name in names) else "an infinity"
    return f"there is {what} in {listing(names, most=3)}"
