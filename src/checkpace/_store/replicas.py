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


class CopyPiece(NamedTuple):
    """Says which piece of which copy a rank holds."""

    layout: str
    """How the copy is cut up. It is empty for a plain tensor."""
    first_rank: int
    """The lowest of the ranks that hold the copy."""
    ranks: int
    """How many ranks hold the copy."""
    number: int | None
    """This rank's position among those. It is None on a rank outside the DTensor's mesh."""


class Fingerprint(NamedTuple):
    """What is compared of one rank's piece of a tensor."""

    piece: CopyPiece
    form: str
    """The whole tensor's dtype and shape."""
    hash: bytes


class FingerprintDigest(NamedTuple):
    """A rank's fingerprints in a few bytes, which is all that is sent while no copies differ."""

    outline: bytes
    pieces: dict[tuple[str, int | None], bytes]


def fingerprint_all(
    named: Mapping[str, Tensor], rank: int, world_size: int
) -> dict[str, Fingerprint]:
    """Hash this rank's piece of each tensor that may have another copy."""
    whole = CopyPiece("", rank, 1, 0)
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
    # What is sharded over every rank, as FSDP's weights are, has no second copy to differ from.
    hashes = hash_all(
        {key: tensors.local(named[key]) for key, piece in held.items() if piece.ranks < world_size}
    )
    return {
        key: Fingerprint(held[key], f"{tensor.dtype}{tuple(tensor.shape)}", hashes.get(key, b""))
        for key, tensor in named.items()
    }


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
    grid = mesh.mesh[index]
    ranks = grid.flatten().tolist()
    cuts = [placement for placement in tensor.placements if not placement.is_replicate()]
    layout = f"{cuts}{tuple(grid.shape)}" if len(ranks) > 1 else ""
    number = None if coordinate is None else ranks.index(mesh.get_rank())
    return CopyPiece(layout, min(ranks), len(ranks), number)


def summarize(fingerprints: Mapping[str, Fingerprint]) -> FingerprintDigest:
    """Digest a rank's fingerprints: their names and shapes, and the bytes of each kind of piece."""
    pieces: dict[tuple[str, int | None], xxh3_128] = defaultdict(xxh3_128)
    outline = []
    for key, (piece, form, digest) in fingerprints.items():
        pieces[piece.layout, piece.number].update(f"{key}\0".encode() + digest)
        outline.append((key, form, piece.layout))
    return FingerprintDigest(
        xxh3_128_digest(repr(outline).encode()),
        {kind: running.digest() for kind, running in pieces.items()},
    )


def all_alike(summaries: Sequence[FingerprintDigest]) -> bool:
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
    """Return the key under which a rank's own version of a tensor is stored."""
    return f"{key}@{rank}"


def renames(fingerprints: Sequence[Mapping[str, Fingerprint]]) -> list[dict[str, str]]:
    """Give each rank new keys for its tensors that differ from the first copy of that name.

    Each version is named after the lowest rank that has it, and so is stored once.
    """
    copies: dict[tuple[str, int], set[object]] = defaultdict(set)
    for of_rank in fingerprints:
        for key, (piece, form, digest) in of_rank.items():
            if piece.number is not None:
                copies[key, piece.first_rank].add((form, piece.layout, piece.number, digest))
    # The first version of a tensor keeps the plain key.
    versions: dict[str, dict[frozenset[object], str]] = defaultdict(dict)
    stored = {}
    for (key, rank), pieces in copies.items():
        name = version_key(key, rank) if versions[key] else key
        stored[key, rank] = versions[key].setdefault(frozenset(pieces), name)
    renames_by_rank = []
    for of_rank in fingerprints:
        keys = {
            key: stored.get((key, fingerprint.piece.first_rank), key)
            for key, fingerprint in of_rank.items()
        }
        renames_by_rank.append({key: new for key, new in keys.items() if new != key})
    return renames_by_rank
