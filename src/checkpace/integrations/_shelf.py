"""A folder of checkpoints that a framework writes, and their mirror."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from checkpace._core.errors import InputError, RestoreError, SaveError
from checkpace._core.files import sync_tree
from checkpace._core.findings import Finding, FindingLog
from checkpace._core.locations.base import Location, described
from checkpace._core.locations.folder import Folder
from checkpace.integrations import _checksums as checksums
from checkpace.integrations import _markers as markers
from checkpace.integrations import _mirror as mirroring
from checkpace.integrations._markers import COMPLETE, INCOMPLETE, Marker, folder_of


@dataclass
class Shelf:
    local: Folder
    mirror: Location | None
    findings: FindingLog

    def path(self, step: int) -> Path:
        return self.local.path / folder_of(step)

    def latest(self) -> Path | None:
        """The newest complete checkpoint, which is fetched if only the mirror has it."""
        try:
            if self.mirror:
                self.local.make()
            with checksums.in_turn(self.local.path) as verdicts:
                return self._latest(verdicts)
        except OSError as error:
            raise RestoreError(f"Could not find a checkpoint: {described(error)}.") from error

    def refuse_a_fresh_start(self) -> None:
        """Its saves would prune an earlier run's, and the next resume would take either's."""
        for place in filter(None, (self.local, self.mirror)):
            for step in markers.steps_in(place):
                if markers.read(place, COMPLETE, step):
                    raise InputError(
                        f"Training starts from step 0, but {place.url} has a checkpoint of step "
                        f"{step}. Resume from callback.latest(), or give a new folder."
                    )

    def begin(self, step: int, *, written: bool) -> None:
        try:
            for each in set(markers.steps_in(self.local)) - ({step} if written else set()):
                self._clear_if_unfinished(each)
            if not written and (earlier := markers.read(self.local, COMPLETE, step)):
                markers.remove(self.local, step, earlier)
        except OSError as error:
            raise SaveError(
                f"Step {step} was not saved, as an earlier save's files could not be cleared: "
                f"{described(error)}. Move that checkpoint's folder away."
            ) from error
        self.local.make(folder_of(step))
        # What is there now is not the framework's, and so is never removed.
        markers.write(self.local, INCOMPLETE, step, {}, theirs={} if written else self._times(step))

    def sync(self, step: int, *, hashing: bool) -> dict[str, str]:
        """On each machine, once every rank has written. The hashing hides in the disk's wait."""
        if (begun := markers.read(self.local, INCOMPLETE, step)) is None:
            raise SaveError(
                f"{self.local.url} is not shared by all ranks. Choose a folder that is."
            )
        names = self._written(step, begun.theirs) if hashing else {}
        with ThreadPoolExecutor(1, thread_name_prefix="checkpace") as pool:
            hashed = pool.submit(checksums.of_files, self.path(step), names)
            sync_tree(self.path(step))
            return hashed.result()

    def commit(self, step: int, hashed: dict[str, str]) -> Marker:
        begun = markers.read(self.local, INCOMPLETE, step)
        if not (files := self._written(step, begun.theirs if begun else {})):
            raise SaveError(f"Nothing was written to {self.path(step)}. Give the trainer's folder.")
        # Another machine's files may show only once it has synced them.
        hashed = hashed | checksums.of_files(self.path(step), files.keys() - hashed.keys())
        xxh3 = {name: hashed[name] for name in files}
        markers.write(self.local, COMPLETE, step, files, xxh3=xxh3)
        self.local.delete([f"{folder_of(step)}/{INCOMPLETE}"])
        return markers.new(step, files, xxh3=xxh3)

    def upload(self, marker: Marker) -> None:
        assert self.mirror
        try:
            mirroring.upload(self.local, self.mirror, marker)
        except OSError as error:
            raise SaveError(f"Step {marker.step} was not mirrored: {described(error)}.") from error

    def prune(
        self,
        location: Location,
        step: int,
        keep: int,
        spare: int | None,
        trusted: Callable[[int], bool],
    ) -> None:
        try:
            markers.prune(location, step, keep, spare, trusted)
        except (OSError, RestoreError) as error:
            message = f"Old checkpoints were not removed: {described(error)}. Check the space left."
            self.findings.add(Finding(code="prune_failed", message=message))

    def _times(self, step: int) -> dict[str, int]:
        folder = self.path(step)
        found = (each for each in sorted(folder.rglob("*")) if each.is_file())
        times = {str(each.relative_to(folder)): each.stat().st_mtime_ns for each in found}
        return {name: time for name, time in times.items() if name not in (COMPLETE, INCOMPLETE)}

    def _written(self, step: int, theirs: dict[str, int]) -> dict[str, int]:
        """The sizes of the files that are new or changed."""
        new = (name for name, time in self._times(step).items() if theirs.get(name) != time)
        return {name: (self.path(step) / name).stat().st_size for name in new}

    def _clear_if_unfinished(self, step: int) -> None:
        """The framework's files were not known when the marker was written."""
        begun = markers.read(self.local, INCOMPLETE, step)
        if begun and markers.read(self.local, COMPLETE, step) is None:
            files = begun.files or self._written(step, begun.theirs)
            markers.remove(self.local, step, markers.new(step, files))

    def _latest(self, verdicts: checksums.Verdicts) -> Path | None:
        places = [self.local, *filter(None, [self.mirror])]
        found = [(step, place) for place in places for step in markers.steps_in(place)]
        passed: list[str] = []
        unmarked = []
        for step, place in sorted(found, key=lambda pair: -pair[0]):
            where = f"{place.url}/{folder_of(step)}"
            if (marker := markers.read(place, COMPLETE, step)) is None:
                files = place.entries(folder_of(step)).files
                if INCOMPLETE not in files and any(not name.startswith(".") for name in files):
                    unmarked.append(where)
                continue
            problem = markers.problem(place, marker, step)
            if not problem and place is self.local:
                problem = verdicts.problem(self.path(step), marker)
            elif not problem:
                problem = mirroring.download(place, self.local, marker, step)
                if not problem:
                    verdicts.fetched(marker)
            if not problem:
                self._report(step, passed)
                return self.path(step)
            passed.append(f"{where}: {problem}")
        if passed:
            raise RestoreError(
                f"No checkpoint is complete ({'; '.join(passed)}). Repair one, or move them away."
            )
        if unmarked:
            raise RestoreError(
                f"{unmarked[0]} has no marker, so whether it is complete is not known. Resume from "
                "it by name this once, or move it away to start afresh."
            )
        return None

    def _report(self, step: int, passed: list[str]) -> None:
        if passed:
            message = (
                f"Resuming from step {step}, past damage ({'; '.join(passed)}). Check the storage."
            )
            self.findings.add(Finding(code="fell_back", message=message))
