"""Decide which rank writes which tensor, and make the manifest's table of where each one lies.

Rank 0's work grows with the ranks plus the tensors, and not with their product:

1. The first rank of each copy of a tensor makes an `Offer` of it. Equal offers merge on the way.
2. Rank 0 picks one copy of each tensor, so that the ranks write about as much as each other.
3. Each rank lays its own files out, and reports them as a `FilePlan`.
4. Rank 0 makes the table. A regularly sharded tensor is a grid there, whatever its ranks.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import prod
from typing import NamedTuple

from torch import Tensor
from xxhash import xxh3_64_hexdigest

from checkpace._core.errors import InputError
from checkpace._distributed.ranks import Ranks
from checkpace._store import manifest, replicas, shards
from checkpace._store.copies import BoxFinder, RankSet, add_holders, pieces_held
from checkpace._store.grids import Box, Cut, Grid
from checkpace._store.manifest import Chunk, FileHeader, StoredTensor, Table
from checkpace._store.shards import Shard, ShardEntry
from checkpace._store.state.capture import Capture
from checkpace._store.state.leaves import dtype_name

_TINY_BYTES = 64


@dataclass(frozen=True)
class Share:
    """What one rank writes in a save."""

    shards: list[Shard]
    tensors: dict[str, Tensor]
    """This rank's tensors, by the key that each is stored under."""
    renamed: dict[str, str]
    """The stored key of each tensor of which this rank has a version of its own."""
    differed: set[str]
    """The parts of the state in which this rank has tensors of its own."""


class Form(NamedTuple):
    """A whole tensor, as all the ranks that hold a piece of it must see it."""

    key: str
    dtype: str
    item_bytes: int
    shape: tuple[int, ...]
    cuts: tuple[Cut, ...] | None
    """They are empty if it is not sharded, and None if its mesh is irregular."""

    @property
    def shard_bytes(self) -> int:
        """The average size of a shard, as far as the cuts tell."""
        return prod(self.shape) * self.item_bytes // prod(cut.parts for cut in self.cuts or ())


class Holding(NamedTuple):
    """One rank's piece of one tensor."""

    form: Form
    first_rank: int
    box: Box


class Offer(NamedTuple):
    """The copies that a run of ranks could write."""

    copies: dict[Form, RankSet]
    """The first rank of each copy."""
    off_grid: set[str]
    """The keys of sharded tensors whose grid would not put each shard where PyTorch does."""
    first_ranks: list[set[int]]
    """For each rank, those of the copies that it helps to hold."""


class Assignment(NamedTuple):
    """What rank 0 tells a rank to write."""

    keys: dict[int, set[str]]
    """The tensors to write, by the first rank of their copy."""
    off_grid: set[str]


class FilePlan(NamedTuple):
    """The files that a run of ranks will write, in rank order."""

    files: list[tuple[FileHeader, list[tuple[str, int, Box]]]]
    """Each file's header, and the key, the start and the box of its chunks that no grid covers."""
    elements: Counter[Form]
    """How much of each sharded tensor is in them."""


