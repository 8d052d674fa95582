"""Open a store's tiers on every rank, and take a new generation."""

import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from checkpace._core.errors import InputError
from checkpace._core.findings import Finding, FindingLog
from checkpace._core.locations import open_location
from checkpace._core.locations.base import Location
from checkpace._core.locations.folder import Folder
from checkpace._store import names
from checkpace._store.catalog import is_checkpoint
from checkpace._store.names import Generation
from checkpace._store.ranks import Ranks, explained
from checkpace._store.tier import Tier

_VISIBLE_WITHIN_S = 10


class Tiers(NamedTuple):
    durable: Tier
    local: Tier | None


def take_generation(ranks: Ranks, tier: Tier) -> Generation:
    """From here on, older writers can neither commit nor prune."""

    def claim(_: object) -> Generation:
        if is_checkpoint(tier.location.entries().files):
            raise InputError(
                f"{tier.location.url} is one checkpoint, not a folder of them. Give the folder "
                "above it, or pass read_only=True."
            )
        generation = Generation.after(tier.newest_generation().number)
        tier.mark(generation.marker)
        return generation

    try:
        generation = ranks.decide(lambda: None, claim)
        if ranks.size > 1:
            ranks.each(lambda: _wait_to_see(tier.location, generation))
    except OSError as error:
        raise InputError(
            f"Cannot write checkpoints: {explained(error)}. Check the location and your access to "
            "it, or pass read_only=True to look only."
        ) from error
    return generation


def local_folder(local: str | os.PathLike[str] | None) -> Path | None:
    if local is None:
        return None
    if not isinstance(fast := open_location(local), Folder):
        raise InputError(f"local is {fast.url}, and must be a folder, such as /dev/shm/run.")
    return fast.path


def open_local(
    ranks: Ranks, durable: Tier, folder: Path | None, findings: FindingLog, *, read_only: bool
) -> Tier | None:
    """Named for the store, so that no other job's checkpoints, or a deleted run's, are in it."""

    def choose(places: list[tuple[str, Path | None]]) -> list[tuple[str | None, bool]]:
        if len({folder is None for _, folder in places}) > 1:
            raise InputError("Only some ranks were given a local tier. Give it to all, or to none.")
        identity = _identity(durable, read_only=read_only) if folder else None
        firsts = {place: rank for rank, place in reversed(list(enumerate(places)))}
        return [(identity, firsts[place] == rank) for rank, place in enumerate(places)]

    try:
        identity, leads = ranks.deal(lambda: (socket.gethostname(), folder), choose)
    except OSError as error:
        raise InputError(f"Cannot open the store: {explained(error)}. Check it.") from error
    if not (folder and identity):
        return None
    stem = f"mirror-{xxh3_64_hexdigest(os.fsencode(durable.location.url))}-"
    mine = folder / (stem + identity.removeprefix("store-"))
    with suppress(OSError):
        if stale := [each for each in folder.glob(f"{stem}*") if each != mine]:
            findings.add(
                Finding(
                    code="local_tier_stale",
                    message=f"{stale[0]} is the local tier of a store that has since been removed "
                    f"from {durable.location.url}, and is not used. Delete it, or open it with "
                    "read_only=True to restore from it.",
                )
            )
    return Tier(Folder(mine, retry_s=0), leads=leads)


def _identity(durable: Tier, *, read_only: bool) -> str | None:
    found = min(filter(names.IDENTITY.fullmatch, durable.location.entries().files), default=None)
    if not (found or read_only):
        durable.mark(found := f"store-{os.urandom(8).hex()}")
    return found


def _wait_to_see(location: Location, generation: Generation) -> None:
    deadline = time.monotonic() + min(_VISIBLE_WITHIN_S, location.retry_s)
    while True:
        try:
            location.size(generation.marker)
            return
        except FileNotFoundError:
            if time.monotonic() > deadline:
                raise InputError(
                    f"{location.url} is not the folder that rank 0 writes to. Give every rank the "
                    "same location on shared storage; a node's own disk can be the local tier."
                ) from None
            time.sleep(0.2)
