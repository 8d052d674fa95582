"""The layout of Orbax's checkpoints. It needs no Orbax, so `checkpace checkpoints` reads it too.

Stock Orbax takes any folder that is named for a step to be complete. So a save is written to a
hidden folder of its own, which gets our marker and is then renamed. Pruning renames it back first.
Two jobs never write to one folder, and a rename cannot mix their files.

A bucket has no rename. There a save is written in place, and an empty file with the hidden name
reserves the step's folder until the marker is written.
"""

import json
import os
import re
import shutil
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec

from checkpace._checkpoints import markers, marks
from checkpace._checkpoints.folders import Folders
from checkpace._checkpoints.markers import COMPLETE, DAMAGED, Marker, NewerMarker
from checkpace._checkpoints.order import NO_GENERATION, ORDER_PATTERN, Name, Order
from checkpace._checkpoints.writer import is_full
from checkpace._core.locations.base import Location
from checkpace._core.locations.folder import Folder

_ORBAX_METADATA = "_CHECKPOINT_METADATA"
_ORBAX_COMMITTED = "commit_success.txt"
_ORBAX_METRICS = "metrics/metrics"
_ORBAX_TEMPORARY = ".orbax-checkpoint-tmp"
_HIDDEN = re.compile(rf"\.checkpace-{ORDER_PATTERN}-(.+)")
_ASIDE = re.compile(rf"(.+)-{ORDER_PATTERN}")
"""The name of a checkpoint whose step's folder holds another."""


class _OrbaxMetadata(msgspec.Struct):
    commit_timestamp_nsecs: int


def last_number(folder: str) -> int | None:
    """Read a folder's step when the way in which steps are named is not known."""
    numbers = re.findall(r"[0-9]{1,18}", folder)
    return int(numbers[-1]) if numbers else None


