"""The background half of a save: write, commit and prune, in each tier."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from checkpace._checkpoints import divergence
from checkpace._checkpoints.layout import Provenance, check_size
from checkpace._checkpoints.lineage import Settings
from checkpace._checkpoints.order import Name
from checkpace._checkpoints.writer import Superseded, is_full, not_pruned
from checkpace._core.findings import Finding
from checkpace._core.threads import in_parallel
from checkpace._distributed.ranks import Lost, Ranks, explained
from checkpace._store import manifest, names, reuse
from checkpace._store.continuity import Continuity
from checkpace._store.manifest import Manifest, Table
from checkpace._store.opening import Tier
from checkpace._store.reuse import Sources
from checkpace._store.snapshot import RankReport, Snapshot, merge_reports, summarize
from checkpace._store.steadiness import Steadiness


@dataclass
class BackgroundSave:
    ranks: Ranks
    durable: Tier
    local: Tier | None
    continuity: Continuity
    steadiness: Steadiness
    find: Callable[[Finding], None]
    name: Name
    snapshot: Snapshot
    table: Table
    settings: Settings
    """Their values at this step."""
    trained_s: float
    early_files: int
    """This many of the snapshot's first files are ready. The others are once `copied` is done."""
    copied: Future[float]
    """It gives the time that training was blocked for."""
    reused_bytes: int = 0
    """The size of the files that the location took from earlier checkpoints, over all ranks."""
    _files: dict[str, memoryview] = field(default_factory=dict)
    _has_looked = False
    _unchanged: dict[str, bytes] = field(default_factory=dict)
    """A digest of each of this rank's files that an earlier checkpoint may hold too."""
    _report: RankReport | None = None
    _manifest: Manifest | None = None
    _provenance: Provenance = field(default_factory=Provenance)

    def commit(self) -> int:
        """Returns the checkpoint's bytes, once it is durable."""
        if self.local:
            # What is wrong with the snapshot itself is not the local tier's failure.
            self._look_at_files()
            try:
                self._publish(self.local)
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
            return self._publish_making_room()
        except Superseded as error:
            if self.local and self.local.writer:
                self.local.writer.abandon(self.name, error)
            raise
        except Lost:
            raise
        except Exception:
            # An outage must not fill the local tier.
            self._prune(durable=False)
            raise

    def finish(self) -> None:
        """Prune after a commit, and raise `DivergedError` if the checkpoint shows a divergence."""
        self._prune(durable=True)
        self.continuity.lineage.committed(self.name.step, self._provenance)

    def _prune(self, *, durable: bool) -> None:
        def remove() -> None:
            if self.local and self.local.writer:
                if self._provenance.diverged:
                    # The good one that is there may be in no other place.
                    self.local.catalog.remove(self.name)
                else:
                    self.local.writer.keep_only(self.name)
            if durable and self.durable.writer:
                self.durable.writer.prune(self.name)

        try:
            self.ranks.run_on_all(remove)
        except Exception as error:
            self.find(not_pruned(self.name.step, explained(error)))

    def sweep(self) -> None:
        """Free what was pruned. Each leader works alone, as the ranks may be at the next save."""
        try:
            for tier in (self.local, self.durable):
                if tier and tier.writer:
                    tier.writer.sweep()
        except OSError as error:
            self.find(not_pruned(self.name.step, explained(error)))

    def _publish_making_room(self) -> int:
        def prepare() -> None:
            assert self.durable.writer
            self.continuity.prepare(self.name, self.durable.writer)

        def make_room() -> bool:
            assert self.durable.writer
            return self.durable.writer.make_room(self.continuity.lineage.run)

        self.ranks.run_on_rank_0(prepare)
        while True:
            try:
                return self._publish(self.durable)
            except OSError as error:
                if not (is_full(error) and self.ranks.run_on_rank_0(make_room)):
                    raise

    def _publish(self, tier: Tier) -> int:
        writer, name = tier.writer, self.name
        try:
            self.ranks.run_on_all(
                lambda: writer.begin(name, self.continuity.lineage.run) if writer else None
            )
            with ThreadPoolExecutor(1, thread_name_prefix="checkpace") as pool:
                early = pool.submit(self._write_early_files, tier)
                self._look_at_files()
                sources = self._find_sources(tier)
                size, self._provenance, shared = self.ranks.merge_and_broadcast(
                    lambda: [self._write(tier, sources, early)],
                    merge_reports,
                    lambda reports: self._summarize(tier, reports),
                )
            self._count_reused(tier, sources)
            self.ranks.run_on_all(lambda: self._commit(tier, shared))
        except Lost:
            # It may be committed, and acknowledged on some rank. The next writer tidies up.
            raise
        except Exception as error:
            self.ranks.run_on_all(partial(writer.abandon, name, error) if writer else lambda: None)
            raise
        return size

    def _write_early_files(self, tier: Tier) -> None:
        """Keep the disk busy while training's thread still copies the other files."""

        def write(number: int) -> None:
            file = names.shard_file(self.ranks.rank, number)
            tier.location.write(self.name.path(file), self.snapshot.shards[number])

        in_parallel(write, range(self.early_files), tier.location.write_threads)

    def _look_at_files(self) -> None:
        """Wait for every rank's copy to be whole, and see which files have not changed."""
        if self._has_looked:
            return
        shards = self.snapshot.watch.shards

        def look() -> None:
            self.copied.result()
            self._files = self.snapshot.files()
            for number, digest in self.steadiness.observe(shards, self.snapshot.shards).items():
                self._unchanged[names.shard_file(self.ranks.rank, number)] = digest

        self.ranks.run_on_all(look)
        self.steadiness.regroup(self.ranks, shards)
        self._has_looked = True

    def _find_sources(self, tier: Tier) -> Sources:
        """Find the checkpoints that unchanged files can be taken from."""
        writer, run = tier.writer, self.continuity.lineage.run

        def wants_sources() -> bool:
            return bool(self._unchanged) and tier.reuse.is_possible

        def find(wanted: list[bool]) -> Sources:
            if not (writer and any(wanted)):
                return Sources([], None)
            if tier is self.local:
                # It keeps one checkpoint, of which each node may hold only its own files.
                return Sources([name for name in tier.catalog.names() if name < self.name], None)
            return reuse.find_sources(tier.catalog, self.name, run, writer.retention.keep)

        sources = self.ranks.gather_and_broadcast(wants_sources, find)
        tier.reuse.begin(sources)
        return sources

    def _count_reused(self, tier: Tier, sources: Sources) -> None:
        """Add up what the ranks did not have to write, and report any damage that they met."""
        outcome = reuse.ReuseOutcome(0, [])
        if sources.names:
            outcome = self.ranks.gather_and_broadcast(tier.reuse.outcome, reuse.total)
        if outcome.damaged:
            self.find(reuse.damage_found(tier.location.url, self.name.step, outcome.damaged))
        self.reused_bytes = outcome.bytes
        if tier.writer:
            tier.writer.linked_bytes = outcome.bytes

    def _write(self, tier: Tier, sources: Sources, early: Future[None]) -> RankReport:
        location, files = tier.location, self._files

        def store(file: str) -> None:
            if digest := self._unchanged.get(file):
                tier.reuse.store(location, self.name, file, files[file], digest, sources)
            else:
                location.write(self.name.path(file), files[file])

        with ThreadPoolExecutor(1, thread_name_prefix="checkpace") as pool:
            report = pool.submit(
                lambda: self._report or self.snapshot.report(files, alone=self.ranks.size == 1)
            )
            rest = list(files)[self.early_files :]
            largest_first = sorted(rest, key=lambda file: -len(files[file]))
            try:
                in_parallel(store, largest_first, location.write_threads)
            finally:
                location.done_reading()
            early.result()
            location.sync(self.name.folder)
        self._report = report.result()
        return self._report

    def _summarize(
        self, tier: Tier, reports: list[RankReport]
    ) -> tuple[int, Provenance, dict[str, bytes] | None]:
        """The manifest is sent to the other ranks only where some of them will write it."""
        if self._manifest is None:
            found = divergence.worst(report.non_finite for report in reports)
            if not (self.continuity.lineage.knows_masks or self.snapshot.watch.are_known):
                # Nothing says that these tensors are weights, or that they were ever finite.
                self.continuity.lineage.begin_with(found, None)
            provenance = self.continuity.lineage.next(found, self.settings, self.trained_s)
            self._manifest = summarize(self.name.step, reports, self.table, provenance)
        shared = manifest.encode(self._manifest) if tier is self.local else None
        size = sum(file.bytes for file in self._manifest.files)
        return size, self._manifest.provenance, shared

    def _commit(self, tier: Tier, shared: dict[str, bytes] | None) -> None:
        if not tier.writer:
            return
        if shared is None:
            assert self._manifest
            listed = tier.location.entries(self.name.folder).files
            for file in self._manifest.files:
                if listed.get(file.name) != file.bytes:
                    check_size(tier.location, self.name, file.name, file.bytes)
            shared = manifest.encode(self._manifest)
        seal = partial(tier.catalog.seal, self.name, shared)
        tier.writer.commit(self.name, self._provenance, seal)