class Planner:
    """Plans saves, and reuses a plan for as long as no rank's tensors change name or shape."""

    def __init__(self, ranks: Ranks) -> None:
        self.table = Table({}, [])
        """Only rank 0 has it, and it numbers the files in rank order."""
        self._ranks = ranks
        self._shards: list[Shard] = []
        self._planned_for: object = None

    def share(self, capture: Capture, differing: dict[str, str], steady: frozenset[str]) -> Share:
        """Return this rank's share of a save. Every rank calls this together.

        It reads no tensor's values, so training may go on meanwhile. `differing` is what that
        method returned, and `steady` has the keys of the tensors that go into files of their own.
        """
        ranks = self._ranks
        per_rank = {key: replicas.version_key(key, ranks.rank) for key in capture.per_rank_keys}
        renamed = differing | per_rank
        tensors = {renamed.get(key, key): tensor for key, tensor in capture.tensors.items()}
        steady = frozenset(renamed.get(key, key) for key in steady)
        outline = [
            (key, tensor.dtype, tensor.shape, getattr(tensor, "_spec", None), key in steady)
            for key, tensor in tensors.items()
        ]
        if ranks.reduce(lambda: outline != self._planned_for, any):
            self._planned_for = None
            self._plan(tensors, steady)
            self._planned_for = outline
        return Share(self._shards, tensors, renamed, {capture.parts[key] for key in differing})

    def differing(self, capture: Capture) -> dict[str, str]:
        """Return a new key for each tensor here that differs from its namesake on a lower rank."""
        if self._ranks.size == 1:
            return {}
        shared = {
            key: tensor
            for key, tensor in capture.tensors.items()
            if key not in capture.per_rank_keys
        }
        return replicas.differing(self._ranks, shared)

    def _plan(self, tensors: Mapping[str, Tensor], steady: frozenset[str]) -> None:
        ranks = self._ranks
        held: list[Holding] = []
        chosen: dict[Form, int] = {}

        def make_offer() -> Offer:
            held.extend(holdings(tensors, ranks.rank))
            return offer(held, ranks.rank)

        def choose(offered: Offer) -> list[Assignment]:
            chosen.update(choose_copies(offered))
            return assignments(offered, chosen)

        def lay_out() -> FilePlan:
            self._shards, plan = plan_files(held, assignment, steady)
            return plan

        def tabulate(plan: FilePlan) -> None:
            self.table = make_table(chosen, assignment.off_grid, plan)
            manifest.check_describable(self.table, len(plan.files) + ranks.size)

        assignment = ranks.merge_and_scatter(make_offer, merge_offers, choose)
        ranks.merge_and_broadcast(lay_out, merge_file_plans, tabulate)


def holdings(tensors: Mapping[str, Tensor], rank: int) -> Iterator[Holding]:
    """Yield this rank's piece of each tensor, unless the rank is outside the tensor's mesh."""
    box_of = BoxFinder()
    pieces = pieces_held(tensors, rank)
    for key, tensor in tensors.items():
        piece = pieces[key]
        if piece.number is not None:
            dtype, shape = tensor.dtype, tuple(tensor.shape)
            form = Form(key, dtype_name(dtype), dtype.itemsize, shape, piece.cuts)
            yield Holding(form, piece.first_rank, box_of(tensor))


def offer(held: Sequence[Holding], rank: int) -> Offer:
    """Say what one rank could write."""
    off_grid = {holding.form.key for holding in held if not _is_on_grid(holding, rank)}
    copies = {form: RankSet(rank) for form, first_rank, _ in held if first_rank == rank}
    return Offer(copies, off_grid, [{holding.first_rank for holding in held}])


def _is_on_grid(holding: Holding, rank: int) -> bool:
    form, first_rank, box = holding
    if form.cuts is None:
        return False
    if not (form.cuts and box.elements):
        return True
    return Grid(first_rank, form.cuts).shards_in(form.shape, box) == [(rank, box)]


def merge_offers(offers: Sequence[Offer]) -> Offer:
    merged = Offer({}, set(), [])
    for other in offers:
        add_holders(merged.copies, other.copies.items())
        merged.off_grid.update(other.off_grid)
        merged.first_ranks.extend(other.first_ranks)
    return merged


def choose_copies(offered: Offer) -> dict[Form, int]:
    """Pick the copy of each tensor that is written, and return its first rank."""
    groups: dict[tuple[RankSet, tuple[Cut, ...]], list[Form]] = defaultdict(list)
    keys = set()
    for form, holders in offered.copies.items():
        # Equal copies can be on meshes that are spaced differently. Either kind will do.
        if form.key not in keys:
            keys.add(form.key)
            groups[holders, form.cuts or ()].append(form)
    chosen = {}
    load = [0] * len(offered.first_ranks)
    # What has the fewest copies goes first, so that the rest can even the ranks out.
    for holders, cuts in sorted(groups, key=lambda group: group[0].bits.bit_count()):
        least_loaded = sorted((load[rank], rank) for rank in holders.ranks())
        added: Counter[int] = Counter()
        for form in sorted(groups[holders, cuts], key=lambda form: -form.shard_bytes):
            # If an optimizer's step counts were spread evenly, each rank would have to read
            # every other rank's files in a restore.
            if form.shard_bytes <= _TINY_BYTES:
                chosen[form] = holders.lowest
                continue
            so_far, chosen[form] = least_loaded[0]
            heapq.heapreplace(least_loaded, (so_far + form.shard_bytes, chosen[form]))
            added[chosen[form]] += form.shard_bytes
        for first_rank, size in added.items():
            for rank in Grid(first_rank, cuts).ranks():
                load[rank] += size
    return chosen


