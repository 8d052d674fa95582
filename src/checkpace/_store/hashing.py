"""Hash tensors' bytes where they are, in host memory or on a GPU."""

import ctypes
import hashlib
from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor
from xxhash import xxh3_128, xxh3_128_digest

from checkpace._core.threads import cores, in_parallel
from checkpace._store.state import tensors

_THREADED_BYTES = 2**20
"""A smaller tensor is hashed in less time than it takes to hand it to a thread."""
_MAX_THREADS = 8
_ROW_BYTES = 64 * 2**10
_ROWS_AT_ONCE = 256
"""These 16 MiB take 64 MiB of the device's memory while they are multiplied."""


def hash_all(named: Mapping[str, Tensor]) -> dict[str, bytes]:
    """Hash each plain tensor's values in row-major order. Shape and dtype are left out."""
    large = [
        key
        for key, tensor in named.items()
        if tensor.nbytes >= _THREADED_BYTES and tensors.is_flat(tensor)
    ]
    # These threads are our own, since torchrun limits PyTorch's to one. XXH3 releases the GIL.
    threads = min(cores(), _MAX_THREADS)
    found = in_parallel(lambda key: hash_on_host(named[key]), large, threads)
    hashes = dict(zip(large, found, strict=True))
    # The rest stay on this thread, whose CUDA stream is the one that training wrote them on.
    for key, tensor in named.items():
        if key not in hashes:
            hashes[key] = hash_on_host(tensor) if tensor.is_cpu else hash_on_device(tensor)
    return hashes


def hash_on_host(tensor: Tensor) -> bytes:
    """Return the XXH3-128 of the tensor's bytes."""
    if not tensors.is_flat(tensor):
        tensor = tensors.bits(tensor).contiguous().cpu()
    if not tensor.nbytes:
        return xxh3_128_digest(b"")
    # A type for each length would fill ctypes' cache, so lengths are rounded up, and then cut.
    memory = (ctypes.c_char * (1 << tensor.nbytes.bit_length())).from_address(tensor.data_ptr())
    return xxh3_128_digest(memoryview(memory)[: tensor.nbytes])


def hash_on_device(tensor: Tensor) -> bytes:
    """Hash a tensor while copying only 16 bytes of each 64 KiB to the host.

    A row of 32-bit words x becomes sum(k[i] * x[i]) mod 2**64, for two sets of random 64-bit
    keys k. Two rows that differ do so in some word by less than 2**32, so each sum is equal for
    at most one choice in 2**33 of that word's key, and both for one in 2**66. The rows' sums are
    then hashed in order on the host, with the bytes that fill no row.
    """
    data = tensors.as_bytes(tensors.bits(tensor).contiguous())
    end = len(data) - len(data) % _ROW_BYTES
    digest = xxh3_128(hash_on_host(data[end:]))
    if end:
        keys = _keys(data.device)
        sums = []
        for rows in torch.split(data[:end].view(-1, 1, _ROW_BYTES), _ROWS_AT_ONCE):
            # Bytes can be seen as words only from an address that is a multiple of four.
            aligned = rows.clone() if rows.storage_offset() % 4 else rows
            sums.append((aligned.view(torch.int32) * keys).sum(2))
        digest.update(hash_on_host(torch.cat(sums)))
    return digest.digest()


@cache
def _keys(device: torch.device) -> Tensor:
    """Make the same keys on every rank, without drawing from the job's random generators."""
    noise = bytearray(hashlib.shake_128(b"checkpace").digest(4 * _ROW_BYTES))
    return torch.frombuffer(noise, dtype=torch.int64).view(2, -1).to(device)
