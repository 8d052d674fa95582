"""Choose the memory that each saved tensor is read into: the state's own, or new memory."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import tensor as distributed
from torch.distributed.tensor import DTensor, Placement, Replicate

from checkpace._store.manifest import StoredTensor
from checkpace._store.memory import prefer_huge_pages
from checkpace._store.state import tensors
from checkpace._store.state.leaves import UnsupportedValue, dtype_name, dtype_named


@dataclass(slots=True)
class Destination:
    """One place in the running state that a saved tensor goes to."""

    name: str
    """Its dotted path in the state."""
    key: str
    """The key that the tensor is stored under."""
    node: Mapping[str, Any]
    current: Tensor | None
    may_reuse: bool
    """Whether the current tensor may be filled, if its shape and dtype fit."""
    must_reuse: bool
    """Whether it is a mismatch if the current tensor does not fit."""
    parameter: Tensor | None
    """The parameter whose sharding and device it takes, if it is an optimizer's state."""
    tensor: Any = None
    """The tensor to fill, once it has been chosen."""


class Destinations:
    """All the destinations of a restore. Call `add` for each, `reuse_memory`, then `allocate`."""

    def __init__(self, table: Mapping[str, StoredTensor]) -> None:
        self.all: list[Destination] = []
        self.protected: dict[Hashable, str] = {}
        """The path of each skipped tensor, by its identity. Their memory is never written."""
        self._table = table

    def add(self, destination: Destination) -> None:
        """Add a destination, or raise `UnsupportedValue` if the saved tensor cannot go there."""
        stored, current = self._table[destination.key], destination.current
        if dtype_named(stored.dtype).itemsize != stored.item_bytes:
            raise UnsupportedValue(f"has {stored.item_bytes} bytes for each {stored.dtype}")
        if current is not None:
            tensors.check(current)
            if destination.must_reuse and not fits(current, stored):
                now = tensors.describe(tuple(current.shape), dtype_name(current.dtype))
                then = tensors.describe(stored.shape, stored.dtype)
                raise UnsupportedValue(f"is {now}, and was saved as {then}")
        self.all.append(destination)

    def reuse_memory(self) -> list[str]:
        """Choose the state's own tensors wherever possible, and return the ties that prevent it."""
        owners: dict[Hashable, Destination] = {}
        problems = []
        # Where several destinations share memory, one that must have it gets it first.
        for destination in sorted(self.all, key=lambda destination: not destination.must_reuse):
            name, key, current = destination.name, destination.key, destination.current
            if current is None or not destination.may_reuse or not fits(current, self._table[key]):
                continue
            identity = tensors.identity(current)
            if self.protected and (skipped := self.protected.get(identity)):
                if destination.must_reuse:
                    problems.append(f"{name} is tied to {skipped}, which is skipped")
                continue
            owner = owners.setdefault(identity, destination)
            if owner.key == key and tensors.is_writable(current):
                destination.tensor = current
            elif owner.key != key and destination.must_reuse:
                problems.append(f"{name} is tied to {owner.name}, and was saved apart")
        return problems

    def allocate(self) -> list[tuple[str, Tensor]]:
        """Give the other destinations new memory, and return each tensor to fill with its key."""
        allocated: dict[str, Tensor] = {}
        targets: dict[Hashable, tuple[str, Tensor]] = {}
        for destination in self.all:
            key = destination.key
            if destination.tensor is None:
                if key not in allocated:
                    allocated[key] = _allocate(destination, self._table[key])
                destination.tensor = allocated[key]
            targets[tensors.identity(destination.tensor)] = (key, destination.tensor)
        return list(targets.values())


def fits(tensor: Tensor, stored: StoredTensor) -> bool:
    """Tell whether a tensor has the shape and dtype of a stored one."""
    return tuple(tensor.shape) == stored.shape and dtype_name(tensor.dtype) == stored.dtype


def sharding_parameter(
    parameters: Sequence[DTensor], stored: StoredTensor, node: Mapping[str, Any]
) -> DTensor | None:
    """Find a parameter that a tensor is sharded like, going by its shape and saved placements.

    This serves an optimizer inside another object, whose state_dict does not say which parameter
    each tensor belongs to.
    """
    by_placements = {
        str(parameter.placements): parameter
        for parameter in parameters
        if parameter.shape == stored.shape
    }
    if len(by_placements) == 1:
        return by_placements.popitem()[1]
    if "placements" not in node:
        return None
    if node["placements"] not in by_placements:
        raise UnsupportedValue(
            "was sharded, and its owner has none yet. Put the optimizer in the state"
        )
    return by_placements[node["placements"]]


def _allocate(destination: Destination, stored: StoredTensor) -> Tensor:
    """Make an empty tensor that is laid out like the current one, or else like its parameter."""
    dtype, like = dtype_named(stored.dtype), destination.current
    if like is None and stored.shape:
        like = destination.parameter
    if isinstance(like, DTensor):
        tensor = _sharded_like(like, stored.shape, dtype)
    elif like is not None and tuple(like.shape) == stored.shape and tensors.is_dense(like):
        tensor = torch.empty_like(like.detach(), dtype=dtype)
    else:
        tensor = torch.empty(stored.shape, dtype=dtype, device=_device_for(destination))
    shard = tensors.local(tensor)
    if shard.is_cpu:
        prefer_huge_pages(shard.data_ptr(), shard.nbytes)
    if destination.node.get("grad") == "parameter":
        return torch.nn.Parameter(tensor)
    return tensor.requires_grad_() if "grad" in destination.node else tensor


def _device_for(destination: Destination) -> torch.device | str:
    if destination.current is not None:
        return destination.current.device
    if destination.node.get("device") != "cuda" or not torch.cuda.is_available():
        return "cpu"
    return "cuda" if destination.parameter is None else destination.parameter.device


def _sharded_like(like: DTensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if tuple(like.shape) == shape:
        return torch.empty_like(like.detach(), dtype=dtype)
    # Factored state, as in Adafactor, is sharded only along the dimensions that it kept.
    placements: list[Placement] = []
    for placement in like.placements:
        dim = getattr(placement, "dim", 0)
        is_kept = len(shape) == like.ndim and shape[dim] == like.shape[dim]
        placements.append(placement if is_kept else Replicate())
    return distributed.empty(
        shape, dtype=dtype, device_mesh=like.device_mesh, placements=placements
    )
