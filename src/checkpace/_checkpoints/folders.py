"""The layout of checkpoints that a framework writes: a folder for each step, with our marker in it.

Two jobs would write one step to the same folder. So a save goes to a private folder inside that
one, and its files are moved up only once the writer has checked that it is still the newest. A
newer writer deletes the private folders of older ones before it writes, which makes a late move
fail.
"""

import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

import msgspec

from checkpace._checkpoints import hashing, markers
from checkpace._checkpoints.layout import ByteProgress, Damaged, Entry, Layout, check_size
from checkpace._checkpoints.markers import COMPLETE, DAMAGED, INCOMPLETE, Marker, NewerMarker
from checkpace._checkpoints.order import NO_GENERATION, ORDER_PATTERN, Generation, Name, Order
from checkpace._core.files import sync_folder
from checkpace._core.locations.base import Location
from checkpace._core.locations.folder import Folder
from checkpace._core.threads import in_parallel

TRAINER_PREFIX = "checkpoint-"
_PRIVATE = re.compile(rf"\.checkpace-{ORDER_PATTERN}")


class Folders(Layout):
    """A step's folder is `prefix` and the step. Where that is taken, the order is added to it.

    `in_place` is for a writer that cannot move files, such as an upload to a bucket.
    """

    def __init__(
        self, location: Location, prefix: str = TRAINER_PREFIX, *, in_place: bool = False
    ) -> None:
        super().__init__(location)
        self._prefix, self._in_place = prefix, in_place
        self._pattern = re.compile(rf"{re.escape(prefix)}(0|[1-9][0-9]{{0,17}})(-{ORDER_PATTERN})?")
        self._unfinished: dict[str, Generation] = {}
        """The writers whose unfinished saves were cleared away, and which may still be alive."""

    def name_for(self, order: Order, step: int) -> Name:
        return Name(order, step, f"{self._prefix}{step}")

    def names(self, known: Mapping[str, Name] | None = None) -> list[Name]:
        known, folders = known or {}, self._folders()
        unknown = [(step, folder) for step, folder in folders if folder not in known]
        found = in_parallel(self._name, unknown, self.location.read_threads)
        found += [(known[folder], True) for _, folder in folders if folder in known]
        named = [name for name, _ in filter(None, found)]
        placed = {name for name, is_placed in filter(None, found) if is_placed}
        for index, name in enumerate(named):
            if name not in placed:
                # Its marker cannot be read, so it is taken to follow the step before it.
                before = [other.order for other in placed if other.step < name.step]
                named[index] = name._replace(order=max(before, default=name.order))
        return sorted(named, reverse=True)

    def unmarked(self) -> list[str]:
        """List the folders that hold files but were not saved through checkpace, newest first."""
        found = []
        for _, folder in sorted(self._folders(), reverse=True):
            files = self.location.entries(folder).files
            if not {COMPLETE, INCOMPLETE} & files.keys() and any(f[0] != "." for f in files):
                found.append(folder)
        return found

    def marker(self, name: Name) -> Marker | None:
        return markers.read(self.location, name.path(COMPLETE))

    def mirrored(self) -> tuple[str, str] | None:
        """Give the folder that the newest checkpoint was saved in, and that folder's mirror."""
        committed = (self.marker(name) for name in self.names())
        return next((marker.mirrored for marker in committed if marker and marker.files), None)

    def was_committed(self, name: Name) -> bool:
        return COMPLETE in self.location.entries(name.folder).files

    def inspect(self, name: Name) -> Entry:
        try:
            marker = self.marker(name)
        except NewerMarker as error:
            return Entry(name, "newer", 0, problem=str(error).rstrip("."))
        if marker is None:
            return Entry(name, "incomplete", 0)
        if not marker.files:
            return Entry(name, "damaged", 0, problem=f"{COMPLETE} cannot be understood")
        listed, problem = self.location.entries(name.folder).files, None
        try:
            for file, size in marker.files.items():
                if listed.get(file) != size:
                    check_size(self.location, name, file, size)
        except Damaged as error:
            # It may have been pruned since it was listed.
            if not self.was_committed(name):
                return Entry(name, "incomplete", 0)
            problem = str(error)
        if not problem and DAMAGED in listed:
            problem = "a restore found it damaged"
        return Entry(
            name,
            "damaged" if problem else "complete",
            sum(marker.files.values()),
            marker.provenance,
            marker.saved_at,
            marker.world_size,
            problem=problem,
        )

    def verify(self, name: Name, progress: ByteProgress | None = None) -> bool:
        marker = self.checked_marker(name)
        hashed = {file: size for file, size in marker.files.items() if file in marker.xxh3}
        for file, found in hashing.checksums(self.location, name, hashed, progress).items():
            if found != marker.xxh3[file]:
                raise Damaged(f"{file} does not match its checksum")
        return hashed == marker.files

    def checked_marker(self, name: Name) -> Marker:
        """Read a checkpoint's marker, and raise `Damaged` unless every file has its size."""
        marker = self.marker(name)
        if not (marker and marker.files):
            raise Damaged(f"{COMPLETE} cannot be understood")
        for file, size in marker.files.items():
            check_size(self.location, name, file, size)
        return marker

    def note_damage(self, name: Name, *, damaged: bool) -> None:
        with suppress(OSError), self.location.without_retries():
            if damaged:
                self.location.put(name.path(DAMAGED), b"")
            elif DAMAGED in self.location.entries(name.folder).files:
                self.location.delete([name.path(DAMAGED)])

    def begin(self, name: Name, run: str) -> Name:
        if not self._free(name, run):
            name = name._replace(folder=f"{name.folder}-{name.order}")
            self.remove(name)
        # What is there now is not this save's, and so is never removed.
        self._mark_begun(name, markers.new(name.step, name.order, {}, theirs=self._times(name)))
        return name

    def _mark_begun(self, name: Name, begun: Marker) -> None:
        self.location.make(name.folder)
        markers.write(self.location, name.path(INCOMPLETE), begun)

    def private_folder(self, name: Name) -> Path:
        """Give the folder that only this save writes to."""
        assert isinstance(self.location, Folder)
        return self.location.path / name.path(_private(name))

    def move_up(self, name: Name, source: Path) -> None:
        """Move a framework's files from `source`, in the private folder, to where it seeks them."""
        assert isinstance(self.location, Folder)
        inside = str(source.relative_to(self.location.path))
        for file in self._walk(inside):
            self.location.make(name.path(file).rpartition("/")[0])
            (source / file).replace(self.location.path / name.path(file))

    def written(self, name: Name) -> dict[str, int]:
        """Give the sizes of the files that are new or changed since the save began."""
        begun = markers.read(self.location, name.path(INCOMPLETE))
        theirs = begun.theirs if begun else {}
        new = (file for file, time in self._times(name).items() if theirs.get(file) != time)
        return {file: self.location.size(name.path(file)) for file in new}

    def draft(self, name: Name, marker: Marker) -> None:
        """Write the marker in the private folder, ready for `seal_draft`."""
        markers.write(self.location, name.path(f"{_private(name)}/{COMPLETE}"), marker)

    def seal_draft(self, name: Name) -> None:
        private = self.private_folder(name)
        (private / COMPLETE).replace(private.parent / COMPLETE)
        self.location.sync(name.folder)
        self.location.delete([name.path(INCOMPLETE)])
        shutil.rmtree(private, ignore_errors=True)

    def seal(self, name: Name, marker: Marker) -> None:
        """Commit a checkpoint that was written in place."""
        markers.write(self.location, name.path(COMPLETE), marker)
        self.location.delete([name.path(INCOMPLETE)])

    def retire(self, name: Name) -> None:
        marker = self.marker(name)
        if not (marker and marker.files and self._owns(name, marker)):
            return
        if isinstance(self.location, Folder):
            # A rename needs no space, and this is how a full disk gets some.
            path = self.location.path / name.folder
            (path / COMPLETE).replace(path / INCOMPLETE)
        else:
            markers.write(self.location, name.path(INCOMPLETE), marker)
            self.location.delete([name.path(COMPLETE)])
        self.location.sync(name.folder)

    def remove(self, name: Name) -> None:
        if self.location.is_link(name.folder):
            return
        self.retire(name)
        begun = markers.read(self.location, name.path(INCOMPLETE))
        if self.was_committed(name) or (begun and not self._owns(name, begun)):
            self._remove_private(name, only=name.order)
            return
        self._remove_private(name)
        files: list[str] = []
        if begun:
            if not begun.files:
                self._unfinished[name.folder] = name.order.generation
            files = [*(begun.files or self.written(name))]
            self.location.delete([name.path(file) for file in (*files, DAMAGED)])
            self.location.delete([name.path(INCOMPLETE)])
        inner = {parent for file in files for parent in PurePosixPath(file).parents}
        for folder in sorted(inner | {PurePosixPath()}, key=lambda path: -len(path.parts)):
            self.location.remove_if_empty(name.path(str(folder)))

    def _folders(self) -> list[tuple[int, str]]:
        matches = map(self._pattern.fullmatch, self.location.entries().folders)
        return [(int(match[1]), match[0]) for match in matches if match]

    def _name(self, found: tuple[int, str]) -> tuple[Name, bool] | None:
        """Name a folder if it is ours, and tell whether its place in the order is known."""
        step, folder = found
        listed = self.location.entries(folder)
        name = Name(Order(NO_GENERATION, step), step, folder)
        for file in (COMPLETE, INCOMPLETE):
            try:
                marker = file in listed.files and markers.read(self.location, name.path(file))
            except NewerMarker:
                return name, False
            if marker:
                is_placed = file == INCOMPLETE or bool(marker.files)
                return name._replace(order=marker.place(step)), is_placed
        # A writer that was shut out may have made its private folder again.
        return (name, True) if any(map(_PRIVATE.fullmatch, listed.folders)) else None

    def _owns(self, name: Name, marker: Marker) -> bool:
        """Tell whether the folder still holds this checkpoint, and not a later one of its step."""
        return marker.place(name.step) == name.order and not self.location.is_link(name.folder)

    def _free(self, name: Name, run: str) -> bool:
        """Empty the folder of a step for a new save, or return False if what is there must stay."""
        if self._in_place and self._unfinished.get(name.folder) not in (
            None,
            name.order.generation,
        ):
            return False
        if not {COMPLETE, INCOMPLETE} & self.location.entries(name.folder).files.keys():
            return True
        for there in self.entries():
            if there.name.folder != name.folder:
                continue
            if there.status == "damaged" and not there.provenance:
                # Its marker names no files, so they stay until new ones take their place.
                self.location.delete([name.path(COMPLETE)])
            elif there.name.order == name.order or _may_be_replaced(there, name, run):
                self.remove(there.name)
        return not {COMPLETE, INCOMPLETE} & self.location.entries(name.folder).files.keys()

    def _remove_private(self, name: Name, only: Order | None = None) -> None:
        if isinstance(self.location, Folder):
            for folder in self.location.entries(name.folder).folders:
                match = _PRIVATE.fullmatch(folder)
                if match and only in (None, Order.parse(*match.groups())):
                    shutil.rmtree(self.location.path / name.path(folder), ignore_errors=True)

    def _times(self, name: Name) -> dict[str, int]:
        """Give the time at which each file was last changed, or 0 in a bucket."""
        files = [f for f in self._walk(name.folder) if f not in (COMPLETE, INCOMPLETE, DAMAGED)]
        if not isinstance(self.location, Folder):
            return dict.fromkeys(files, 0)
        folder = self.location.path / name.folder
        return {file: (folder / file).stat().st_mtime_ns for file in files}

    def _walk(self, folder: str) -> Iterator[str]:
        listed = self.location.entries(folder)
        yield from sorted(listed.files)
        for inner in sorted(listed.folders):
            if not (_PRIVATE.fullmatch(inner) or self.location.is_link(f"{folder}/{inner}")):
                yield from (f"{inner}/{file}" for file in self._walk(f"{folder}/{inner}"))


class LateSyncedFolders(Folders):
    """Begins a save without waiting for the disk, and catches up before any file is moved up.

    Until then a power cut leaves at most a private folder and a torn marker, which are cleared away
    as any unfinished save is.
    """

    location: Folder

    def move_up(self, name: Name, source: Path) -> None:
        for path in (name.path(INCOMPLETE), name.folder, ""):
            sync_folder(self.location.path / path)
        super().move_up(name, source)

    def _mark_begun(self, name: Name, begun: Marker) -> None:
        if begun.theirs:
            # Only a whole marker can tell that these files are somebody else's.
            super()._mark_begun(name, begun)
            return
        self.location.make(name.path(_private(name)), sync=False)
        draft = self.private_folder(name) / INCOMPLETE
        draft.write_bytes(msgspec.json.encode(begun))
        draft.replace(self.location.path / name.path(INCOMPLETE))


def _private(name: Name) -> str:
    return f".checkpace-{name.order}"


def _may_be_replaced(there: Entry, name: Name, run: str) -> bool:
    if there.name.order > name.order or there.pinned:
        return False
    if there.status == "incomplete":
        return True
    return not there.is_good and there.provenance is not None and there.provenance.run == run
