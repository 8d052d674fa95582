"""Copy tensors off GPUs: wait for their pending work, pin the buffer, and use side streams."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from checkpace._core.findings import Finding
from checkpace._core.wording import format_bytes
from checkpace._store.memory import Buffer

_CUDA_HOST_REGISTER_PORTABLE = 1
"""Memory that is pinned with this flag counts as pinned for every GPU."""


def wait_for_pending_work() -> None:
    """Wait for every stream of each GPU on which this process has tensors.

    Training's own stream is not enough. An optimizer may update on another, and one that offloads
    may still be copying into a tensor in host memory.
    """
    if not torch.cuda.is_initialized():
        return
    for device in range(torch.cuda.device_count()):
        # Synchronizing with any other GPU would open a context there, which takes its memory.
        if torch.cuda.memory_reserved(device):
            torch.cuda.synchronize(device)


class GpuCopier:
    """Copies tensors from GPUs into a buffer, on a side stream for each GPU."""

    def __init__(self, find: Callable[[Finding], None] | None = None) -> None:
        self._find = find
        self._streams: dict[torch.device, Any] = {}
        self._unpin: Callable[[], object] | None = None
        self._has_tried_to_pin = False

    @contextmanager
    def copying(self, pairs: Sequence[tuple[Tensor, Tensor]], buffer: Buffer) -> Iterator[None]:
        """Copy each (target, source) pair while the block runs. The targets lie in `buffer`."""
        wait_for_pending_work()
        if pairs:
            self.pin(buffer, len(buffer.view), pairs[0][1].device)
        streams = {source.device: self._stream(source.device) for _, source in pairs}
        try:
            for device, stream in streams.items():
                with torch.cuda.stream(stream):
                    for target, source in pairs:
                        if source.device == device:
                            target.copy_(source, non_blocking=True)
            yield
        finally:
            for stream in streams.values():
                stream.synchronize()

    def pin(self, buffer: Buffer, size: int, device: torch.device) -> None:
        """Pin the buffer's first `size` bytes, unless that has been tried. It may be refused."""
        if self._has_tried_to_pin:
            return
        self._has_tried_to_pin = True
        # Pinning opens a context on the current GPU, so that must be one that this rank uses.
        with torch.cuda.device(device):
            # PyTorch's own pinned allocator rounds up to a power of two, and so can take double.
            runtime = torch.cuda.cudart()
            error = int(
                runtime.cudaHostRegister(buffer.address, size, _CUDA_HOST_REGISTER_PORTABLE)
            )
        if error:
            _clear_error(device)
            if self._find:
                self._find(_not_pinned(size, error))
            return
        # The finalizer holds the buffer, which must stay mapped for as long as it is pinned.
        finalizer = weakref.finalize(self, _unregister, buffer, device)
        finalizer.atexit = False
        self._unpin = finalizer

    def unpin(self) -> None:
        if self._unpin:
            self._unpin()
        self._unpin, self._has_tried_to_pin = None, False

    def _stream(self, device: torch.device) -> Any:
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        return self._streams[device]


def _not_pinned(size: int, error: int) -> Finding:
    return Finding(
        code="buffer_not_pinned",
        message=f"CUDA would not pin {format_bytes(size)} of host memory (error {error}), so saves "
        "copy into unpinned memory and block for longer. They are as safe. Check the machine's "
        "free memory, and its limit on locked memory.",
    )


def _unregister(buffer: Buffer, device: torch.device) -> None:
    with torch.cuda.device(device):
        error = int(torch.cuda.cudart().cudaHostUnregister(buffer.address))
    if error:
        _clear_error(device)


def _clear_error(device: torch.device) -> None:
    """Take the error that a failed call has left on this thread, or the next kernel would raise it.

    PyTorch does not expose cudaGetLastError, but it calls that after launching any kernel.
    """
    with suppress(RuntimeError):
        torch.ones(1, device=device)
