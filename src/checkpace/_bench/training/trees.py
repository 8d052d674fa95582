"""Turn a state into plain trees of tensors and values, as other libraries take it, and back.

A *part* is one entry of a state, such as a model or a random generator. A *tree* is nested dicts,
lists and tuples, whose leaves are tensors and plain values.
"""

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

from checkpace._core.digests import Piece, digest_pieces, tensor_memory
from checkpace._store.per_rank import PerRank
from checkpace._store.state import tensors

_MAX_OBJECT_DEPTH = 3


def to_tree(part: Any) -> Any:
    """Replace each object in a part by its state. The tensors are not copied."""
    if isinstance(part, PerRank):
        part = part.value
    if _has_state_dict(part):
        return part.state_dict()
    if isinstance(part, torch.Generator | np.random.RandomState):
        return part.get_state()
    if isinstance(part, np.random.Generator):
        return part.bit_generator.state
    if isinstance(part, random.Random):
        return part.getstate()
    if isinstance(part, dict):
        return {key: to_tree(value) for key, value in part.items()}
    if type(part) in (list, tuple):
        return type(part)(to_tree(item) for item in part)
    return part


def load_tree(part: Any, tree: Any) -> Any:
    """Undo `to_tree`. Return the part, filled in place, or else the value that replaces it."""
    if isinstance(part, PerRank):
        part.value = load_tree(part.value, tree)
    elif _has_state_dict(part):
        part.load_state_dict(tree)
    elif isinstance(part, torch.Generator | np.random.RandomState):
        part.set_state(tree)
    elif isinstance(part, np.random.Generator):
        part.bit_generator.state = tree
    elif isinstance(part, random.Random):
        part.setstate(tree)
    elif isinstance(part, dict):
        part.update({key: load_tree(part.get(key), value) for key, value in tree.items()})
    elif isinstance(part, list):
        # The saved list may be longer or shorter than the present one.
        present = dict(enumerate(part))
        part[:] = [load_tree(present.get(index), item) for index, item in enumerate(tree)]
    elif type(part) is tuple:
        return tuple(map(load_tree, part, tree))
    elif isinstance(part, Tensor) and part.shape == tree.shape:
        part.detach().copy_(tree)
    else:
        return tree
    return part


def _has_state_dict(part: Any) -> bool:
    return hasattr(part, "state_dict") and hasattr(part, "load_state_dict")


def leaves(tree: Any) -> Iterator[tuple[str, Any]]:
    """Yield each leaf with its path, such as "['state'][0]"."""
    for path, leaf in pytree.tree_leaves_with_path(tree):
        yield pytree.keystr(path), leaf


def distinct_tensors(tree: Any) -> list[Tensor]:
    """List a tree's dense tensors. Those that are tied together are listed once."""
    dense = [leaf for leaf in pytree.tree_leaves(tree) if tensors.is_dense(leaf)]
    return list({tensors.identity(tensor): tensor for tensor in dense}.values())


def count_parameters(state: Mapping[str, Any]) -> int:
    """Count the parameters of the part named "model" or, if there is none, of every module."""
    # To count every module where there is a model would count its master weights too.
    parts = [state["model"]] if isinstance(state.get("model"), nn.Module) else list(state.values())
    modules = [leaf for leaf in pytree.tree_leaves(parts) if isinstance(leaf, nn.Module)]
    return sum(parameter.numel() for parameter in nn.ModuleList(modules).parameters())


def touch(state: Mapping[str, Any]) -> None:
    """Write to each page, so that an engine that only mapped its file has to read it now."""
    for tensor in map(tensors.local, distinct_tensors(to_tree(state))):
        if tensors.is_flat(tensor) and tensor.nbytes >= mmap.PAGESIZE:
            _as_bytes(tensor)[:: mmap.PAGESIZE] |= 0


def broadcast_buffers(state: Mapping[str, Any]) -> None:
    """Give every rank the buffers of rank 0, as DDP's next step would.

    Most engines save only one rank's buffers, which must not count as a changed state.
    """
    for part in state.values():
        if isinstance(part, nn.parallel.DistributedDataParallel) and part.broadcast_buffers:
            for buffer in part.buffers():
                torch.distributed.broadcast(buffer, group=part.process_group, group_src=0)


def digests(state: Mapping[str, Any]) -> dict[str, str]:
    """Return a digest of each tensor and value on this rank, by its path.

    This checks the Store among other engines, and so shares no code with its way of saving.
    """
    return {
        f"{name}{path}": digest_pieces(_content(leaf, _MAX_OBJECT_DEPTH))
        for name, part in state.items()
        for path, leaf in leaves(to_tree(part))
    }


def _content(leaf: Any, depth: int) -> Iterator[Piece]:
    """Yield bytes that are the same in any process for a leaf that holds the same."""
    if isinstance(leaf, Tensor):
        yield f"{leaf.dtype}{tuple(leaf.shape)}{isinstance(leaf, DTensor)}".encode()
        yield from tensor_memory(tensors.local(leaf).detach().to_dense())
    elif isinstance(leaf, np.ndarray):
        yield leaf.tobytes()
    elif isinstance(leaf, set | frozenset):
        yield ascii(sorted(map(repr, leaf))).encode()
    elif " at 0x" not in (text := ascii(leaf)):
        yield text.encode()
    elif depth and not callable(leaf):
        # Its repr is only an address, so its attributes stand for it.
        for _, attribute in leaves(to_tree(getattr(leaf, "__dict__", {}))):
            yield from _content(attribute, depth - 1)


def _as_bytes(tensor: Tensor) -> Any:
    """View the memory of a contiguous CPU tensor as a NumPy array of bytes."""
    return np.ctypeslib.as_array((ctypes.c_uint8 * tensor.nbytes).from_address(tensor.data_ptr()))
