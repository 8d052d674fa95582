"""Work out which rank wrote which box of a regularly sharded tensor.

A list of every shard would grow with the ranks times the tensors. A grid is the rule that made the
shards, so it takes a few numbers on any number of ranks.
"""

from collections.abc import Sequence
from math import prod
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

_Index = Annotated[int, Meta(ge=0, lt=2**31)]
_Positive = Annotated[int, Meta(ge=1, lt=2**31)]


class Box(NamedTuple):
    """A part of a tensor, given by its first element and its size in each dimension."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def elements(self) -> int:
        return prod(self.sizes)

    def overlap(self, other: "Box") -> "Box":
        """Return the part that both boxes cover, which may have no elements."""
        starts = tuple(map(max, self.offsets, other.offsets))
        ends = map(min, self._ends(), other._ends())
        return Box(starts, tuple(max(end - at, 0) for at, end in zip(starts, ends, strict=True)))

    def offsets_within(self, outer: "Box") -> tuple[int, ...]:
        return tuple(at - origin for at, origin in zip(self.offsets, outer.offsets, strict=True))

    def _ends(self) -> list[int]:
        return [at + size for at, size in zip(self.offsets, self.sizes, strict=True)]


class Cut(NamedTuple):
    """Splits one dimension as torch.chunk does. Each part is `stride` ranks on from the last."""

    dim: _Index
    parts: _Positive
    stride: _Positive


class Grid(Struct, frozen=True, array_like=True, gc=False):
    """A tensor's shards. Each cut in turn splits every box that the cuts before it made."""

    first_rank: _Index
    cuts: Annotated[tuple[Cut, ...], Meta(max_length=64)]

    def ranks(self) -> list[int]:
        """List the ranks that hold a shard, even an empty one."""
        ranks = [self.first_rank]
        for cut in self.cuts:
            ranks = [rank + part * cut.stride for rank in ranks for part in range(cut.parts)]
        return ranks

    def fits(self, shape: Sequence[int], world_size: int) -> bool:
        """Tell whether the grid cuts only dimensions and ranks that exist."""
        last_rank = self.first_rank + sum((cut.parts - 1) * cut.stride for cut in self.cuts)
        return (
            last_rank < world_size
            and prod(cut.parts for cut in self.cuts) <= world_size
            and all(cut.dim < len(shape) for cut in self.cuts)
        )

    def shards_in(self, shape: Sequence[int], wanted: Box) -> list[tuple[int, Box]]:
        """List the rank and the box of each shard that has elements in `wanted`."""
        if not wanted.elements:
            return []
        found = [(self.first_rank, Box.whole(shape))]
        for cut in self.cuts:
            found = [shard for rank, box in found for shard in _split(rank, box, cut, wanted)]
        return found


def _split(rank: int, box: Box, cut: Cut, wanted: Box) -> list[tuple[int, Box]]:
    """Cut a box, and keep the parts that reach into `wanted`."""
    dim = cut.dim
    origin, length = box.offsets[dim], box.sizes[dim]
    step = -(-length // cut.parts)
    start = max(wanted.offsets[dim] - origin, 0)
    end = min(wanted.offsets[dim] + wanted.sizes[dim] - origin, length)
    parts = []
    for part in range(start // step, -(-end // step)):
        offsets = (*box.offsets[:dim], origin + part * step, *box.offsets[dim + 1 :])
        sizes = (*box.sizes[:dim], min(step, length - part * step), *box.sizes[dim + 1 :])
        parts.append((rank + part * cut.stride, Box(offsets, sizes)))
    return parts
