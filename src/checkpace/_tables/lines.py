"""Measure a block's lines without splitting it."""

import numpy as np
from numpy.typing import NDArray

# Small enough that a comparison's result is still in the processor's cache when it is packed.
_STRIDE = 2**18


def scan_lines(block: bytes, separator: int) -> tuple[NDArray[np.intp], NDArray[np.uint32]]:
    """Where each line ends, and how many separators it holds."""
    data = np.frombuffer(block, np.uint8)
    # One bit for each byte lets a search cover 8 bytes at a time, and a count 64.
    breaks, marks = np.zeros((2, len(data) // 64 * 8 + 8), np.uint8)
    for first in range(0, len(data), _STRIDE):
        part = data[first : first + _STRIDE]
        for bits, byte in ((breaks, ord("\n")), (marks, separator)):
            packed = np.packbits(part == byte, bitorder="little")
            bits[first >> 3 :][: len(packed)] = packed
    holding = np.flatnonzero(breaks != 0)
    places = np.flatnonzero(np.unpackbits(breaks[holding], bitorder="little").view(bool))
    ends = (holding[places >> 3] << 3) + (places & 7) + 1

    words, word = marks.view("<u8"), ends >> 6
    past_end = np.bitwise_count(words[word] >> (ends & 63).astype(np.uint64))
    before_end = np.cumsum(np.bitwise_count(words), dtype=np.uint32)[word] - past_end
    return ends, np.diff(before_end, prepend=np.uint32(0))