class OrbaxFolders(Folders):
    """A checkpoint with no marker, which Orbax alone committed, counts as one of version 1.

    `discard` moves a pruned checkpoint's folder elsewhere, for a user who wants none deleted.
    """

    def __init__(
        self,
        location: Location,
        folder_of: Callable[[int], str] = str,
        step_of: Callable[[str], int | None] = last_number,
        *,
        in_place: bool = False,
        discard: Callable[[Name], None] | None = None,
    ) -> None:
        self.in_place = in_place or not isinstance(location, Folder)
        super().__init__(location, "", in_place=self.in_place)
        self._folder_of, self._step_of, self._discard = folder_of, step_of, discard

    def name_for(self, order: Order, step: int) -> Name:
        return Name(order, step, self._folder_of(step))

    def names(self, known: Mapping[str, Name] | None = None) -> list[Name]:
        reserved = self._reserved()
        found = [name for name in super().names(known) if name not in reserved]
        # A folder that is reserved and has no marker is that writer's, and not one of version 1.
        taken = {name.folder for name in reserved}
        found = [n for n in found if n.folder not in taken or n.order.generation != NO_GENERATION]
        return sorted([*found, *reserved], reverse=True)

    def unmarked(self) -> list[str]:
        return []

    def marker(self, name: Name) -> Marker | None:
        if _is_unfinished(name.folder):
            return None
        if marker := super().marker(name):
            # The folder may hold a later checkpoint of the same step by now.
            return marker if not marker.files or marker.place(name.step) == name.order else None
        if name.order.generation != NO_GENERATION:
            return None
        if not self._orbax_committed(self.location.entries(name.folder).files):
            return None
        try:
            files, saved_at = self.written(name), self._committed_at(name)
        except FileNotFoundError:
            # A running job is pruning it.
            return None
        return Marker("framework-checkpoint", 1, name.step, files, saved_at=saved_at)

    def was_committed(self, name: Name) -> bool:
        try:
            return self.marker(name) is not None
        except NewerMarker:
            return True

    def begin(self, name: Name, run: str) -> Name:
        """Choose the folder that Orbax writes this save to."""
        if not self.in_place:
            return name._replace(folder=_hidden(name))
        listed = self.location.entries(name.folder)
        if listed.files or listed.folders or any(n.folder == name.folder for n in self._reserved()):
            return name._replace(folder=f"{name.folder}-{name.order}")
        marks.write(self.location, _hidden(name))
        return name

    def written(self, name: Name) -> dict[str, int]:
        files = (file for file in self._walk(name.folder) if file not in (COMPLETE, DAMAGED))
        return {file: self.location.size(name.path(file)) for file in files}

    def seal(self, name: Name, marker: Marker) -> None:
        """Commit a save whose files are durable."""
        markers.write(self.location, name.path(COMPLETE), marker)
        if self.in_place:
            self.location.delete([_hidden(name)])
            return
        final = self.committed_name(name)
        if final.folder in self.location.entries().folders:
            self._set_aside(final)
        self._rename(name.folder, final.folder)

    def committed_name(self, begun: Name) -> Name:
        """Give the name that a save has once it is sealed."""
        return begun if self.in_place else self.name_for(begun.order, begun.step)

    def metrics(self, name: Name) -> Any:
        """Read the metrics that Orbax stored with a checkpoint, or return None if it has none."""
        try:
            return json.loads(self.location.get(name.path(_ORBAX_METRICS)))
        except (FileNotFoundError, ValueError):
            return None

    def retire(self, name: Name) -> None:
        if self.location.is_link(name.folder) or not self.was_committed(name):
            return
        if self._discard:
            self._discard(name)
        elif self.in_place:
            marks.write(self.location, _hidden(name))
            self.location.delete([name.path(_ORBAX_COMMITTED), name.path(COMPLETE)])
        else:
            self._rename(name.folder, _hidden(name))

    def remove(self, name: Name) -> None:
        if self.location.is_link(name.folder):
            return
        was_committed = self.was_committed(name)
        self.retire(name)
        if not self.in_place:
            folder = name.folder if _is_unfinished(name.folder) else _hidden(name)
            self._delete_tree(folder)
            self._delete_tree(folder + _ORBAX_TEMPORARY)
            return
        if self._holds_only_debris_of(name):
            self._delete_tree(name.folder)
        if was_committed or not self._may_still_be_written(name):
            self.location.delete([_hidden(name)])

    def probe_rename(self) -> None:
        """Try the rename of a folder, which a bucket's mount may refuse though it renames files."""
        if self.in_place:
            return
        folder = f".checkpace-{os.urandom(8).hex()}"
        try:
            self.location.make(f"{folder}/inner")
            self._rename(folder, f"{folder}-renamed")
        except OSError as error:
            # A save can make room.
            if not is_full(error):
                raise
        finally:
            self._delete_tree(folder)
            self._delete_tree(f"{folder}-renamed")

    def _holds_only_debris_of(self, name: Name) -> bool:
        """Tell whether a folder that is written in place is this save's, and is not committed."""
        files = self.location.entries(name.folder).files
        if COMPLETE in files:
            return False
        if reserved := [other for other in self._reserved() if other.folder == name.folder]:
            return max(reserved) == name
        if name.order.generation == NO_GENERATION:
            return not self._orbax_committed(files)
        return name.folder.endswith(f"-{name.order}")

    def _may_still_be_written(self, name: Name) -> bool:
        """Tell whether a save's writer may be alive, with no checkpoint yet to take its place."""
        newer = (other for other in self.names() if other.order > name.order)
        shut_out = marks.Marks.read(self.location).generations("writer")
        if max(shut_out, default=NO_GENERATION) <= name.order.generation:
            return False
        return not any(other.step >= name.step and self.was_committed(other) for other in newer)

    def _folders(self) -> list[tuple[int, str]]:
        steps = ((self._step_in(folder), folder) for folder in self.location.entries().folders)
        return [(step, folder) for step, folder in steps if step is not None]

    def _step_in(self, folder: str) -> int | None:
        folder = folder.partition(_ORBAX_TEMPORARY)[0]
        if hidden := _HIDDEN.fullmatch(folder):
            folder = hidden[4]
        if aside := _ASIDE.fullmatch(folder):
            folder = aside[1]
        return self._step_of(folder)

    def _name(self, found: tuple[int, str]) -> tuple[Name, bool] | None:
        step, folder = found
        if hidden := _HIDDEN.fullmatch(folder):
            return Name(Order.parse(*hidden.groups()[:3]), step, folder), True
        unmarked = Name(Order(NO_GENERATION, step), step, folder)
        if _is_unfinished(folder):
            return unmarked, True
        files = self.location.entries(folder).files
        if COMPLETE in files:
            return super()._name(found)
        if aside := _ASIDE.fullmatch(folder):
            order = Order.parse(*aside.groups()[1:])
            if order.generation != NO_GENERATION:
                return Name(order, step, folder), True
        return (unmarked, True) if {_ORBAX_METADATA, _ORBAX_COMMITTED} & files.keys() else None

    def _reserved(self) -> list[Name]:
        """List the saves that are being written or deleted in place."""
        found = []
        for match in filter(None, map(_HIDDEN.fullmatch, self.location.entries().files)):
            if (step := self._step_in(match[4])) is not None:
                found.append(Name(Order.parse(*match.groups()[:3]), step, match[4]))
        return found

    def _orbax_committed(self, files: Collection[str]) -> bool:
        return _ORBAX_COMMITTED in files or (_ORBAX_METADATA in files and not self.in_place)

    def _committed_at(self, name: Name) -> datetime | None:
        with suppress(FileNotFoundError, ValueError, OverflowError, msgspec.DecodeError):
            data = self.location.get(name.path(_ORBAX_METADATA))
            nanoseconds = msgspec.json.decode(data, type=_OrbaxMetadata).commit_timestamp_nsecs
            return datetime.fromtimestamp(nanoseconds / 1e9, UTC)
        return None

    def _set_aside(self, name: Name) -> None:
        """Free a step's folder. What it held stays a checkpoint, until retention gives it up."""
        there = markers.read(self.location, name.path(COMPLETE))
        suffix = there.order if there and there.order else Order(NO_GENERATION, int(time.time()))
        self._rename(name.folder, f"{name.folder}-{suffix}")

    def _rename(self, folder: str, to: str) -> None:
        assert isinstance(self.location, Folder)
        # A shared file system's cache may remember either name as it was.
        self.location.exists(folder)
        self.location.exists(to)
        (self.location.path / folder).rename(self.location.path / to)
        self.location.sync("")

    def _delete_tree(self, folder: str) -> None:
        if isinstance(self.location, Folder):
            # A writer that was shut out may be adding files. The next launch deletes those.
            shutil.rmtree(self.location.path / folder, ignore_errors=True)
        else:
            self.location.delete([f"{folder}/{file}" for file in self._walk(folder)])


def _hidden(name: Name) -> str:
    return f".checkpace-{name.order}-{name.folder}"


def _is_unfinished(folder: str) -> bool:
    return bool(_HIDDEN.fullmatch(folder)) or _ORBAX_TEMPORARY in folder
