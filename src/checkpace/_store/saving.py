"""The background half of a save: write, commit and prune, in each tier."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from checkpace._core.errors import SaveError
from checkpace._core.findings import Finding
from checkpace._core.parallel import in_parallel
from checkpace._store import manifest
from checkpace._store.catalog import size_problem
from checkpace._store.manifest import Manifest, Stored
from checkpace._store.names import Name
from checkpace._store.ranks import Lost, Ranks, explained
from checkpace._store.retention import Retention
from checkpace._store.snapshot import Report, Snapshot, summarize
from checkpace._store.tier import Superseded, Tier


@dataclass
class Saving:
    ranks: Ranks
    durable: Tier
    local: Tier | None
    retention: Retention | None
    find: Callable[[Finding], None]
    name: Name
    snapshot: Snapshot
    table: dict[str, Stored]
    _report: Report | None = None
    _manifest: Manifest | None = None

    def commit(self) -> int:
        """Returns the checkpoint's bytes, once it is durable."""
        files: dict[str, memoryview] = {}
        self.ranks.each(lambda: files.update(self.snapshot.files()))
        if self.local:
            try:
                self._publish(self.local, files)
            except (Lost, Superseded):
                raise
            except Exception as error:
                self.find(
                    Finding(
                        code="local_tier_failed",
                        message=f"Step {self.name.step} was not saved to the local tier: "
                        f"{explained(error)}. It still goes to {self.durable.location.url}, and "
                        "will restore from there. Check the local tier's free space.",
                    )
                )
                self.local = None
        try:
            return self._publish(self.durable, files)
        except Superseded:
            if self.local and self.local.leads:
                self.local.abandon(self.name)
            raise
        except Lost:
            raise
        except Exception:
            # An outage must not fill the local tier.
            self._prune(durable=False)
            raise

    def prune(self) -> None:
        self._prune(durable=True)

    def _prune(self, *, durable: bool) -> None:
        def remove() -> None:
            if self.local and self.local.leads:
                self.local.keep_only(self.name)
            if durable and self.retention and self.durable.leads:
                self.durable.prune(self.name, self.retention)

        try:
            self.ranks.each(remove)
        except Exception as error:
            self._not_pruned(error)

    def sweep(self) -> None:
        """Each leader alone, as the save is over and the ranks may be talking about the next."""
        try:
            for tier in filter(None, (self.local, self.durable)):
                tier.sweep()
        except OSError as error:
            self._not_pruned(error)

    def _not_pruned(self, error: Exception) -> None:
        self.find(
            Finding(
                code="prune_failed",
                message=f"Old checkpoints were not removed after step {self.name.step}: "
                f"{explained(error)}. They take up space until the next save tries again.",
            )
        )

    def _publish(self, tier: Tier, files: dict[str, memoryview]) -> int:
        try:
            self.ranks.each(lambda: tier.begin(self.name) if tier.leads else None)
            size, shared = self.ranks.decide(
                lambda: self._write(tier, files), lambda reports: self._summarize(tier, reports)
            )
            self.ranks.each(lambda: self._commit(tier, shared) if tier.leads else None)
        except Lost:
            # It may be committed, and acknowledged on some rank. The next writer tidies up.
            raise
        except Exception as error:
            self.ranks.each(partial(self._abandon, tier, error))
            raise
        return size

    def _write(self, tier: Tier, files: dict[str, memoryview]) -> Report:
        location = tier.location
        with ThreadPoolExecutor(1, thread_name_prefix="checkpace") as pool:
            report = pool.submit(
                lambda: self._report or self.snapshot.report(files, alone=self.ranks.size == 1)
            )
            in_parallel(
                lambda file: location.write(self.name.path(file), files[file]),
                sorted(files, key=lambda file: -len(files[file])),
                location.write_threads,
            )
            location.sync(self.name.folder)
        self._report = report.result()
        return self._report

    def _summarize(self, tier: Tier, reports: list[Report]) -> tuple[int, bytes | None]:
        """The manifest is sent to the other ranks only where some of them will write it."""
        self._manifest = self._manifest or summarize(self.name.step, reports, self.table)
        shared = manifest.encode(self._manifest) if tier is self.local else None
        return sum(file.bytes for file in self._manifest.files), shared

    def _commit(self, tier: Tier, shared: bytes | None) -> None:
        if shared is None:
            assert self._manifest
            _check_arrived(tier, self.name, self._manifest)
            shared = manifest.encode(self._manifest)
        tier.commit(self.name, shared)

    def _abandon(self, tier: Tier, error: Exception) -> None:
        if not tier.leads:
            return
        tier.abandon(self.name)
        if isinstance(error, FileNotFoundError):
            # A newer writer clears an older one's unfinished folder from under it.
            tier.check_newest(self.name.generation)


def _check_arrived(tier: Tier, name: Name, written: Manifest) -> None:
    found = tier.location.entries(name.folder).files
    for file in written.files:
        if found.get(file.name) != file.bytes:
            # A network file system's listing can lag, where asking by name does not.
            size = tier.location.size(name.path(file.name))
            if problem := size_problem(file.name, size, file.bytes):
                raise SaveError(f"After it was written, {problem}")
