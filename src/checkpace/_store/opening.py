"""Open a store's tiers on every rank, and take a new generation in them."""

import os
import socket
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from checkpace._core.errors import InputError
from checkpace._core.locations import open_location
from checkpace._core.locations.base import Location
from checkpace._core.locations.folder import Folder
from checkpace._store.catalog import is_checkpoint
from checkpace._store.names import Generation
from checkpace._store.ranks import Ranks, explained
from checkpace._store.tier import Tier

Where = str | os.PathLike[str]
_VISIBLE_WITHIN_S = 10


class Tiers(NamedTuple):
    durable: Tier
    local: Tier | None


def open_tiers(
    ranks: Ranks,
    where: Where,
    local: Where | None,
    options: Mapping[str, Any] | None,
    retry_s: float,
) -> Tiers:
    places: list[Location] = []

    def open_mine() -> tuple[str, str] | None:
        places.append(open_location(where, options, retry_s))
        if local is None:
            return None
        if not isinstance(fast := open_location(local), Folder):
            raise InputError(f"local is {fast.url}, and must be a folder, such as /dev/shm/run.")
        # Jobs that are given the same scratch folder must not restore each other's checkpoints.
        digest = xxh3_64_hexdigest(os.fsencode(places[0].url))
        places.append(Folder(fast.path / f"mirror-{digest}", retry_s=0))
        return socket.gethostname(), places[1].url

    def first_to_have(folders: list[tuple[str, str] | None]) -> list[bool]:
        if None in folders and any(folders):
            raise InputError("Only some ranks were given a local tier. Give it to all, or to none.")
        firsts = {folder: rank for rank, folder in reversed(list(enumerate(folders)))}
        return [firsts[folder] == rank for rank, folder in enumerate(folders)]

    leads = ranks.deal(open_mine, first_to_have)
    return Tiers(
        Tier(places[0], leads=ranks.rank == 0), Tier(places[1], leads=leads) if places[1:] else None
    )


def take_generation(ranks: Ranks, tiers: Tiers) -> Generation:
    """From here on, older writers can neither commit nor prune."""
    led = [tier for tier in tiers if tier and tier.leads]

    def newest() -> int:
        location = tiers.durable.location
        if tiers.durable.leads and is_checkpoint(location.entries().files):
            raise InputError(
                f"{location.url} is one checkpoint, not a folder of them. Give the folder above "
                "it, or pass read_only=True."
            )
        return max((tier.newest_generation().number for tier in led), default=0)

    def claim() -> None:
        for tier in led:
            tier.claim(generation)

    try:
        generation = ranks.decide(newest, lambda numbers: Generation.after(max(numbers)))
        ranks.each(claim)
        if ranks.size > 1:
            ranks.each(lambda: _wait_to_see(tiers.durable.location, generation))
    except OSError as error:
        raise InputError(
            f"Cannot write checkpoints: {explained(error)}. Check the location and your access to "
            "it, or pass read_only=True to look only."
        ) from error
    return generation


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
