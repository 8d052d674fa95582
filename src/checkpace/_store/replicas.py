"""Tell the tensors that are alike on every rank from those that only share a name.

DCP takes every plain tensor for a replica, and stores one rank's. That loses batch-norm statistics,
RNG states, and whole layers of a model that is split by hand. It also trusts a DTensor's
placements, though nothing keeps the replicas that they declare equal.

Copies with the same bytes are one *version*, which is stored once. What the ranks say of theirs is
merged on its way to rank 0, which therefore hears of each version once and not from each rank.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor
from xxhash import xxh3_128, xxh3_128_digest, xxh3_128_intdigest

from checkpace._distributed.ranks import Ranks
from checkpace._store.copies import CopyPiece, RankSet, add_holders, pieces_held
from checkpace._store.hashing import hash_all
from checkpace._store.state import tensors


class Fingerprint(NamedTuple):
    """What is compared of one rank's piece of a tensor."""

    piece: CopyPiece
    form: str
    """The whole tensor's dtype and shape."""
    hash: bytes


class FingerprintDigest(NamedTuple):
    """Some ranks' fingerprints in a few bytes, which is all that is sent while no copies differ."""

    outline: bytes
    pieces: dict[tuple[str, int | None], bytes]


class _PartialCopy(NamedTuple):
    """The pieces of one copy that have been seen so far."""

    seen: int
    pieces: int
    hash: int
    """The sum of their hashes, which is the same in whichever order they meet."""


class VersionSurvey(NamedTuple):
    """The versions that a run of ranks hold."""

    versions: dict[tuple[str, int], RankSet]
    """The first ranks of the copies, by their key and their hash."""
    partial: dict[tuple[str, int], _PartialCopy]
    """The copies that reach beyond these ranks, by their key and their first rank."""
    first_ranks: list[set[int]]
    """For each rank, those of the copies that it helps to hold."""


def differing(ranks: Ranks, named: Mapping[str, Tensor]) -> dict[str, str]:
    """Return a new key for each tensor here that differs from the first copy of that name.

    Every rank calls this together.
    """
    fingerprints: dict[str, Fingerprint] = {}

    def digest() -> FingerprintDigest | None:
        fingerprints.update(fingerprint_all(named, ranks.rank, ranks.size))
        return summarize(fingerprints)

    if ranks.merge_and_broadcast(digest, merge_digests, lambda merged: merged is not None):
        return {}
    new_keys = ranks.merge_and_scatter(lambda: survey(fingerprints), merge_surveys, renames)
    return {
        key: new_keys[piece.first_rank][key]
        for key, (piece, _, _) in fingerprints.items()
        if key in new_keys[piece.first_rank]
    }


def fingerprint_all(
    named: Mapping[str, Tensor], rank: int, world_size: int
) -> dict[str, Fingerprint]:
    """Hash this rank's piece of each tensor that may have another copy."""
    # What is sharded over every rank, as FSDP's weights are, has no second copy to differ from.
    held = {
        key: piece for key, piece in pieces_held(named, rank).items() if piece.ranks < world_size
    }
    hashes = hash_all({key: tensors.local(named[key]) for key in held})
    return {
        key: Fingerprint(piece, f"{named[key].dtype}{tuple(named[key].shape)}", hashes[key])
        for key, piece in held.items()
    }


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


def merge_digests(digests: Sequence[FingerprintDigest | None]) -> FingerprintDigest | None:
    """Join digests that agree. None says that some tensor may have several versions."""
    if (first := digests[0]) is None:
        return None
    seen: dict[tuple[str, int | None], bytes] = {}
    for other in digests:
        if other is None or other.outline != first.outline:
            return None
        for piece, digest in other.pieces.items():
            if seen.setdefault(piece, digest) != digest:
                return None
    return FingerprintDigest(first.outline, seen)


def version_key(key: str, rank: int) -> str:
    """Return the key under which a rank's own version of a tensor is stored."""
    return f"{key}@{rank}"


def survey(fingerprints: Mapping[str, Fingerprint]) -> VersionSurvey:
    """List one rank's pieces, for `merge_surveys` to join into copies."""
    partial = {}
    for key, (piece, form, digest) in fingerprints.items():
        if piece.number is not None:
            hashed = xxh3_128_intdigest(f"{form} {piece.layout} {piece.number} ".encode() + digest)
            partial[key, piece.first_rank] = _PartialCopy(1, piece.ranks, hashed)
    return VersionSurvey({}, partial, [{piece.first_rank for piece, _, _ in fingerprints.values()}])


def merge_surveys(surveys: Sequence[VersionSurvey]) -> VersionSurvey:
    """Join pieces into copies, and whole copies into versions."""
    merged = VersionSurvey({}, {}, [])
    for other in surveys:
        add_holders(merged.versions, other.versions.items())
        merged.first_ranks.extend(other.first_ranks)
        for (key, first_rank), copy in other.partial.items():
            seen, hashed = copy.seen, copy.hash
            if earlier := merged.partial.pop((key, first_rank), None):
                seen, hashed = seen + earlier.seen, hashed + earlier.hash
            if seen == copy.pieces:
                add_holders(merged.versions, [((key, hashed), RankSet(first_rank))])
            else:
                merged.partial[key, first_rank] = _PartialCopy(seen, copy.pieces, hashed)
    return merged


def renames(found: VersionSurvey) -> list[dict[int, dict[str, str]]]:
    """Give each rank the new keys of the copies that it helps to hold, by their first rank.

    Each version is named after the lowest rank that has it. The first keeps the plain key.
    """
    # A copy that lacks a piece is a version too, so that the planner meets it and refuses it.
    lacking = (((key, copy.hash), RankSet(rank)) for (key, rank), copy in found.partial.items())
    add_holders(found.versions, lacking)
    new_keys: dict[int, dict[str, str]] = defaultdict(dict)
    taken = set()
    for (key, _), holders in sorted(found.versions.items(), key=lambda item: item[1].lowest):
        if key in taken:
            name = version_key(key, holders.lowest)
            for rank in holders.ranks():
                new_keys[rank][key] = name
        taken.add(key)
    return [{first: new_keys[first] for first in firsts} for firsts in found.first_ranks]
