"""Tell the tensors that are alike on every rank from those that only share a name.

DCP takes every plain tensor for a replica, and stores one rank's. That loses batch-norm statistics,
RNG states, and whole layers of a model that is split by hand.
"""

import ctypes
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from xxhash import xxh3_64

from checkpace._store.state import tensors

_WHOLE_BYTES = 64 * 2**10
_ROW_BYTES = 8 * 1024


def fingerprint(tensor: Tensor) -> int:
    """Of a small tensor's bytes. A large one is first summed by row and column, on its device."""
    digest = xxh3_64(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    if isinstance(tensor, DTensor):
        digest.update(_bytes(tensor.device_mesh.mesh))
        return digest.intdigest()
    data = tensors.as_bytes(tensors.bits(tensor).contiguous())
    if len(data) > _WHOLE_BYTES:
        data = data.clone() if data.storage_offset() % 8 else data
        end = len(data) - len(data) % _ROW_BYTES
        grid = data[:end].view(torch.int64).view(-1, _ROW_BYTES // 8)
        data = torch.cat([torch.cat([grid.sum(0), grid.sum(1)]).view(torch.uint8), data[end:]])
    digest.update(_bytes(data))
    return digest.intdigest()


def _bytes(tensor: Tensor) -> bytes:
    tensor = tensor.contiguous().cpu()
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def version_key(key: str, rank: int) -> str:
    return f"{key}@{rank}"


def renames(fingerprints: Sequence[Mapping[str, int]]) -> list[dict[str, str]]:
    """For each rank, the keys of its tensors that differ from the lowest rank's of that name.

    Each version is named after the lowest rank that has it, and so is stored once.
    """
    versions: dict[str, dict[int, str]] = {}
    answers = []
    for rank, mine in enumerate(fingerprints):
        stored = {}
        for key, mark in mine.items():
            known = versions.setdefault(key, {mark: key})
            stored[key] = known.setdefault(mark, version_key(key, rank))
        answers.append({key: new for key, new in stored.items() if new != key})
    return answers
