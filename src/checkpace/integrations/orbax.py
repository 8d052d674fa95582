"""A save policy for Orbax's CheckpointManager.

Orbax writes and reads the bytes. `_orbax_session` decides when, commits each save and prunes.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from types import TracebackType
from typing import Any, Self, Unpack

from checkpace._core.errors import needing

with needing("orbax"):
    import orbax.checkpoint as ocp

from checkpace._checkpoints.lineage import SettingsFrom, read_settings_from
from checkpace._checkpoints.order import Name, read_step
from checkpace._core import drilling
from checkpace._core.locations import location_text, open_location
from checkpace._pacing.settings import PacerOptions, Where, read_retention, read_settings
from checkpace.integrations._orbax_options import FolderNames, ManagerOptions
from checkpace.integrations._orbax_session import OrbaxSession
from checkpace.integrations._orbax_trees import Weights

__all__ = ["SavePolicy"]


class SavePolicy:
    """Paces Orbax's own checkpoints in `location`. Make it after `jax.distributed.initialize`.

    It takes a Pacer's arguments. Call `policy.manager.save(step, args=...)` after every step, and
    resume from `policy.latest()`. `manager_options` are those of `CheckpointManagerOptions`.
    """

    def __init__(
        self,
        location: Where,
        *,
        keep: int | None = None,
        keep_every: str | timedelta | None = None,
        settings_from: SettingsFrom | None = None,
        exit_on_notice: bool = True,
        manager_options: dict[str, Any] | None = None,
        **options: Unpack[PacerOptions],
    ) -> None:
        theirs = ManagerOptions(manager_options or {})
        # With a folder, the options are its ledger's.
        in_bucket = "://" in location_text(location)
        place = open_location(location, options.get("storage_options") if in_bucket else None)
        drilling.keep_to_scratch(place.url)
        options.setdefault("ledger", f"{place.url}/ledger")
        pacing = read_settings(options)
        retention = read_retention(pacing, keep, keep_every)
        if theirs.given.preservation_policy and keep is None:
            # The user's policy says what is kept, apart from the newest good checkpoint.
            retention = replace(retention, keep=1, history=0)
        self._session = OrbaxSession(
            place, theirs, pacing, retention, read_settings_from(settings_from)
        )
        self.manager = _Manager(self._session, theirs, exit_on_notice=exit_on_notice)
        self.manager.exit_if_noticed()

    @property
    def should_stop(self) -> bool:
        """Whether a notice has been agreed."""
        return self._session.attempt.decider.should_stop

    def latest(self) -> int | None:
        """Return the step of the newest good checkpoint, or None if there is no checkpoint.

        Raises `RestoreError` if there are some, and none of them is good.
        """
        return self._session.latest()

    def record(self, **metrics: Any) -> None:
        """Values for the ledger, such as `loss`."""
        self._session.attempt.record(metrics)

    def should_save(self, step: Any, previous_steps: Any, *, context: Any) -> bool:
        """Orbax's SaveDecisionPolicy."""
        if context.reached_preemption:
            self._session.attempt.notices.notify("jax")
        return self._session.should_save(int(step.step))

    def close(self) -> None:
        """Wait for the save in flight, and close the manager."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._session.close(error)
        # Closing waits for every process, which a failed job may never bring there.
        if error is None:
            self.manager.close()


class _Manager(ocp.CheckpointManager):  # type: ignore[misc]
    """Orbax's manager, whose public methods see only good checkpoints, and commit each save."""

    def __init__(
        self, session: OrbaxSession, options: ManagerOptions, *, exit_on_notice: bool
    ) -> None:
        self._session, self._theirs, self._exit_on_notice = session, options, exit_on_notice
        self._restoring: Name | None = None
        self._is_inside_orbax = False
        self._names = FolderNames(session.layout.location.url, options.name_format, self._folder_of)
        self.open_orbax()

    def should_save(self, step: int) -> bool:
        return self._is_due(int(step), None)

    def save(
        self,
        step: int,
        items: Any = None,
        save_kwargs: Any = None,
        metrics: Any = None,
        force: bool | None = False,
        args: Any = None,
        **more: Any,
    ) -> bool:
        step, given = int(step), items if args is None else args
        if not (self._is_due(step, given) or (force and self._session.may_force(step))):
            return False
        save = partial(super().save, step, items, save_kwargs, metrics, True, args, **more)

        def save_to(folder: str) -> None:
            # Orbax refuses a step that it has listed, and one that was rolled back is saved again.
            self._list_for_orbax(())
            self._names.writing, self._is_inside_orbax = folder, True
            try:
                save()
            finally:
                self._names.writing, self._is_inside_orbax = None, False

        self._session.save(read_step(step), given, save_to, self, forced=bool(force))
        self.exit_if_noticed()
        return True

    def restore(
        self,
        step: int | None,
        items: Any = None,
        restore_kwargs: Any = None,
        directory: Any = None,
        args: Any = None,
    ) -> Any:
        restore = partial(super().restore, items=items, restore_kwargs=restore_kwargs, args=args)
        if directory is not None and str(directory).rstrip("/") != str(self.directory):
            return restore(step, directory=directory)
        if step is None and (step := self._session.latest()) is None:
            raise FileNotFoundError(f"{self.directory} has no checkpoint.")
        target = Weights(items if args is None else args)
        with self._session.restoring(int(step), target) as self._restoring:
            try:
                return restore(int(step))
            finally:
                self._restoring = None

    def all_steps(self, read: bool = False) -> Sequence[int]:
        if self._is_inside_orbax:
            return []
        if read:
            self.reload()
        # As in Orbax, a step is listed from the start of its save.
        saving = self._session.saving_step
        return sorted(self._session.good.keys() | ([] if saving is None else [saving]))

    def latest_step(self) -> int | None:
        saving = self._session.saving_step
        return self._session.latest() if saving is None else saving

    def best_step(self) -> int | None:
        self._session.latest()
        self._list_for_orbax(list(self._session.good.values()))
        step: int | None = super().best_step()
        return step

    def reload(self) -> None:
        self._session.reload()

    def delete(self, step: int) -> None:
        self._session.delete(int(step))

    def is_saving_in_progress(self) -> bool:
        return self._session.saving_step is not None

    def wait_until_finished(self) -> None:
        # Some releases of Orbax call this at the start of a save, when none is in flight.
        if not self._is_inside_orbax:
            self._session.wait()

    def close(self) -> None:
        self._session.wait(is_last=True)
        # After a failed save Orbax would only raise its error once more.
        if not self._session.has_failed:
            super().close()

    def exit_if_noticed(self) -> None:
        """Exit with the status that asks for a restart, once a notice's save is durable."""
        if self._session.attempt.decider.should_stop and self._exit_on_notice:
            self.close()
            self._session.release()
            self._session.attempt.exit_to_restart()

    def wait_for_write(self) -> None:
        super().wait_until_finished()

    def open_orbax(self) -> None:
        """Give Orbax a new state. After a failed save, the old one holds errors for the next."""
        processes, self._names.listed = self._session.processes, ()
        barrier = processes.new_barrier() if processes.size > 1 else None
        options = self._theirs.for_orbax(self._names, barrier)
        super().__init__(self._session.layout.location.url, options=options)

    def _is_due(self, step: int, given: Any) -> bool:
        if self.reached_preemption(step):
            self._session.attempt.notices.notify("jax")
        return self._session.should_save(step, given)

    def _list_for_orbax(self, names: Sequence[Name]) -> None:
        self._names.listed = names
        super().reload()

    def _folder_of(self, step: int) -> str | None:
        name = self._restoring if self._restoring and self._restoring.step == step else None
        name = name or self._session.good.get(step)
        return name.folder if name else None
