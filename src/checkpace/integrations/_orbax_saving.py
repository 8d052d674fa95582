"""One of Orbax's saves, on every process together.

`write` has Orbax begin the save in a folder that no other job has. `commit` runs in the background,
where it waits for Orbax, and then syncs, hashes and marks the files.
"""

import errno
import os
import re
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial

from checkpace._checkpoints import divergence, hashing, markers
from checkpace._checkpoints.layout import Damaged
from checkpace._checkpoints.lineage import Lineage
from checkpace._checkpoints.markers import Marker
from checkpace._checkpoints.order import Name
from checkpace._checkpoints.writer import Writer, is_full, not_saved
from checkpace._core.files import sync_tree
from checkpace._core.locations.folder import Folder
from checkpace.integrations._orbax_folders import OrbaxFolders
from checkpace.integrations._orbax_processes import Processes
from checkpace.integrations._orbax_trees import Scan, Weights, without_masks
from checkpace.integrations._write_errors import storage_error_in

_ERRNO = re.compile(r"os_error_code='(\d+)'|\[Errno (\d+)\]")
_TENSORSTORE_STATUS = re.compile(
    r"(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|RESOURCE_EXHAUSTED|PERMISSION_DENIED|NOT_FOUND"
    r"|UNAUTHENTICATED|DATA_LOSS): "
)
_CLOUD_CLIENTS = ("google.", "gcsfs.", "aiohttp.", "botocore.")
_METADATA_BYTES = 2**20


@dataclass
class OrbaxSave:
    processes: Processes
    layout: OrbaxFolders
    writer: Writer
    """Only the leader uses it, and the lineage."""
    lineage: Lineage
    name: Name
    weights: Weights
    spare: Callable[[], Collection[str]]
    """It gives the folders that must not be pruned."""
    may_not_fit: bool = False
    is_under_way: bool = False
    """Whether Orbax has the state, and is writing it."""
    _scan: Scan = field(init=False)
    _trained_s: float = field(init=False)

    def begin(self) -> None:
        def begin() -> tuple[Name, bool]:
            name = self.writer.begin(self.name, self.lineage.run, self.spare())
            if self.layout.in_place:
                # A newer writer that did not see this reservation may have taken the same folder.
                self.writer.check_newest()
            return name, self._is_short_of_space()

        self.name, self.may_not_fit = self.processes.run_on_leader(begin)

    def write(self, save_to: Callable[[str], None]) -> None:
        """Return once Orbax has copied the state."""
        self._trained_s, self._scan = self.lineage.trained_s, Scan(self.weights)
        save_to(self.name.folder)
        self._scan.release()
        self.is_under_way = True

    def commit(self, wait_for_orbax: Callable[[], None]) -> Marker:
        def written() -> dict[str, int]:
            try:
                wait_for_orbax()
            except Exception as error:
                # Its causes would not reach the other processes.
                if (found := storage_error_of(error)) and found is not error:
                    raise found from error
                raise
            return without_masks(self._scan.result())

        marker = self.processes.gather_and_broadcast(written, self._seal)
        self.name = self.layout.committed_name(self.name)
        return marker

    def abandon(self, error: Exception) -> Exception:
        """Remove a save that failed, and give the error for the pacing to raise or to retry."""
        cause = error if isinstance(error, Damaged) else storage_error_of(error)

        def abandon() -> None:
            with suppress(OSError), self.layout.location.without_retries():
                # One that was sealed just as a newer job came may be what that job resumes from.
                if not self.layout.was_committed(self.name):
                    self.writer.abandon(self.name, error)
                # Orbax has many ways to report a folder that a newer writer has cleared away.
                self.writer.check_newest()

        self.processes.run_on_leader(abandon)
        return error if cause is None else not_saved(self.name.step, cause)

    def make_room(self, failure: BaseException) -> bool:
        """Delete a checkpoint if the disk was full, and tell whether to try again."""

        def make_room() -> bool:
            try:
                return self.writer.make_room(self.lineage.run, self.spare())
            except OSError:
                return False

        return met_a_full_disk(failure) and self.processes.run_on_leader(make_room)

    def _seal(self, scans: list[dict[str, int]]) -> Marker:
        location, name = self.layout.location, self.name
        if isinstance(location, Folder):
            location.refresh(name.folder)
            sync_tree(location.path / name.folder)
        if not (sizes := self.layout.written(name)):
            raise Damaged(f"{name.folder} is empty")
        marker = markers.new(
            name.step,
            name.order,
            sizes,
            xxh3=hashing.checksums(location, name, sizes),
            saved_at=datetime.now(UTC),
            world_size=self.processes.size,
            provenance=self.lineage.next(
                divergence.worst(scans), self.weights.shapes(), self._trained_s
            ),
        )
        self.writer.commit(name, marker.provenance, partial(self.layout.seal, name, marker))
        return marker

    def _is_short_of_space(self) -> bool:
        if not isinstance(self.layout.location, Folder):
            return False
        usage = shutil.disk_usage(self.layout.location.path)
        # Some mounts of buckets report no size at all.
        return bool(usage.total) and usage.free < self.weights.bytes + _METADATA_BYTES


def met_a_full_disk(failure: BaseException | None) -> bool:
    return bool(failure and failure.__cause__ and is_full(failure.__cause__))


def storage_error_of(error: BaseException) -> OSError | None:
    """Find or rebuild the OSError behind a failure. TensorStore and Orbax pass on only its text."""
    text = " ".join(str(error).split())
    is_from_a_client = type(error).__module__.startswith(_CLOUD_CLIENTS) or (
        isinstance(error, ValueError) and _TENSORSTORE_STATUS.match(text)
    )
    if isinstance(error, ValueError) and (match := _ERRNO.search(text)):
        code = int(match[1] or match[2])
    elif is_from_a_client and not isinstance(error, OSError):
        code = errno.EIO
    else:
        return storage_error_in(error)
    return OSError(code, f"{os.strerror(code)} ({text[:300]})")
