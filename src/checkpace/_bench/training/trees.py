"""A state as plain trees of tensors and values, which is how other libraries take it."""

import ctypes
import mmap
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree
from xxhash import xxh3_64

from checkpace._store.per_rank import PerRank
from checkpace._store.state import tensors

_DEEPEST = 3


def unwrapped(part: Any) -> Any:
    return part.value if isinstance(part, PerRank) else part


def is_stateful(part: Any) -> bool:
    return hasattr(part, "state_dict") and hasattr(part, "load_state_dict")


def plain(part: Any) -> Any:
    """With each object in it as its state_dict."""
    part = unwrapped(part)
    if is_stateful(part):
        return part.state_dict()
    if isinstance(part, torch.Generator | np.random.RandomState):
        return part.get_state()
    if isinstance(part, np.random.Generator):
        return part.bit_generator.state
    if isinstance(part, random.Random):
        return part.getstate()
    if isinstance(part, dict):
        return {key: plain(each) for key, each in part.items()}
    return type(part)(map(plain, part)) if type(part) in (list, tuple) else part


def put(part: Any, tree: Any) -> Any:
    """The reverse of `plain`, in place wherever that can be. Returns the part."""
    if isinstance(part, PerRank):
        part.value = put(part.value, tree)
    elif is_stateful(part):
        part.load_state_dict(tree)
    elif isinstance(part, torch.Generator | np.random.RandomState):
        part.set_state(tree)
    elif isinstance(part, np.random.Generator):
        part.bit_generator.state = tree
    elif isinstance(part, random.Random):
        part.setstate(tree)
    elif isinstance(part, dict):
        part.update({key: put(part.get(key), each) for key, each in tree.items()})
    elif isinstance(part, list):
        part[:] = map(put, [*part, *[None] * len(tree)], tree)
    elif type(part) is tuple:
        return tuple(map(put, part, tree))
    elif isinstance(part, Tensor) and part.shape == tree.shape:
        part.detach().copy_(tree)
    else:
        return tree
    return part


def leaves(tree: Any) -> Iterator[tuple[str, Any]]:
    for path, leaf in pytree.tree_leaves_with_path(tree):
        yield pytree.keystr(path), leaf


def distinct(tree: Any) -> list[Tensor]:
    """Its dense tensors, with tied ones once."""
    dense = filter(tensors.is_dense, pytree.tree_leaves(tree))
    return list({tensors.identity(each): each for each in dense}.values())


def parameters(state: Mapping[str, Any]) -> int:
    """Of `model`, or else of every module, since master weights would count twice."""
    parts = [state["model"]] if isinstance(state.get("model"), nn.Module) else state.values()
    modules = [each for each in pytree.tree_leaves(list(parts)) if isinstance(each, nn.Module)]
    return sum(each.numel() for each in nn.ModuleList(modules).parameters())


def touch(state: Mapping[str, Any]) -> None:
    """Write to each page, so that an engine that only mapped its file has to read it now."""
    for tensor in map(tensors.local, distinct(plain(state))):
        if tensors.is_flat(tensor) and tensor.nbytes >= mmap.PAGESIZE:
            _memory(tensor)[:: mmap.PAGESIZE] |= 0


def align_buffers(state: Mapping[str, Any]) -> None:
    """As DDP's next step will. Most engines keep one rank's, and that is no fault."""
    for part in state.values():
        if isinstance(part, nn.parallel.DistributedDataParallel) and part.broadcast_buffers:
            for buffer in part.buffers():
                torch.distributed.broadcast(buffer, group=part.process_group, group_src=0)


def digests(state: Mapping[str, Any]) -> dict[str, int]:
    """Of each tensor and value on this rank. It shares no code with the Store's way of saving."""
    found = {}
    for name, part in state.items():
        for path, leaf in leaves(plain(part)):
            digest = xxh3_64()
            for piece in _content(leaf, _DEEPEST):
                digest.update(piece)
            found[f"{name}{path}"] = digest.intdigest()
    return found


def _content(leaf: Any, depth: int) -> Iterator[Any]:
    if isinstance(leaf, Tensor):
        mine = tensors.local(leaf).detach().to_dense().contiguous().cpu()
        yield f"{leaf.dtype}{tuple(leaf.shape)}{isinstance(leaf, DTensor)}".encode()
        yield _memory(mine) if mine.nbytes else b""
    elif isinstance(leaf, np.ndarray):
        yield leaf.tobytes()
    elif isinstance(leaf, set | frozenset):
        yield ascii(sorted(map(repr, leaf))).encode()
    elif " at 0x" not in (text := ascii(leaf)):
        yield text.encode()
    elif depth and not callable(leaf):
        # Its text is an address, which says nothing of what it holds.
        for _, each in leaves(plain(getattr(leaf, "__dict__", {}))):
            yield from _content(each, depth - 1)


def _memory(flat: Tensor) -> Any:
    return np.ctypeslib.as_array((ctypes.c_uint8 * flat.nbytes).from_address(flat.data_ptr()))
