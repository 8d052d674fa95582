"""One launch of a JAX script: its run, its pacing and its saves, kept in step on every process."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from checkpace._checkpoints import divergence
from checkpace._checkpoints.layout import Provenance
from checkpace._checkpoints.lineage import Lineage, OtherRun, SettingsFrom, newest_provenance
from checkpace._checkpoints.markers import Marker
from checkpace._checkpoints.opening import opening
from checkpace._checkpoints.order import NO_GENERATION, Generation, Name, Order
from checkpace._checkpoints.retention import Retention
from checkpace._checkpoints.writer import Writer, check_shared, not_pruned, probe, take_generation
from checkpace._core.errors import RestoreError, SaveError, is_storage_trouble
from checkpace._core.locations.base import Location, described
from checkpace._core.locations.folder import Folder
from checkpace._core.threads import Background
from checkpace._pacing.attempt import Attempt
from checkpace._pacing.settings import Settings
from checkpace.integrations import _orbax_resuming as resuming
from checkpace.integrations._orbax_options import ManagerOptions, preserved
from checkpace.integrations._orbax_processes import Processes
from checkpace.integrations._orbax_saving import OrbaxSave, met_a_full_disk
from checkpace.integrations._orbax_trees import Scan, Weights


class Orbax(Protocol):
    """What a session asks of the manager."""

    def wait_for_write(self) -> None: ...

    def open_orbax(self) -> None: ...


class OrbaxSession:
    """Until the script offers a step to save, it disturbs no job that is running in its folder."""

    def __init__(
        self,
        location: Location,
        options: ManagerOptions,
        pacing: Settings,
        retention: Retention,
        settings_from: SettingsFrom | None,
    ) -> None:
        self.read_only: bool = options.given.read_only
        self.processes = Processes(options.given.multiprocessing_options)
        self.layout = options.layout(location)
        generation = NO_GENERATION if self.read_only else self._open_for_writing()
        self.attempt = Attempt(
            replace(pacing, ledger=None) if self.read_only else pacing, "orbax", retried=True
        )
        self._retention, self._rules = retention, options.preservation(retention.keep)
        # With rules of the user's own, those say which checkpoints of version 1 are milestones.
        at_claim = Retention(None) if self._rules else retention
        self._writer = Writer(self.layout, generation, at_claim, self.attempt.log)
        self._spared: set[str] | None = None
        self._lineage = Lineage(location.url, settings_from)
        self._background = Background(needs_peers=self.processes.size > 1)
        self._is_synchronous = not options.given.enable_async_checkpointing
        self._last_save: Future[None] | None = None
        self._saves, self._was_forced = 0, False
        self._restored: dict[int, tuple[Name, Provenance]] = {}
        """What the script has restored since it last offered a step."""
        self._offered_step: int | None = None
        self._base_step: int | None = None
        """The step that training has gone on from, or has last begun to save."""
        self._asked_latest = self._has_looked = False
        self._listing: object = None
        self._latest: Name | RestoreError | None
        self.good: dict[int, Name]
        self._latest, self.good = self.processes.run_on_leader(self._search)
        self._opened_at = self._latest.step if isinstance(self._latest, Name) else None
        self.attempt.restored(self._opened_at)
        self._stops_at_once = not self.read_only and self.attempt.decider.has_standing_notice(
            self._opened_at or 0
        )

    @property
    def saving_step(self) -> int | None:
        """The step of the save that is in flight, if one is."""
        return self._base_step if self._last_save and not self._last_save.done() else None

    @property
    def has_failed(self) -> bool:
        """Whether the last save failed. Call it when none is in flight."""
        return self._last_error is not None

    def latest(self) -> int | None:
        self._background.wait()
        # Of several processes, only one may be asking, and all must resume from the same step.
        if self.processes.size == 1 and self._offered_step is None:
            self.reload()
        self._asked_latest = True
        if isinstance(self._latest, RestoreError):
            raise self._latest
        return self._latest.step if self._latest else None

    def reload(self) -> None:
        self._background.wait()
        if resuming.listing_of(self.layout) != self._listing:
            self._latest, self.good = self._search()

    @contextmanager
    def restoring(self, step: int, target: Weights) -> Iterator[Name]:
        """Verify the checkpoint of a step, for the block to restore."""

        def find() -> tuple[Name, Provenance]:
            # Only one that was read at this launch is known to be sound on the disk.
            is_read = isinstance(self._latest, Name) and self._offered_step is None
            verified = self._latest if isinstance(self._latest, Name) and is_read else None
            name, recorded = resuming.find_step(self.layout, step, verified)
            if not self.read_only and self._offered_step is None:
                self._lineage.compare(resuming.comparable(target.shapes(), recorded), recorded)
            return name, recorded

        self._background.wait()
        with self._withdrawn_if_refused():
            name, recorded = self.processes.run_on_leader(find)
        if isinstance(self.layout.location, Folder):
            self.layout.location.refresh(name.folder)
        yield name
        self._restored[step] = name, recorded

    def should_save(self, step: int, given: Any = None) -> bool:
        """Tell whether a save is due. `given` is the state, if the script has passed it."""
        if self.read_only:
            return False
        if self._stops_at_once:
            # A script that handles notices itself takes one step before it looks.
            self._stops_at_once = self.attempt.decider.step in (None, step)
            if self._stops_at_once:
                self.attempt.decider.should_save(step)
                return False
        if self._offered_step is None or self._restored:
            with self._withdrawn_if_refused():
                self._go_on(step, Weights(given))
        self._offered_step = step
        if given is not None and not self._has_looked:
            self._look_first(Weights(given))
        is_new = self._base_step is None or step > self._base_step
        return is_new and self.attempt.decider.should_save(step)

    def may_force(self, step: int) -> bool:
        """Tell whether a step that is not due can be saved, and has not been already."""
        if self.read_only or self._stops_at_once:
            return False
        if step != self._base_step:
            return True
        self.attempt.saves.settle()
        return self.attempt.saves.durable_step != step

    def save(
        self, step: int, given: Any, save_to: Callable[[str], None], orbax: Orbax, *, forced: bool
    ) -> None:
        """Save a step. A failure of storage raises nothing here, as the pacing tries again."""
        with self.attempt.saving(step) as timed:
            self.attempt.saves.settle()
            self._background.wait()
            weights = Weights(given)
            # Only while the script waits is its state there, to be saved again once there is room.
            waits = self._is_synchronous or self.attempt.decider.should_stop
            waits = waits or met_a_full_disk(self._last_error)
            self._base_step, self._was_forced = step, forced
            while True:
                save, ended = self._try(step, weights, save_to, orbax)
                # Every process must wait, or none, so it never depends on how far the save is.
                error = None
                if waits or save.may_not_fit or not save.is_under_way:
                    error = ended.exception()
                if not (error and save.make_room(error)):
                    break
            timed.durable_when(ended)
            if self._is_synchronous:
                self._background.wait()
        if self._is_synchronous or (error and not is_storage_trouble(error)):
            self.wait()

    def wait(self, *, is_last: bool = False) -> None:
        """Wait for the save in flight. Its failure is raised unless it will be tried again."""
        self._background.wait()
        if is_last or self._was_forced:
            self.attempt.saves.wait()
        else:
            self.attempt.saves.settle()

    def delete(self, step: int) -> None:
        def delete() -> dict[int, Name]:
            self._writer.check_newest()
            names = [name for name in self.layout.names() if name.step == step]
            if not (names := list(filter(self.layout.was_committed, names))):
                raise FileNotFoundError(f"There is no checkpoint of step {step} to delete.")
            for name in names:
                self.layout.remove(name)
            return resuming.good_names(self.layout.entries())

        self._background.wait()
        if not self.read_only:
            self.good = self.processes.run_on_leader(delete)
            self._latest = max(self.good.values(), default=None)

    def release(self) -> None:
        if self.processes.leads and not self.read_only:
            self._writer.release()

    def close(self, error: BaseException | None) -> None:
        try:
            self.attempt.close(error)
        finally:
            self._background.close(error)
            self.release()
            if error is not None:
                # Orbax's threads would keep this process alive while they wait for the others.
                self.processes.leave()

    @property
    def _last_error(self) -> BaseException | None:
        return self._last_save.exception() if self._last_save else None

    def _open_for_writing(self) -> Generation:
        location = self.layout.location

        def check(generation: Generation) -> None:
            if not self.processes.leads:
                check_shared(location, generation)
                probe(location)

        remedy = (
            "For a bucket, give its gs:// address, and not a mount of it. A policy that only "
            "restores takes manager_options={'read_only': True}."
        )
        with opening([self.layout], remedy, leads=self.processes.leads) as taken:
            taken.append(self.processes.run_on_leader(lambda: take_generation(self.layout)))
            self.processes.run_on_leader(self.layout.probe_rename)
            self.processes.gather_and_broadcast(partial(check, taken[0]), lambda _: None)
        return taken[0]

    def _search(self) -> tuple[Name | RestoreError | None, dict[int, Name]]:
        self._listing = resuming.listing_of(self.layout)
        found = resuming.find_latest(self.layout, self.attempt.log.once)
        return found, resuming.good_names(self.layout.entries())

    @contextmanager
    def _withdrawn_if_refused(self) -> Iterator[None]:
        try:
            yield
        except OtherRun as error:
            if self._offered_step is None:
                self.release()
                self.attempt.withdraw(error)
            raise

    def _go_on(self, step: int, weights: Weights) -> None:
        """Join the run that `step` follows from, and shut out older jobs."""
        restored = self._restored
        if self._offered_step is not None and self._offered_step <= step:
            # Training went on from where it was, so the script had only looked.
            self._restored = {}
            return
        start = restored.get(max((n for n in restored if n <= step), default=-1))
        is_first = self._offered_step is None
        if start is None and not is_first:
            self._restored = {}
            return
        newest = self._latest if isinstance(self._latest, Name) else None

        def join() -> tuple[Name | None, dict[int, Name]]:
            found = start
            if not found and newest and self._follows(step, newest):
                # The script has read it in some way of its own, and it may have been pruned since.
                found = newest, newest_provenance(self.layout.entries()) or Provenance()
            if found:
                resuming.join_run(self._lineage, found[0].step, found[1], weights.shapes())
            else:
                resuming.refuse_fresh_start(self.layout, step)
                self._lineage.ask(weights.shapes())
            # If storage is down, the first save that works makes the claim.
            with suppress(OSError):
                self._writer.claim_for(self._lineage)
            self._writer.retention = self._retention
            if found and found[0] != newest:
                self._writer.resume_by_name(found[0].order, self._saves + 1)
                return found[0], resuming.good_names(self.layout.entries())
            return found[0] if found else None, self.good

        self._background.wait()
        name, self.good = self.processes.run_on_leader(join)
        self._restored, self._latest = {}, name
        self._base_step = name.step if name else None
        if not is_first or self._base_step != self._opened_at:
            self.attempt.restored(self._base_step)

    def _follows(self, step: int, newest: Name) -> bool:
        return step == newest.step + 1 or (self._asked_latest and step >= newest.step)

    def _look_first(self, weights: Weights) -> None:
        """Find the run's masks. It also compiles the scan, so that no save waits for that."""

        def begin_with(scans: list[dict[str, int]]) -> None:
            lineage, found = self._lineage, divergence.worst(scans)
            # A script that asks `should_save` first shows its state only now.
            lineage.ask(resuming.comparable(weights.shapes(), lineage.recorded))
            if not lineage.knows_masks:
                masks = weights.masks_among(found)
                rest = {name: level for name, level in found.items() if name not in masks}
                # This refuses a checkpoint of version 1 that had already diverged.
                lineage.begin_with(rest, self._base_step)
                lineage.begin_with(masks, None)

        self._background.wait()
        self.processes.gather_and_broadcast(lambda: Scan(weights).result(), begin_with)
        self._has_looked = True

    def _try(
        self, step: int, weights: Weights, save_to: Callable[[str], None], orbax: Orbax
    ) -> tuple[OrbaxSave, Future[None]]:
        """Begin a save, and give the future that ends when it is committed or has failed."""
        self._background.wait()
        if self._last_error:
            orbax.open_orbax()
        self._saves += 1
        name = self.layout.name_for(Order(self._writer.generation, self._saves), step)
        save = OrbaxSave(
            self.processes, self.layout, self._writer, self._lineage, name, weights, self._spare
        )
        ended: Future[None] = Future()
        has_begun = False
        try:
            save.begin()
            has_begun = True
            save.write(save_to)
        except Exception as error:
            if has_begun and self.processes.size > 1:
                # The others are waiting inside Orbax, and only the job's end frees them.
                raise
            ended.set_exception(save.abandon(error))
        else:
            self._background.start(partial(self._finish, save, orbax, ended))
        self._last_save = ended
        return save, ended

    def _finish(self, save: OrbaxSave, orbax: Orbax, ended: Future[None]) -> None:
        """Commit and prune, in the background."""
        try:
            marker = self._commit(save, orbax)
        except BaseException as error:
            ended.set_exception(error)
            return
        try:
            self._lineage.last_good_step = (
                self._latest.step if isinstance(self._latest, Name) else None
            )
            self._lineage.committed(save.name.step, marker.provenance)
        except SaveError as error:
            ended.set_exception(error)
        else:
            self._latest, self.good = save.name, self.good | {save.name.step: save.name}
            ended.set_result(None)
        self.good = self.processes.run_on_leader(partial(self._prune, save.name))

    def _commit(self, save: OrbaxSave, orbax: Orbax) -> Marker:
        try:
            return save.commit(orbax.wait_for_write)
        except Exception as error:
            failure = save.abandon(error)
        raise failure

    def _prune(self, committed: Name) -> dict[int, Name]:
        try:
            self._spared = None
            self._writer.prune(committed, self._spare())
            self._writer.sweep()
            return resuming.good_names(self._writer.survey.entries())
        except (OSError, RestoreError, SaveError) as error:
            self.attempt.log.add(not_pruned(committed.step, described(error)))
            return self.good

    def _spare(self) -> set[str]:
        """Give the folders that the user's rules keep, which change only with a commit."""
        if self._rules and self._spared is None:
            good = [entry for entry in self._writer.survey.entries() if entry.is_good]
            self._spared = preserved(self._rules, good, self.layout.metrics)
        return self._spared or set()
