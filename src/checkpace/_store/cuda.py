"""Copies from GPUs into the staging buffer: through pinned memory, on a side stream."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from checkpace._store.memory import Buffer

_FOR_EVERY_DEVICE = 1
"""cudaHostRegisterPortable."""


class Downloads:
    def __init__(self) -> None:
        self._streams: dict[torch.device, Any] = {}
        self._unpin: Callable[[], object] | None = None

    @contextmanager
    def copying(self, pairs: Sequence[tuple[Tensor, Tensor]], buffer: Buffer) -> Iterator[None]:
        """Each pair's second tensor is in its first, which is in `buffer`, when the block ends."""
        streams = {source.device: self._stream(source.device) for _, source in pairs}
        if pairs and not self._unpin:
            # On a GPU that this rank uses, or it would open a context on the first one.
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
            buffer.address, len(buffer.view), _FOR_EVERY_DEVICE
        )
        torch.cuda.check_error(int(status))
        # The finalizer holds the buffer, which must stay mapped for as long as it is pinned.
        finalizer = weakref.finalize(self, _unregister, buffer)
        finalizer.atexit = False
        self._unpin = finalizer


def _unregister(buffer: Buffer) -> None:
    torch.cuda.cudart().cudaHostUnregister(buffer.address)
