"""What a location holds, as far as listings and manifests tell."""

from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

from checkpace._core.locations.base import Location
from checkpace._core.vocabulary import CheckpointStatus
from checkpace._store import manifest, names
from checkpace._store.manifest import Absent, Damaged, Manifest, NewerFormat
from checkpace._store.names import Generation, Name


class Summary(NamedTuple):
    step: int
    saved_at: datetime
    world_size: int
    parts: list[str]
    sizes: dict[str, int]


class Entry(NamedTuple):
    name: Name
    status: CheckpointStatus
    bytes: int
    summary: Summary | None = None
    problem: str | None = None


def is_checkpoint(files: Collection[str]) -> bool:
    return names.record_file(0) in files or names.shard_file(0, 0) in files


def read_manifest(location: Location, name: Name) -> Manifest:
    try:
        manifest.check_json_size(location.size(name.path(names.MANIFEST)), names.MANIFEST)
        return manifest.decode(location.get(name.path(names.MANIFEST)))
    except (FileNotFoundError, IsADirectoryError):
        raise Absent(f"{names.MANIFEST} is missing") from None


def size_problem(file: str, size: int | None, wanted: int) -> Damaged | None:
    if size is None:
        return Absent(f"{file} is missing")
    return None if size == wanted else Damaged(f"{file} has {size:,} bytes, not {wanted:,}")


class Catalog:
    def __init__(self, location: Location) -> None:
        self.location = location
        # A manifest never changes, and can be large.
        self._summaries: dict[Name, Summary] = {}

    def names(self) -> list[Name]:
        """Newest first. A location that is itself a checkpoint's folder holds just that one."""
        entries = self.location.entries()
        if is_checkpoint(entries.files):
            try:
                step = read_manifest(self.location, Name(Generation(0, ""), 0, 0, "")).step
            except (Damaged, NewerFormat):
                step = 0
            return [Name(Generation(0, ""), 0, step, "")]
        found = names.checkpoint_names(entries.folders)
        self._summaries = {name: self._summaries[name] for name in self._summaries.keys() & found}
        return found

    def own_files(self, name: Name) -> dict[str, int]:
        files = self.location.entries(name.folder).files
        return {file: size for file, size in files.items() if names.OWN_FILE.fullmatch(file)}

    def was_committed(self, name: Name) -> bool:
        return _was_committed(self.own_files(name))

    def inspect(self, name: Name) -> Entry:
        files = self.own_files(name)
        held = sum(files.values())
        if not _was_committed(files):
            return Entry(name, "incomplete", held)
        try:
            summary = self._summary(name, files)
        except NewerFormat as error:
            return Entry(name, "newer", held, problem=str(error).rstrip("."))
        except Damaged as error:
            # It may have been pruned since it was listed.
            if not self.was_committed(name):
                return Entry(name, "incomplete", held)
            return Entry(name, "damaged", held, problem=str(error))
        for file, wanted in summary.sizes.items():
            if problem := size_problem(file, files.get(file), wanted):
                return Entry(name, "damaged", held, summary, str(problem))
        if names.DAMAGED in files:
            return Entry(name, "damaged", held, summary, "a restore found it damaged")
        return Entry(name, "complete", held, summary)

    def _summary(self, name: Name, files: Collection[str]) -> Summary:
        if names.MANIFEST not in files or name not in self._summaries:
            read = read_manifest(self.location, name)
            sizes = {file.name: file.bytes for file in read.files}
            self._summaries[name] = Summary(
                read.step, read.saved_at, read.world_size, read.parts, sizes
            )
        return self._summaries[name]


def _was_committed(files: Collection[str]) -> bool:
    has_data = any(map(names.DATA_FILE.fullmatch, files))
    return names.MANIFEST in files or (has_data and names.INCOMPLETE not in files)
