"""Allocate memory that direct I/O can use, and keep paging and garbage collection out of a save."""

import ctypes
import gc
import mmap
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

_HUGE_PAGE = 2 * 2**20
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class Buffer:
    """A page-aligned region of memory, with both a `view` and an `address`."""

    def __init__(self, size: int) -> None:
        region = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
        # A loader's forked workers would otherwise each keep an old copy of these pages.
        with suppress(AttributeError, OSError):
            region.madvise(mmap.MADV_DONTFORK)
        self.view = memoryview(region)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(region))
        prefer_huge_pages(self.address, size)

    def touch(self, size: int) -> None:
        """Write to each page of the first `size` bytes, so that the system supplies it now."""
        # NumPy releases the GIL for this, so training goes on meanwhile.
        np.frombuffer(self.view, np.uint8)[: size : mmap.PAGESIZE] = 0

    def free_from(self, start: int) -> None:
        """Give the pages from `start` on back to the system. They can be used again."""
        start += -start % mmap.PAGESIZE
        if start < len(self.view):
            _madvise(self.address + start, len(self.view) - start, mmap.MADV_DONTNEED)


def prefer_huge_pages(address: int, size: int) -> None:
    """Ask for huge pages, since the first write to small ones costs several times the copy."""
    if size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % mmap.PAGESIZE
        _madvise(address + skipped, size - skipped, mmap.MADV_HUGEPAGE)


@contextmanager
def uncollected() -> Iterator[None]:
    """Pause the garbage collector.

    The objects that are made for each tensor would set off collections, and each of those scans all
    of PyTorch's objects.
    """
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
