"""The Store: its arguments, and one save in flight at a time."""

import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from types import TracebackType
from typing import Any, Self

import torch

from checkpace._core import drilling, units
from checkpace._core.background import Background
from checkpace._core.errors import InputError, SaveError
from checkpace._core.findings import LOG, Finding, FindingLog
from checkpace._core.locations import open_location
from checkpace._store import opening
from checkpace._store.handle import Save, Saved
from checkpace._store.memory import uncollected
from checkpace._store.names import Name, read_step
from checkpace._store.planning import Planner
from checkpace._store.ranks import Ranks, explained
from checkpace._store.restoring import Restoring
from checkpace._store.retention import Retention, is_ahead
from checkpace._store.saving import Saving
from checkpace._store.snapshot import Snapshot
from checkpace._store.staging import Stager
from checkpace._store.state.binder import read_skip
from checkpace._store.state.capture import Capture, check_state
from checkpace._store.tier import Tier


class Store:
    """Checkpoints of a PyTorch training state, in a folder, `s3://...` or `gs://...`.

    Under torch.distributed, every rank makes the Store and calls `save` and `restore` together.
    Opening it for writing shuts out every earlier writer of `location`.

    keep: how many of the last checkpoints to keep; by default all.
    keep_every: also keep the first of each period, like "1d" or "1000 steps".
    local: a fast folder on each node, written first and then mirrored to `location`.
    read_only: look only, and leave a running writer alone.
    distributed: False for a process that saves or restores alone inside a distributed job.
    storage_options: for obstore's S3Store, or gcsfs' GCSFileSystem.
    retry_for: how long a passing I/O error is retried.
    timeout: how long a rank waits for the others.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        *,
        keep: int | None = None,
        keep_every: str | timedelta | None = None,
        local: str | os.PathLike[str] | None = None,
        read_only: bool = False,
        distributed: bool = True,
        storage_options: Mapping[str, Any] | None = None,
        retry_for: units.Duration = "60s",
        timeout: units.Duration = "30m",
    ) -> None:
        self._retention = Retention.read(keep, keep_every)
        retry_s = units.duration(retry_for, "retry_for", zero=True)
        place, fast = open_location(location, storage_options, retry_s), opening.local_folder(local)
        if not read_only:
            drilling.keep_to_scratch(place.url)
            drilling.keep_to_scratch(str(fast or place.url))
        ranks = Ranks(distributed=distributed, timeout_s=units.duration(timeout, "timeout"))
        self._ranks, self._log = ranks, FindingLog(loud=ranks.rank == 0)
        durable = Tier(place, leads=ranks.rank == 0)
        self._generation = None if read_only else opening.take_generation(ranks, durable)
        mirrored = opening.open_local(ranks, durable, fast, self._log, read_only=read_only)
        self._tiers = opening.Tiers(durable, mirrored)
        self._planner, self._stager = Planner(self._ranks), Stager()
        self._background = Background()
        self._last: Save | None = None
        self._saves = 0
        self._restored = self._closed = self._busy = False
        self._lock = threading.RLock()

    @property
    def findings(self) -> list[Finding]:
        """Those so far. Rank 0 also logs each to the logger named "checkpace"."""
        return list(self._log.all)

    def save(self, step: int, state: Mapping[str, Any]) -> Save:
        """Copy `state`, and write it in the background. `.wait()` returns once it is durable.

        It first waits for the save before it, and raises that one's error if nobody has seen it.
        """
        began = time.perf_counter()
        with self._in_use("saving"):
            if self._generation is None:
                raise InputError("This Store was opened with read_only=True, and cannot save.")
            try:
                step, snapshot = self._snapshot(step, state)
            except InputError:
                raise
            except Exception as error:
                raise _not_saved(step, error) from error
            self._saves += 1
            saving = Saving(
                self._ranks,
                *self._tiers,
                self._retention,
                self._log.add,
                Name.new(self._generation, self._saves, step),
                snapshot,
                self._planner.table,
            )
            self._last = save = Save()
            blocked_s = time.perf_counter() - began
            self._background.start(partial(self._finish, saving, save, began, blocked_s))
            return save

    def restore(
        self,
        state: MutableMapping[str, Any],
        *,
        skip: str | Iterable[str] | None = (),
        step: int | None = None,
    ) -> int | None:
        """Fill `state` in place from the newest checkpoint that verifies, and return its step.

        Returns None only if there is no checkpoint at all, and otherwise raises `RestoreError`.
        `skip` names parts to leave alone, like "optimizer", "model.head" or "rng". `step` asks
        for that checkpoint and no other.
        """
        check_state(state)
        skipped = read_skip(skip)
        with self._in_use("restoring"):
            read_only = self._generation is None
            restoring = Restoring(
                self._ranks, *self._tiers, read_only, self._log.add, state, skipped
            )
            with torch.inference_mode(False), torch.no_grad():
                restored = restoring.restore(None if step is None else read_step(step))
            self._restored = True
            return restored

    def wait(self) -> None:
        """Until the last save is durable and has freed what it pruned. Raises its unseen error."""
        self._background.wait()
        if error := self._unseen_error():
            raise error

    def close(self) -> None:
        """Wait, as `wait` does, and free the buffer."""
        error = self._unseen_error()
        self._closed = True
        self._background.close()
        self._stager.release()
        self._ranks.close()
        if error:
            raise error

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if error is not None and (unseen := self._unseen_error()):
            # The loop's own error comes first, unless it is a request to exit as if all were well.
            if isinstance(error, SystemExit):
                self.close()
                raise unseen
            error.add_note(str(unseen))
        self.close()

    @contextmanager
    def _in_use(self, doing: str) -> Iterator[None]:
        with self._lock:
            if self._closed:
                raise InputError("This Store is closed. Make a new one.")
            if self._busy:
                raise InputError(
                    "The Store was called from inside a save or restore. A signal handler should "
                    "only set a flag, for the training loop to act on."
                )
            self._ranks.check_unchanged()
            self._busy = True
            try:
                self._settle()
                self._ranks.doing = doing
                with uncollected():
                    yield
            finally:
                self._busy = False

    def _unseen_error(self) -> BaseException | None:
        last = self._last
        return last.exception() if last and not last._seen else None

    def _settle(self) -> None:
        """Together, since a rank that has already caught the error must not go on alone."""
        if self._last is not None:
            unseen = self._unseen_error() is not None
            if (error := self._last.exception()) and self._any(unseen, error):
                self._last = None
                raise error

    def _any(self, unseen: bool, error: BaseException) -> bool:
        try:
            return self._ranks.decide(lambda: unseen, any)
        except Exception:
            raise error from None

    def _snapshot(self, step: int, state: Mapping[str, Any]) -> tuple[int, Snapshot]:
        made: list[Any] = []

        def capture() -> int:
            made.append(Capture(state))
            return read_step(step)

        def stage() -> None:
            made.append(Snapshot.of(self._ranks.rank, made[0], share, self._stager.stage(share)))

        with torch.inference_mode(False), torch.no_grad():
            step = self._ranks.decide(capture, _one_step)
            share = self._planner.share(made[0])
            self._ranks.each(stage)
        return step, made[1]

    def _finish(self, saving: Saving, save: Save, began: float, blocked_s: float) -> None:
        location = self._tiers.durable.location
        retries, throttled = location.retries, location.throttled
        try:
            size = saving.commit()
            lag_s = time.perf_counter() - began - blocked_s
            self._check_resumed(saving.name)
            saving.prune()
        except BaseException as error:
            failure = _not_saved(saving.name.step, error)
            failure.__cause__ = error
            if self._ranks.rank == 0:
                LOG.error("checkpace: %s", failure)
            save.set_exception(failure)
        else:
            repeated = (location.retries - retries, location.throttled - throttled)
            save.set_result(Saved(saving.name.step, size, blocked_s, lag_s, *repeated))
        saving.sweep()

    def _check_resumed(self, name: Name) -> None:
        if self._restored:
            return
        self._restored = True
        tier = self._tiers.durable

        def furthest() -> int:
            later = [each for each in tier.catalog.names() if is_ahead(each, name)]
            return max((each.step for each in later if tier.catalog.was_committed(each)), default=0)

        try:
            step = self._ranks.decide(lambda: furthest() if tier.leads else 0, lambda s: s[0])
        except Exception:
            return
        if step:
            self._log.add(
                Finding(
                    code="not_resumed",
                    message=f"Step {name.step} was saved with no restore, though "
                    f"{tier.location.url} holds step {step}. A restore now takes the new one. "
                    f"To go back, restore from the older folder before the run passes step {step}.",
                )
            )


def _one_step(steps: list[int]) -> int:
    if len(set(steps)) > 1:
        raise InputError(
            f"The ranks are saving different steps, from {min(steps)} to {max(steps)}. "
            "Decide when to save by the step, and not by each rank's clock."
        )
    return steps[0]


def _not_saved(step: int, error: BaseException) -> SaveError:
    return SaveError(
        f"Step {step} was not saved: {explained(error)}. Earlier checkpoints are as they were."
    )