def assignments(offered: Offer, chosen: Mapping[Form, int]) -> list[Assignment]:
    """Tell each rank which of the copies that it helps to hold were chosen."""
    keys: dict[int, set[str]] = defaultdict(set)
    for form, first_rank in chosen.items():
        keys[first_rank].add(form.key)
    return [
        Assignment({first: keys[first] for first in firsts}, offered.off_grid)
        for firsts in offered.first_ranks
    ]


def plan_files(
    held: Sequence[Holding], assignment: Assignment, steady: frozenset[str]
) -> tuple[list[Shard], FilePlan]:
    """Lay out one rank's files, and describe them for rank 0."""
    plan = FilePlan([], Counter())
    entries, listed = [], {}
    for form, first_rank, box in held:
        key, is_whole = form.key, form.cuts == ()
        if key not in assignment.keys[first_rank]:
            continue
        if not is_whole:
            plan.elements[form] = box.elements
        if is_whole or box.elements:
            entries.append(ShardEntry(key, form.dtype, form.item_bytes, box.sizes, key in steady))
        if is_whole or key in assignment.off_grid:
            listed[key] = box
    files = shards.divide(sorted(entries))
    for file in files:
        chunks = [(e.key, start, listed[e.key]) for e, start in file.places if e.key in listed]
        plan.files.append((FileHeader(len(file.header), xxh3_64_hexdigest(file.header)), chunks))
    return files, plan


def merge_file_plans(plans: Sequence[FilePlan]) -> FilePlan:
    merged = FilePlan([], Counter())
    for other in plans:
        merged.files.extend(other.files)
        merged.elements.update(other.elements)
    return merged


def make_table(chosen: Mapping[Form, int], off_grid: set[str], plan: FilePlan) -> Table:
    """Make the manifest's table, or refuse a tensor whose shards do not make it up."""
    tensors = {}
    for form, first_rank in chosen.items():
        if form.cuts != () and plan.elements[form] != prod(form.shape):
            raise _incomplete(form.key)
        grid = Grid(first_rank, form.cuts) if form.cuts and form.key not in off_grid else None
        tensors[form.key] = StoredTensor(form.dtype, form.item_bytes, form.shape, [], grid)
    for number, (_, chunks) in enumerate(plan.files):
        for key, start, box in chunks:
            tensors[key].chunks.append(Chunk(number, start, *box))
    _refuse_overlaps({key: tensors[key] for key in off_grid if key in tensors})
    has_grids = any(stored.grid for stored in tensors.values())
    return Table(tensors, [header for header, _ in plan.files] if has_grids else [])


def _refuse_overlaps(tensors: Mapping[str, StoredTensor]) -> None:
    """Refuse a sharding that is not one box for each rank, for which PyTorch's boxes overlap."""
    layouts = {frozenset(chunk.box for chunk in s.chunks): key for key, s in tensors.items()}
    for boxes, key in layouts.items():
        if len(boxes) < len(tensors[key].chunks) or _any_overlap(list(boxes), 0):
            raise _incomplete(key)


def _any_overlap(boxes: list[Box], dim: int) -> bool:
    """Tell whether two boxes overlap. Only those that meet in each dimension are compared."""
    if len(boxes) < 2 or dim == len(boxes[0].sizes):
        return any(one.overlap(other).elements for one, other in combinations(boxes, 2))
    bands: list[list[Box]] = []
    end = 0
    for box in sorted(boxes, key=lambda box: box.offsets[dim]):
        if box.offsets[dim] >= end:
            bands.append([])
        bands[-1].append(box)
        end = max(end, box.offsets[dim] + box.sizes[dim])
    return any(_any_overlap(band, dim + 1) for band in bands)


def _incomplete(key: str) -> InputError:
    return InputError(
        f"The ranks' shards of {key} do not make up one tensor. Every rank of a DTensor's mesh "
        "must save it, under one name, with the same shape, dtype and placements, and outside "
        "PerRank."
    )
