"""Where each saved tensor is read to: the state's own memory, or new memory."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import tensor as distributed
from torch.distributed.tensor import DTensor, Replicate

from checkpace._store.manifest import Stored
from checkpace._store.memory import prefer_huge_pages
from checkpace._store.state import tensors
from checkpace._store.state.leaves import Unsupported, dtype_name, dtype_named


@dataclass(slots=True)
class Slot:
    name: str
    key: str
    node: Mapping[str, Any]
    current: Tensor | None
    in_place: bool
    """Whether the current tensor may be filled, if it fits."""
    strict: bool
    """Whether it must be."""
    parameter: Tensor | None
    """For an optimizer's state: what it is sharded like."""
    tensor: Any = None


def fits(tensor: Tensor, stored: Stored) -> bool:
    return tuple(tensor.shape) == stored.shape and dtype_name(tensor.dtype) == stored.dtype


class Slots:
    def __init__(self, table: Mapping[str, Stored]) -> None:
        self.all: list[Slot] = []
        self.table = table
        self.spared: dict[Hashable, str] = {}
        """The tensors that were skipped."""

    def add(self, slot: Slot) -> None:
        stored = self.table[slot.key]
        if dtype_named(stored.dtype).itemsize != stored.item_bytes:
            raise Unsupported(f"has {stored.item_bytes} bytes for each {stored.dtype}")
        if slot.current is not None:
            tensors.check(slot.current)
            if slot.strict and not fits(slot.current, stored):
                now = tensors.describe(tuple(slot.current.shape), dtype_name(slot.current.dtype))
                then = tensors.describe(stored.shape, stored.dtype)
                raise Unsupported(f"is {now}, and was saved as {then}")
        self.all.append(slot)

    def claim(self) -> list[str]:
        """Give slots the state's memory. Returns what is tied here, and was not when saved."""
        owners: dict[Hashable, Slot] = {}
        problems = []
        for slot in sorted(self.all, key=lambda each: not each.strict):
            current = slot.current
            if current is None or not slot.in_place or not fits(current, self.table[slot.key]):
                continue
            if self.spared and (spared := self.spared.get(tensors.identity(current))):
                if slot.strict:
                    problems.append(f"{slot.name} is tied to {spared}, which is skipped")
                continue
            owner = owners.setdefault(tensors.identity(current), slot)
            if owner.key == slot.key and tensors.is_writable(current):
                slot.tensor = current
            elif owner.key != slot.key and slot.strict:
                problems.append(f"{slot.name} is tied to {owner.name}, and was saved apart")
        return problems

    def allocate(self) -> list[tuple[str, Tensor]]:
        """Give the other slots new memory. Returns each tensor to fill, with its key."""
        new: dict[str, Tensor] = {}
        targets: dict[Hashable, tuple[str, Tensor]] = {}
        for slot in self.all:
            if slot.tensor is None:
                if slot.key not in new:
                    new[slot.key] = _new(slot, self.table[slot.key])
                slot.tensor = new[slot.key]
            targets[tensors.identity(slot.tensor)] = (slot.key, slot.tensor)
        return list(targets.values())


def _new(slot: Slot, stored: Stored) -> Tensor:
    dtype, like = dtype_named(stored.dtype), slot.current
    if like is None and stored.shape:
        like = slot.parameter
    if isinstance(like, DTensor):
        tensor = _sharded_like(like, stored.shape, dtype)
    elif like is not None and tuple(like.shape) == stored.shape and tensors.is_dense(like):
        tensor = torch.empty_like(like.detach(), dtype=dtype)
    else:
        tensor = torch.empty(stored.shape, dtype=dtype, device=_device(slot))
    if (mine := tensors.local(tensor)).is_cpu:
        prefer_huge_pages(mine.data_ptr(), mine.nbytes)
    if slot.node.get("grad") == "parameter":
        return torch.nn.Parameter(tensor)
    return tensor.requires_grad_() if "grad" in slot.node else tensor


def _device(slot: Slot) -> torch.device | str:
    if slot.current is not None:
        return slot.current.device
    if slot.node.get("device") != "cuda" or not torch.cuda.is_available():
        return "cpu"
    return "cuda" if slot.parameter is None else slot.parameter.device


def sharded_among(parameters: Sequence[DTensor], stored: Stored, node: Mapping[str, Any]) -> Any:
    """For the state of an optimizer inside another object: the parameter that it is laid out as."""
    layouts = {str(each.placements): each for each in parameters if each.shape == stored.shape}
    if len(layouts) == 1:
        return layouts.popitem()[1]
    if "placements" in node and node["placements"] not in layouts:
        raise Unsupported("was sharded, and its owner has none yet. Put the optimizer in the state")
    return layouts.get(node.get("placements", ""))


def _sharded_like(like: DTensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if tuple(like.shape) == shape:
        return torch.empty_like(like.detach(), dtype=dtype)
    # Factored state, as in Adafactor, is sharded along the dimensions that it kept.
    placements = [
        each
        if len(shape) == like.ndim and shape[dim := getattr(each, "dim", 0)] == like.shape[dim]
        else Replicate()
        for each in like.placements
    ]
    return distributed.empty(
        shape, dtype=dtype, device_mesh=like.device_mesh, placements=placements
    )
