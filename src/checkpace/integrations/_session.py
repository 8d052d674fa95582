"""What the two trainers' callbacks share: an Attempt and a Shelf, kept in step on every rank."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal

from checkpace._core.background import Background
from checkpace._core.findings import FindingLog
from checkpace._pacing.agreement import leads_a_machine
from checkpace._pacing.attempt import Attempt
from checkpace._pacing.live import Live, batch_part
from checkpace._pacing.settings import default_keep, read_settings
from checkpace._store.ranks import Ranks
from checkpace.integrations._markers import Marker
from checkpace.integrations._options import Options

_TIMEOUT_S = 2 * 3600


class Session:
    def __init__(self, options: Options, format_: str, step: int, keep: int | None = None) -> None:
        settings = read_settings(options.pacing)
        if not step:
            options.shelf(FindingLog()).refuse_a_fresh_start()
        self.attempt = Attempt(settings, format_)
        self.saved_step = step
        self.signals = settings.signals
        self._keep = options.keep or keep or default_keep(settings)
        self._exit_on_notice = options.exit_on_notice
        self._shelf = options.shelf(self.attempt.log)
        self.ranks = Ranks(distributed=settings.distributed, timeout_s=_TIMEOUT_S)
        self._background = Background()
        self._resumed_step = step
        self._saved_steps: set[int] = set()
        self._digests_owed: Literal["save", "restore"] | None = "restore" if step else None
        self.attempt.restored(step or None)

    @property
    def should_stop(self) -> bool:
        return self.attempt.decider.should_stop

    def should_save(self, step: int) -> bool:
        return self.attempt.decider.should_save(step)

    def step_begins(self, batch: Any = None) -> None:
        """For a drill. Only here is the state after a restore all that it was after the save."""
        if at := self._digests_owed:
            self._digests_owed = None

            def parts(live: Live) -> dict[str, str]:
                return live.digests() | ({} if batch is None else batch_part(batch))

            self.attempt.note_digests(self.saved_step, at, parts)

    @contextmanager
    def saving(
        self, step: int, spare: Callable[[], int | None] = lambda: None, *, written: bool = False
    ) -> Iterator[Path]:
        """Around the framework's save into the folder that is yielded, on every rank.

        `spare` gives a step that is not pruned. `written` is for a save that came unannounced.
        """
        shelf, ranks, leads = self._shelf, self.ranks, self.ranks.rank == 0
        with self.attempt.saving(step) as save:
            ranks.each(lambda: self._begin(step, written=written) if leads else None)
            yield shelf.path(step)
            ranks.each(lambda: None)
            hashed = ranks.decide(
                lambda: shelf.sync(step, hashing=leads) if leads_a_machine() else {}, itemgetter(0)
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
            self.attempt.exit_to_restart()

    def finish(self) -> None:
        try:
            self._settle()
        except Exception as error:
            self.fail(error)
            raise
        self.attempt.finished = not self.should_stop
        self.attempt.close()

    def fail(self, error: BaseException) -> None:
        self.attempt.close(error)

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
            self.attempt.saves.wait()
            self._background.wait()

        self.ranks.each(wait)
