"""What a user's `manager_options` mean, now that checkpace names, commits and prunes the saves."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import orbax.checkpoint as ocp

from checkpace._checkpoints.layout import Entry
from checkpace._checkpoints.order import Name
from checkpace._core.errors import InputError
from checkpace._core.locations.base import Location
from checkpace.integrations._orbax_folders import OrbaxFolders

_OURS = ("save_decision_policy", "max_to_keep", "save_interval_steps", "should_save_fn")


class ManagerOptions:
    def __init__(self, given: Mapping[str, Any]) -> None:
        if taken := [name for name in _OURS if name in given]:
            raise InputError(f"The policy sets {taken[0]}. Use keep, every, mtbf or plan instead.")
        self.given = options = ocp.CheckpointManagerOptions(**given)
        self.name_format = options.step_name_format or ocp.step.standard_name_format(
            step_prefix=options.step_prefix,
            step_format_fixed_length=options.step_format_fixed_length,
        )

    def layout(self, location: Location) -> OrbaxFolders:
        options, build_name = self.given, self.name_format.build_name
        # A format of the user's own may read names that it does not write.
        found = self.name_format.find_all(location.url) if options.step_name_format else ()
        known = {metadata.path.name: int(metadata.step) for metadata in found}

        def step_of(folder: str) -> int | None:
            numbers = map(int, re.findall(r"[0-9]{1,18}", folder))
            return next((n for n in numbers if build_name(n) == folder), known.get(folder))

        def discard(name: Name) -> None:
            ocp.path.deleter.StandardCheckpointDeleter(
                self._path_of_a_step(location).parent,
                name_format=FolderNames(location.url, self.name_format, lambda _: name.folder),
                primary_host=None,
                todelete_subdir=options.todelete_subdir,
                todelete_full_path=options.todelete_full_path,
            ).delete(name.step)

        return OrbaxFolders(
            location,
            build_name,
            step_of,
            in_place=self._writes_in_place(location),
            discard=discard if options.todelete_subdir or options.todelete_full_path else None,
        )

    def for_orbax(self, names: "FolderNames", barrier: Callable[..., None] | None) -> Any:
        """Give the options of a manager that writes and reads where it is told, and no more."""
        waiting = self.given.async_options or ocp.AsyncOptions()
        return replace(
            self.given,
            step_name_format=names,
            single_host_load_and_broadcast=False,
            lightweight_initialize=False,
            # A synchronous save is one that the policy waits for.
            enable_async_checkpointing=True,
            async_options=replace(waiting, barrier_sync_fn=waiting.barrier_sync_fn or barrier),
            create=False,
            # The temporary folders may be those of a job that is running.
            cleanup_tmp_directories=False,
            preservation_policy=ocp.checkpoint_managers.preservation_policy.PreserveAll(),
            keep_period=None,
            keep_time_interval=None,
            enable_background_delete=False,
        )

    def preservation(self, keep: int | None) -> list[Any]:
        """List the user's own rules for keeping checkpoints, as Orbax's policies."""
        options, policies = self.given, ocp.checkpoint_managers.preservation_policy
        rules = [options.preservation_policy] if options.preservation_policy else []
        if options.keep_period:
            rules.append(policies.EveryNSteps(options.keep_period))
        if options.keep_time_interval:
            rules.append(policies.EveryNSeconds(int(options.keep_time_interval.total_seconds())))
        if options.best_fn and not options.preservation_policy:
            rules.append(
                policies.BestN(
                    get_metric_fn=options.best_fn,
                    reverse=options.best_mode == "min",
                    n=keep,
                    keep_checkpoints_without_metrics=options.keep_checkpoints_without_metrics,
                )
            )
        return rules

    def _path_of_a_step(self, location: Location) -> Any:
        return ocp.step.build_step_path(location.url, self.name_format, 0)

    def _writes_in_place(self, location: Location) -> bool:
        """Tell whether Orbax would commit with a file, as it does where folders have no rename."""
        path = self._path_of_a_step(location)
        kind = self.given.temporary_path_class
        if kind is None:
            # Not every release of Orbax has this option.
            chosen = getattr(self.given, "atomicity_options", None)
            more = {"atomicity_options": chosen} if chosen else {}
            kind = ocp.path.atomicity_defaults.get_default_temporary_path_class(path, **more)
        return bool(issubclass(kind, ocp.path.atomicity.CommitFileTemporaryPath))


def preserved(
    rules: Sequence[Any], good: Sequence[Entry], metrics: Callable[[Name], Any]
) -> set[str]:
    """Give the folders of those good checkpoints that the user's rules keep."""
    good = sorted(good, key=lambda entry: entry.name.step)
    infos = [
        ocp.checkpoint_manager.CheckpointInfo(
            entry.name.step, entry.saved_at or datetime.now(UTC), metrics(entry.name)
        )
        for entry in good
    ]
    context = ocp.checkpoint_managers.preservation_policy.PreservationContext()
    return {
        entry.name.folder
        for rule in rules
        for entry, is_kept in zip(good, rule.should_preserve(infos, context=context), strict=True)
        if is_kept
    }


class FolderNames:
    """Orbax's `NameFormat`, through which it learns the folder of each read and write."""

    def __init__(self, root: str, theirs: Any, folder_of: Callable[[int], str | None]) -> None:
        self.writing: str | None = None
        """The folder of the save that is being begun."""
        self.listed: Sequence[Name] = ()
        """What Orbax finds when it lists the checkpoints."""
        self._root, self._theirs, self._folder_of = root, theirs, folder_of

    def build_name(self, step: int) -> str:
        return self.writing or self._folder_of(step) or str(self._theirs.build_name(step))

    def find_all(self, base_path: Any) -> Iterator[Any]:
        return (ocp.step.Metadata(name.step, base_path / name.folder) for name in self.listed)

    def find_step(self, base_path: Any, step: int) -> Any:
        if str(base_path) != self._root:
            return self._theirs.find_step(base_path, step)
        folder = self._folder_of(step) or self._theirs.build_name(step)
        return ocp.step.Metadata(step, base_path / folder)
