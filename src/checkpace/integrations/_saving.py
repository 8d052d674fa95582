"""One of a trainer's saves, on every rank together.

`begin` marks the step's folder as incomplete. `write` runs the framework's own save in a private
folder, and moves the files up. `commit` syncs, hashes and marks them. `finish` runs in the
background, where it uploads and commits the mirror's copy, and prunes.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from checkpace._checkpoints import divergence, hashing, markers, mirror
from checkpace._checkpoints.folders import Folders
from checkpace._checkpoints.layout import Damaged
from checkpace._checkpoints.lineage import Lineage, Settings
from checkpace._checkpoints.markers import Marker
from checkpace._checkpoints.order import Name
from checkpace._checkpoints.writer import Writer, is_full, not_pruned, not_saved
from checkpace._core.errors import RestoreError, SaveError, is_storage_trouble, storage_trouble
from checkpace._core.files import sync_tree
from checkpace._core.findings import FindingLog
from checkpace._distributed.environment import leads_a_machine
from checkpace._distributed.ranks import Lost, Ranks, explained
from checkpace._store.watching import scan_live
from checkpace.integrations._write_errors import storage_error_in


@dataclass
class TrainerSave:
    ranks: Ranks
    layout: Folders
    writers: list[Writer]
    """On rank 0, the folder's and then the mirror's. The other ranks have none."""
    lineage: Lineage
    name: Name
    spare: Collection[str]
    """The folders that must not be pruned."""
    error: SaveError | None = None
    """The failure of storage that ended this save. Every rank knows it, and none has raised it."""

    @property
    def folder(self) -> Path:
        return Path(self.layout.location.url, self.name.folder)

    def begin(self) -> None:
        def begin() -> Name:
            while True:
                try:
                    return self.writers[0].begin(wanted, self.lineage.run, self.spare)
                except OSError as error:
                    if not self._make_room(error):
                        raise

        wanted = self.name
        with self._abandoned_on_error():
            self.name = self.ranks.run_on_rank_0(begin)

    def write(self, save_to: Callable[[Path], object], *, sharded: bool = False) -> None:
        """Call `save_to` with a folder that is named as the step's is, and that no other job has.

        `sharded` says that the ranks talk while they write, so one that fails leaves the rest
        waiting. Its error is then raised as it is, for the launcher to end them.
        """
        while not self.error:
            folder = self.layout.private_folder(self.name) / f"checkpoint-{self.name.step}"
            failure = None
            try:
                self.layout.location.make(str(folder.relative_to(self.layout.location.url)))
                save_to(folder)
            except BaseException as error:
                failure = storage_error_in(error)
                # DCP raises one error, with every rank's failures, on all of them.
                if not failure or (
                    sharded and self.ranks.size > 1 and not hasattr(error, "failures")
                ):
                    raise
            with self._abandoned_on_error():
                self.ranks.run_on_all(partial(self._written, folder, failure))
                self.ranks.run_on_rank_0(partial(self._move_up, folder))
                return
            assert self.error
            if self.ranks.run_on_rank_0(partial(self._make_room, self.error.__cause__)):
                self.error = None
                self.begin()

    def commit(self, state: Mapping[str, Any], settings: Settings) -> Marker | None:
        """Return the marker once it is durable, or None if storage has failed the save."""
        sizes: dict[str, int] = {}
        checksums: dict[str, str] = {}

        def sync_and_scan() -> dict[str, int]:
            if self.ranks.rank:
                return scan_live(state)
            sizes.update(self.layout.written(self.name))
            if not sizes:
                raise SaveError(f"nothing was written to {self.folder}")
            # The hashing and the look at the weights hide in the wait for the disk.
            with ThreadPoolExecutor(2, thread_name_prefix="checkpace") as pool:
                synced = pool.submit(sync_tree, self.folder)
                hashed = pool.submit(hashing.checksums, self.layout.location, self.name, sizes)
                found = scan_live(state)
            synced.result()
            checksums.update(hashed.result())
            return found

        def seal(scans: list[dict[str, int]]) -> Marker:
            urls = [writer.location.url for writer in self.writers]
            marker = markers.new(
                self.name.step,
                self.name.order,
                sizes,
                xxh3=checksums,
                saved_at=datetime.now(UTC),
                world_size=self.ranks.size,
                provenance=self.lineage.next(divergence.worst(scans), settings),
                needs=[folder for folder in self.spare if folder != self.name.folder],
                mirrored=tuple(urls) if len(urls) > 1 else None,
            )
            self.layout.draft(self.name, marker)
            seal_draft = partial(self.layout.seal_draft, self.name)
            self.writers[0].commit(self.name, marker.provenance, seal_draft)
            return marker

        if not self.error:
            with self._abandoned_on_error():
                return self.ranks.gather_and_broadcast(sync_and_scan, seal)
        return None

    def finish(self, marker: Marker, mirrored: Future[None], log: FindingLog) -> None:
        """Upload the committed checkpoint, and prune both places. Rank 0 does so alone."""
        committed, spare = [self.name], set(self.spare)
        try:
            for writer in self.writers[1:]:
                # The mirror may hold the best under a name with its order added.
                held = writer.layout.names() if spare else []
                stock = (self.layout.name_for(name.order, name.step).folder for name in held)
                spare |= {name.folder for name, f in zip(held, stock, strict=True) if f in spare}
                committed.append(mirror.upload(self.folder, marker, self.name, writer, spare))
        except BaseException as error:
            message = f"Step {self.name.step} was not mirrored: {explained(error)}."
            failure = storage_trouble(message) if isinstance(error, OSError) else SaveError(message)
            failure.__cause__ = error
            mirrored.set_exception(failure)
        else:
            mirrored.set_result(None)
        for writer, newest in zip(self.writers, committed, strict=False):
            try:
                writer.prune(newest, spare)
                writer.sweep()
            except (OSError, RestoreError, SaveError) as error:
                log.add(not_pruned(self.name.step, explained(error)))

    def _written(self, folder: Path, failure: OSError | None) -> None:
        if failure:
            raise failure
        # Rank 0 syncs its own machine's writes later, while it hashes.
        if self.ranks.rank and leads_a_machine():
            sync_tree(folder)

    def _move_up(self, folder: Path) -> None:
        self.writers[0].check_newest()
        self.layout.move_up(self.name, folder)

    def _make_room(self, error: BaseException | None) -> bool:
        if not (error and is_full(error)):
            return False
        try:
            return self.writers[0].make_room(self.lineage.run, self.spare)
        except OSError:
            return False

    @contextmanager
    def _abandoned_on_error(self) -> Iterator[None]:
        """Around steps whose errors every rank gets. One of storage is kept, and others raised."""
        try:
            try:
                yield
            except (OSError, Damaged, SaveError) as error:
                self.ranks.run_on_rank_0(partial(self._abandon, error))
                raise
        except (OSError, Damaged, SaveError, Lost) as error:
            self.error = not_saved(self.name.step, error)
            if not is_storage_trouble(self.error):
                raise self.error from error

    def _abandon(self, error: Exception) -> None:
        self.writers[0].abandon(self.name, error)
