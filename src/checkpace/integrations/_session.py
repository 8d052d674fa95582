"""What the two trainers' callbacks share: a Pacer and a Shelf, kept in step on every rank."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal, NamedTuple

from checkpace._core import drilling, units
from checkpace._core.background import Background
from checkpace._core.errors import InputError
from checkpace._core.findings import FindingLog
from checkpace._core.locations import open_location
from checkpace._core.locations.folder import Folder
from checkpace._pacing.live import Live, batch_part
from checkpace._pacing.pacer import Pacer
from checkpace._pacing.settings import PacerOptions, Where, default_keep, read_settings
from checkpace._store.ranks import Ranks
from checkpace.integrations._markers import Marker
from checkpace.integrations._shelf import Shelf

_TIMEOUT_S = 2 * 3600


class Options(NamedTuple):
    """Only what the user typed, since a launcher may pickle a callback before it runs."""

    location: Where
    keep: int | None
    mirror: Where | None
    exit_on_notice: bool
    pacing: PacerOptions

    def checked(self) -> "Options":
        if self.pacing.get("reduce"):
            raise InputError("A trainer's ranks agree over torch.distributed. Leave reduce out.")
        if self.keep is not None:
            units.count(self.keep, "keep")
        shelf = self.shelf(FindingLog())
        if shelf.mirror and shelf.mirror.url == shelf.local.url:
            raise InputError("mirror is the checkpoints' own folder. Give another, or none.")
        for each in filter(None, (shelf.local, shelf.mirror)):
            drilling.keep_to_scratch(each.url)
        # Beside the copy that outlives the machine.
        ledger = f"{(shelf.mirror or shelf.local).url}/ledger"
        pacing: PacerOptions = {"ledger": ledger, **self.pacing}
        read_settings(pacing)
        return self._replace(location=shelf.local.path, pacing=pacing)

    def shelf(self, findings: FindingLog) -> Shelf:
        if not isinstance(local := open_location(self.location), Folder):
            raise InputError(f"The trainer writes to a folder. Give one, and mirror={local.url!r}.")
        options = self.pacing.get("storage_options")
        mirror = None if self.mirror is None else open_location(self.mirror, options)
        return Shelf(local, mirror, findings)


class Session:
    def __init__(self, options: Options, format_: str, step: int, keep: int | None = None) -> None:
        settings = read_settings(options.pacing)
        self.pacer = Pacer._of(settings, format_)
        self.saved_step = step
        self.signals = settings.signals
        self._keep = options.keep or keep or default_keep(settings)
        self._exit_on_notice = options.exit_on_notice
        self._shelf = options.shelf(self.pacer._log)
        self.ranks = Ranks(distributed=settings.distributed, timeout_s=_TIMEOUT_S)
        self._background = Background()
        self._resumed_step = step
        self._saved_steps: set[int] = set()
        self._digests_owed: Literal["save", "restore"] | None = "restore" if step else None
        self.pacer.restored(step or None)

    def step_begins(self, batch: Any = None) -> None:
        """For a drill. Only here is the state after a restore all that it was after the save."""
        if at := self._digests_owed:
            self._digests_owed = None

            def parts(live: Live) -> dict[str, str]:
                return live.digests() | ({} if batch is None else batch_part(batch))

            self.pacer._note_digests(self.saved_step, at, parts)

    @contextmanager
    def saving(
        self, step: int, spare: Callable[[], int | None] = lambda: None, *, written: bool = False
    ) -> Iterator[Path]:
        """Around the framework's save into the folder that is yielded, on every rank.

        `spare` gives a step that is not pruned. `written` is for a save that came unannounced.
        """
        shelf, ranks, leads = self._shelf, self.ranks, self.ranks.rank == 0
        with self.pacer.saving(step) as save:
            ranks.each(lambda: self._begin(step, written=written) if leads else None)
            yield shelf.path(step)
            ranks.each(lambda: None)
            hashed = ranks.decide(
                lambda: shelf.sync(step, hashing=leads) if _leads_a_machine() else {}, itemgetter(0)
            )
            marker = ranks.decide(
                lambda: shelf.commit(step, hashed) if leads else None, itemgetter(0)
            )
            save.bytes = sum(marker.files.values())
            self._saved_steps.add(step)
            if leads:
                mirrored: Future[None] = Future()
                self._background.start(partial(self._finish, marker, spare(), mirrored))
                if shelf.mirror:
                    save.durable_when(mirrored)
        self.saved_step, self._digests_owed = step, "save"

    def stop(self) -> None:
        """After a notice's save. It returns only if the user has turned the exit off."""
        self._settle()
        if self._exit_on_notice:
            self.pacer._exit_to_restart()

    def finish(self) -> None:
        try:
            self._settle()
        except Exception as error:
            self.fail(error)
            raise
        self.pacer._finished = not self.pacer.should_stop
        self.pacer.close()

    def fail(self, error: BaseException) -> None:
        self.pacer._close(error)

    def _begin(self, step: int, *, written: bool) -> None:
        # One save is in flight at a time, and no folder is removed while it is being uploaded.
        self._background.wait()
        self._shelf.begin(step, written=written)

    def _finish(self, marker: Marker, spare: int | None, done: Future[None]) -> None:
        shelf, step = self._shelf, marker.step
        try:
            if shelf.mirror:
                shelf.upload(marker)
        except BaseException as error:
            done.set_exception(error)
        else:
            done.set_result(None)
            if shelf.mirror:
                shelf.prune(shelf.mirror, step, self._keep, spare, self._trusts)
        shelf.prune(shelf.local, step, self._keep, spare, self._trusts)

    def _trusts(self, step: int) -> bool:
        """What the resume passed over may have damage that its sizes do not show."""
        return step <= self._resumed_step or step in self._saved_steps

    def _settle(self) -> None:
        """Together: a launcher ends every rank soon after one has exited."""

        def wait() -> None:
            self.pacer._wait()
            self._background.wait()

        self.ranks.each(wait)


def _leads_a_machine() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"
