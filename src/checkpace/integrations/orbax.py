"""A save policy for Orbax's CheckpointManager."""

from pathlib import Path
from types import TracebackType
from typing import Any, Self, Unpack

from checkpace._core.errors import InputError, needing

with needing("orbax"):
    import orbax.checkpoint as ocp

from checkpace._core import drilling
from checkpace._core.files import sync_folder, sync_tree
from checkpace._core.locations import location_text
from checkpace._pacing.attempt import Attempt
from checkpace._pacing.settings import PacerOptions, Where, read_retention, read_settings

__all__ = ["SavePolicy"]
_OURS = ("save_decision_policy", "max_to_keep", "save_interval_steps", "should_save_fn")


class SavePolicy:
    """Paces Orbax's own checkpoints in `location`. Make it after `jax.distributed.initialize`.

    It takes a Pacer's arguments. Call `policy.manager.save(step, args=...)` after every step, and
    resume from `policy.latest()`. `manager_options` go to `CheckpointManagerOptions`.
    """

    def __init__(
        self,
        location: Where,
        *,
        keep: int | None = None,
        exit_on_notice: bool = True,
        manager_options: dict[str, Any] | None = None,
        **options: Unpack[PacerOptions],
    ) -> None:
        given = dict(manager_options or {})
        if taken := [name for name in _OURS if name in given]:
            raise InputError(f"The policy sets {taken[0]}. Use keep, every, mtbf or plan instead.")
        root = location_text(location)
        folder = None if "://" in root else Path(root).expanduser().resolve()
        root = str(folder or root).rstrip("/")
        drilling.keep_to_scratch(root)
        options.setdefault("ledger", f"{root}/ledger")
        settings = read_settings(options)
        if "preservation_policy" not in given:
            given["max_to_keep"] = read_retention(settings, keep, None).keep
        self._exit_on_notice = exit_on_notice
        self.manager = _Manager(
            self,
            root,
            ocp.CheckpointManagerOptions(
                save_decision_policy=self,
                **{"cleanup_tmp_directories": True, **given},
            ),
        )
        self._attempt = Attempt(settings, "orbax")
        self._attempt.restored(self.latest())

    @property
    def should_stop(self) -> bool:
        """Whether a notice has been agreed."""
        return self._attempt.decider.should_stop

    def latest(self) -> int | None:
        """The newest step that Orbax has committed, or None if there is none."""
        step: int | None = self.manager.latest_step()
        return step

    def record(self, **metrics: Any) -> None:
        """Values for the ledger, such as `loss`."""
        self._attempt.record(metrics)

    def should_save(self, step: Any, previous_steps: Any, *, context: Any) -> bool:
        """Orbax's SaveDecisionPolicy."""
        if context.reached_preemption:
            self._attempt.notices.notify("jax")
        return self._attempt.decider.should_save(step.step)

    def close(self) -> None:
        """Wait for the save in flight, and close the manager."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._attempt.close(error)
        # Closing waits for every process, which a failed job may never bring there.
        if error is None:
            self.manager.close()


class _Manager(ocp.CheckpointManager):  # type: ignore[misc]
    """The policy's own hook is asked before a save, and hears nothing of its cost or its end."""

    def __init__(self, policy: SavePolicy, root: str, options: Any) -> None:
        super().__init__(root, options=options)
        self._policy = policy

    def save(self, step: int, *args: Any, force: bool | None = False, **kwargs: Any) -> bool:
        policy, attempt = self._policy, self._policy._attempt
        step = int(step)
        if not (self.should_save(step) or force) or (force and step == self.latest_step()):
            return False
        with attempt.saving(step) as save:
            attempt.saves.wait()
            super().save(step, *args, force=True, **kwargs)
            if self._options.enable_async_checkpointing:
                save.durable_when(self.wait_until_finished)
        if policy.should_stop and policy._exit_on_notice:
            attempt.saves.wait()
            self.close()
            attempt.exit_to_restart()
        return True

    def _finalize_checkpoint(self, step: int) -> None:
        """Between the rename that commits, which Orbax does not sync, and its pruning."""
        super()._finalize_checkpoint(step)
        if "://" not in str(self.directory):
            sync_tree(Path(self._get_read_step_directory(step, self.directory)))
            sync_folder(Path(self.directory))
