"""Say which copy of each tensor a rank helps to hold, and which ranks hold copies.

A *copy* is one whole tensor: a rank's plain tensor, or the shards of a DTensor that some ranks hold
between them. It is known by the lowest of those ranks, its *first rank*.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement

from checkpace._store.grids import Box, Cut, Grid

K = TypeVar("K", bound=Hashable)


class CopyPiece(NamedTuple):
    """Says which piece of which copy a rank holds."""

    layout: str
    """How the copy is cut up. It is empty for a plain tensor."""
    first_rank: int
    ranks: int
    """How many ranks hold the copy."""
    number: int | None
    """This rank's position among those. It is None on a rank outside the DTensor's mesh."""
    cuts: tuple[Cut, ...] | None
    """The cuts of its grid, or None if its mesh is irregular."""


class RankSet(NamedTuple):
    """Some ranks, in a bit each, so that thousands of tensors can each have a set of thousands."""

    lowest: int
    bits: int = 1
    """Bit N stands for the rank `lowest + N`."""

    def union(self, other: "RankSet") -> "RankSet":
        if other.lowest < self.lowest:
            return other.union(self)
        return RankSet(self.lowest, self.bits | other.bits << (other.lowest - self.lowest))

    def ranks(self) -> list[int]:
        digits = reversed(f"{self.bits:b}")
        return [rank for rank, digit in enumerate(digits, self.lowest) if digit == "1"]


def add_holders(known: dict[K, RankSet], more: Iterable[tuple[K, RankSet]]) -> None:
    """Add ranks to the sets of those that hold each thing."""
    for thing, holders in more:
        known[thing] = known[thing].union(holders) if thing in known else holders


def pieces_held(named: Mapping[str, Tensor], rank: int) -> dict[str, CopyPiece]:
    """Find the piece that this rank holds of each tensor."""
    whole = CopyPiece("", rank, 1, 0, ())
    known: dict[object, CopyPiece] = {}
    held = {}
    for key, tensor in named.items():
        if isinstance(tensor, DTensor):
            spread = (id(tensor.device_mesh), tensor.placements)
            if spread not in known:
                known[spread] = _piece_held(tensor)
            held[key] = known[spread]
        else:
            held[key] = whole
    return held


class BoxFinder:
    """Finds the box of a tensor that this rank holds. It asks PyTorch once for each layout."""

    def __init__(self) -> None:
        self._known: dict[object, Box] = {}

    def __call__(self, tensor: Tensor) -> Box:
        if not isinstance(tensor, DTensor):
            return Box.whole(tensor.shape)
        layout = (id(tensor.device_mesh), tensor.placements, tensor.shape)
        if layout not in self._known:
            with torch.device("cpu"):
                (chunk,) = tensor.__create_chunk_list__()  # type: ignore[no-untyped-call]
            self._known[layout] = Box(tuple(chunk.offsets), tuple(chunk.sizes))
        return self._known[layout]


def _piece_held(tensor: DTensor) -> CopyPiece:
    """Work out from a DTensor's mesh which copy this rank helps to hold."""
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    origin = [0] * mesh.ndim if coordinate is None else coordinate
    # The ranks of one copy agree in each replicated dimension of the mesh, and span the others.
    index = tuple(
        at if placement.is_replicate() else slice(None)
        for at, placement in zip(origin, tensor.placements, strict=True)
    )
    members = mesh.mesh[index]
    ranks = members.flatten().tolist()
    splits = [placement for placement in tensor.placements if not placement.is_replicate()]
    layout = f"{splits}{tuple(members.shape)}" if len(ranks) > 1 else ""
    number = None if coordinate is None else ranks.index(mesh.get_rank())
    return CopyPiece(layout, min(ranks), len(ranks), number, _cuts(splits, members, ranks))


def _cuts(splits: list[Placement], members: Tensor, ranks: list[int]) -> tuple[Cut, ...] | None:
    """Describe how a copy is sharded over its `members`, or return None if no grid can."""
    cuts = []
    for axis, (placement, parts) in enumerate(zip(splits, members.shape, strict=True)):
        if parts > 1:
            stride = int(members.select(axis, 1).flatten()[0]) - ranks[0]
            cut = Cut(getattr(placement, "dim", -1), parts, stride)
            cuts.append((getattr(placement, "split_factor", 1), cut))
    in_mesh_order = tuple(cut for _, cut in cuts)
    if any(cut.dim < 0 or cut.stride < 1 for cut in in_mesh_order):
        return None
    if Grid(ranks[0], in_mesh_order).ranks() != ranks:
        return None
    # FSDP over tensor parallelism comes first in the mesh, but cuts what the other has cut.
    return tuple(cut for _, cut in sorted(cuts, key=lambda pair: pair[0]))
