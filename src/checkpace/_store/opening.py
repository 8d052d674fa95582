"""Open a store's tiers on every rank. This disturbs no job that is running there."""

import os
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from checkpace._checkpoints import marks
from checkpace._checkpoints.writer import Writer
from checkpace._core.errors import InputError
from checkpace._core.findings import Finding, FindingLog
from checkpace._core.locations import open_location
from checkpace._core.locations.base import Location
from checkpace._core.locations.folder import Folder
from checkpace._distributed.ranks import Ranks, explained
from checkpace._store import names
from checkpace._store.catalog import Catalog
from checkpace._store.reuse import FileReuse


@dataclass
class Tier:
    catalog: Catalog
    leads: bool
    """Of the ranks that share a location, only the one that leads commits and prunes."""
    writer: Writer | None = None
    """The leading rank has one, unless the store is read-only."""
    reuse: FileReuse = field(default_factory=FileReuse)

    @property
    def location(self) -> Location:
        return self.catalog.location


def local_folder(local: str | os.PathLike[str] | None) -> Path | None:
    if local is None:
        return None
    if not isinstance(fast := open_location(local), Folder):
        raise InputError(f"local is {fast.url}, and must be a folder, such as /dev/shm/run.")
    return fast.path


def open_local(
    ranks: Ranks, durable: Location, folder: Path | None, findings: FindingLog, *, read_only: bool
) -> Tier | None:
    """Named for the store, so that no other job's checkpoints, or a deleted run's, are in it."""

    def choose(places: list[tuple[str, Path | None]]) -> list[tuple[str | None, bool]]:
        if len({folder is None for _, folder in places}) > 1:
            raise InputError("Only some ranks were given a local tier. Give it to all, or to none.")
        identity = _identity(durable, read_only=read_only) if folder else None
        firsts = {place: rank for rank, place in reversed(list(enumerate(places)))}
        return [(identity, firsts[place] == rank) for rank, place in enumerate(places)]

    try:
        identity, leads = ranks.gather_and_scatter(lambda: (socket.gethostname(), folder), choose)
    except OSError as error:
        raise InputError(f"Cannot open the store: {explained(error)}. Check it.") from error
    if not (folder and identity):
        return None
    stem = f"mirror-{xxh3_64_hexdigest(os.fsencode(durable.url))}-"
    mine = folder / (stem + identity.removeprefix("store-"))
    with suppress(OSError):
        if stale := [path for path in folder.glob(f"{stem}*") if path != mine]:
            findings.add(
                Finding(
                    code="local_tier_stale",
                    message=f"{stale[0]} is the local tier of a store that has since been removed "
                    f"from {durable.url}, and is not used. Delete it, or open it with "
                    "read_only=True to restore from it.",
                )
            )
    return Tier(Catalog(Folder(mine, retry_s=0)), leads)


def _identity(durable: Location, *, read_only: bool) -> str | None:
    found = min(filter(names.IDENTITY.fullmatch, durable.entries().files), default=None)
    if not (found or read_only):
        marks.write(durable, found := f"store-{os.urandom(8).hex()}")
    return found
