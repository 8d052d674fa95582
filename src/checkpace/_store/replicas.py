"""Tell the tensors that are alike on every rank from those that only share a name.

DCP takes every plain tensor for a replica, and stores one rank's. That loses batch-norm statistics,
RNG states, and whole layers of a model that is split by hand. It also trusts a DTensor's
placements, though nothing keeps the replicas that they declare equal.

A *copy* is one whole tensor: a rank's plain tensor, or the shards of a DTensor that some ranks hold
between them. Copies with the same bytes are one *version*, which is stored once.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor
from xxhash import xxh3_128, xxh3_128_digest

from checkpace._store.hashing import hash_all
from checkpace._store.state import tensors


class Seat(NamedTuple):
    """Which piece of which copy a rank holds."""

    layout: str
    """How the copy is cut up. It is empty for a plain tensor."""
    first_rank: int
    """The lowest of the ranks that hold the copy."""
    ranks: int
    piece: int | None
    """None on a rank outside the DTensor's mesh."""


class Mark(NamedTuple):
    seat: Seat
    form: str
    """The whole tensor's dtype and shape."""
    hash: bytes


class Summary(NamedTuple):
    """A rank's marks in a few bytes, which is all that is sent while no copies differ."""

    outline: bytes
    pieces: dict[tuple[str, int | None], bytes]


def mark_all(named: Mapping[str, Tensor], rank: int, world_size: int) -> dict[str, Mark]:
    """Hash this rank's piece of each tensor that may have another copy."""
    whole = Seat("", rank, 1, 0)
    known: dict[object, Seat] = {}
    seats = {}
    for key, tensor in named.items():
        if isinstance(tensor, DTensor):
            spread = (id(tensor.device_mesh), tensor.placements)
            if spread not in known:
                known[spread] = _seat(tensor)
            seats[key] = known[spread]
        else:
            seats[key] = whole
    # What is sharded over every rank, as FSDP's weights are, has no second copy to differ from.
    hashes = hash_all(
        {key: tensors.local(named[key]) for key, seat in seats.items() if seat.ranks < world_size}
    )
    return {
        key: Mark(seats[key], f"{tensor.dtype}{tuple(tensor.shape)}", hashes.get(key, b""))
        for key, tensor in named.items()
    }


def _seat(tensor: DTensor) -> Seat:
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    # The ranks of one copy agree in each replicated dimension of the mesh, and span the others.
    index = tuple(
        at if placement.is_replicate() else slice(None)
        for at, placement in zip(coordinate or [0] * mesh.ndim, tensor.placements, strict=True)
    )
    grid = mesh.mesh[index]
    ranks = grid.flatten().tolist()
    cuts = [placement for placement in tensor.placements if not placement.is_replicate()]
    layout = f"{cuts}{tuple(grid.shape)}" if len(ranks) > 1 else ""
    piece = None if coordinate is None else ranks.index(mesh.get_rank())
    return Seat(layout, min(ranks), len(ranks), piece)


def summarize(marks: Mapping[str, Mark]) -> Summary:
    pieces: dict[tuple[str, int | None], xxh3_128] = defaultdict(xxh3_128)
    for key, mark in marks.items():
        pieces[mark.seat.layout, mark.seat.piece].update(f"{key}\0".encode() + mark.hash)
    outline = [(key, mark.form, mark.seat.layout) for key, mark in marks.items()]
    return Summary(
        xxh3_128_digest(repr(outline).encode()),
        {piece: digest.digest() for piece, digest in pieces.items()},
    )


def all_alike(summaries: Sequence[Summary]) -> bool:
    """Return True only if each tensor has one version. After False, `renames` has the last word."""
    first = summaries[0]
    seen: dict[tuple[str, int | None], bytes] = {}
    for summary in summaries:
        if summary.outline != first.outline:
            return False
        for piece, digest in summary.pieces.items():
            if seen.setdefault(piece, digest) != digest:
                return False
    return True


def version_key(key: str, rank: int) -> str:
    return f"{key}@{rank}"


def renames(marks: Sequence[Mapping[str, Mark]]) -> list[dict[str, str]]:
    """Give each rank new keys for its tensors that differ from the first copy of that name.

    Each version is named after the lowest rank that has it, and so is stored once.
    """
    copies: dict[tuple[str, int], set[object]] = defaultdict(set)
    for mine in marks:
        for key, (seat, form, digest) in mine.items():
            if seat.piece is not None:
                copies[key, seat.first_rank].add((form, seat.layout, seat.piece, digest))
    versions: dict[str, dict[frozenset[object], str]] = defaultdict(dict)
    stored = {}
    for (key, rank), pieces in copies.items():
        name = version_key(key, rank) if versions[key] else key
        stored[key, rank] = versions[key].setdefault(frozenset(pieces), name)
    answers = []
    for mine in marks:
        keys = {key: stored.get((key, mark.seat.first_rank), key) for key, mark in mine.items()}
        answers.append({key: new for key, new in keys.items() if new != key})
    return answers
