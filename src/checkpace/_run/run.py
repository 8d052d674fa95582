"""A training loop that resumes, saves on time, and stops on a notice."""

import math
import os
import time
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from datetime import timedelta
from itertools import count
from types import TracebackType
from typing import Any, Literal, Self, Unpack

import msgspec
import torch

from checkpace._checkpoints.lineage import OtherRun, SettingsFrom
from checkpace._checkpoints.order import read_step
from checkpace._core import units
from checkpace._core.digests import Piece, digest_pieces, tensor_memory
from checkpace._core.errors import InputError, RestoreError, quote
from checkpace._core.findings import Finding
from checkpace._core.locations import location_text
from checkpace._pacing.attempt import Attempt
from checkpace._pacing.process_state import ProcessState, batch_digest
from checkpace._pacing.settings import TorchOptions, read_retention, read_settings
from checkpace._pacing.workers import protect
from checkpace._run.resumable_loader import ResumableLoader, get_rng_states, set_rng_states
from checkpace._store.names import RUN_FOLDER
from checkpace._store.settings import data_settings
from checkpace._store.state import tensors
from checkpace._store.state.capture import Capture, check_state
from checkpace._store.state.matching import RUN, read_skip
from checkpace._store.store import Store

_FORMAT = "checkpace 1"
"""The ledger's name for the way that tensors are written. A new one discards the measured costs."""


class Run:
    """Restores `state` from `location`, and then saves it there as its loop runs.

    It takes a Pacer's arguments, of which one of `plan`, `mtbf` and `every` is needed. `keep`,
    `keep_every`, `local`, `retry_for`, `timeout` and `settings_from` are the Store's, and `skip` is
    its restore's. With no `keep`, it keeps the plan's, or else the last 2 and a few older ones.
    After a notice's save it exits with status 75, unless `exit_on_notice` is false.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        state: MutableMapping[str, Any],
        *,
        keep: int | None = None,
        keep_every: str | timedelta | None = None,
        local: str | os.PathLike[str] | None = None,
        skip: str | Iterable[str] | None = (),
        exit_on_notice: bool = True,
        retry_for: units.Duration = "60s",
        timeout: units.Duration = "30m",
        settings_from: SettingsFrom | None = None,
        **options: Unpack[TorchOptions],
    ) -> None:
        check_state(state)
        if options.get("reduce"):
            raise InputError("A Run's ranks agree over torch.distributed. Leave reduce out.")
        root = location_text(location).rstrip("/")
        options.setdefault("ledger", f"{root}/ledger")
        settings = read_settings(options)
        self._most_steps, self._signals = _most_steps(), settings.signals
        self._state, self._exit_on_notice = state, exit_on_notice
        self._loader: ResumableLoader | None = None
        self._looping = False
        retention = read_retention(settings, keep, keep_every)
        self._store = Store(
            f"{root}/{RUN_FOLDER}",
            local=local,
            distributed=settings.distributed,
            storage_options=options.get("storage_options"),
            retry_for=retry_for,
            timeout=timeout,
            settings_from=settings_from,
        )
        self._store._retain(retention)
        # The attempt begins before the restore, so that a notice during a long one is not fatal.
        self._attempt = Attempt(settings, _FORMAT, retried=True)
        self._store._log.also = self._attempt.log.also
        try:
            self._restore(skip)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    @property
    def step(self) -> int:
        """The last step that was finished, here or before the restore."""
        return self._step

    @property
    def epoch(self) -> int:
        """The pass over the loader that `batches` is in, from 0."""
        return self._loader.epoch if self._loader else 0

    @property
    def should_stop(self) -> bool:
        """Whether a notice has been agreed."""
        return self._attempt.decider.should_stop

    @property
    def findings(self) -> list[Finding]:
        """The findings so far, of the Store and of the Pacer."""
        return [*self._store.findings, *self._attempt.log.all]

    def steps(self, steps: int) -> Iterator[int]:
        """Count from the restored step + 1 up to `steps`, for a loop that fetches its own data."""
        last = self._start_loop(read_step(steps))
        self._note_digests("restore")
        return (step for step, _ in self._loop(last, lambda: [None]))

    def batches(
        self,
        loader: Iterable[Any],
        *,
        steps: int | None = None,
        epochs: int | None = None,
        accumulate: int | None = None,
    ) -> Iterator[tuple[int, Any]]:
        """Yield each step with its batch, until `steps` or `epochs` are done (by default, 1 epoch).

        With `accumulate=N`, each step gets a list of N batches, and is one optimizer update.
        """
        if epochs is not None:
            epochs = units.count(epochs, "epochs")
        elif steps is None:
            epochs = 1
        per_step = 1 if accumulate is None else units.count(accumulate, "accumulate")
        last = self._start_loop(math.inf if steps is None else read_step(steps))
        ranks, lineage = self._store._ranks, self._store._continuity.lineage
        ranks.run_on_rank_0(lambda: lineage.ask(data_settings(loader, ranks.size)))
        protect(loader, signals=self._signals)
        self._loader = resumable = ResumableLoader(loader, epochs, ranks.size)
        if self._position and self._step < last:
            rng_states = get_rng_states()
            resumable.resume(self._position)
            set_rng_states(rng_states)
        self._note_digests("restore")
        pairs = self._loop(last, lambda: resumable.take(per_step))
        return ((step, group if accumulate else group[0]) for step, group in pairs)

    def record(self, **metrics: Any) -> None:
        """Give values for the ledger, such as `loss`. A tensor is read only when it is written."""
        self._attempt.record(metrics)

    def close(self) -> None:
        """Wait for the save in flight. It makes no new one."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        # A state that does not fit the checkpoint is another run's as well.
        mismatch = isinstance(error, RestoreError) and isinstance(error.__cause__, InputError)
        is_another_run = isinstance(error, OtherRun) or mismatch
        try:
            if error and is_another_run and self._attempt.is_untried:
                self._attempt.withdraw(error)
            else:
                self._attempt.close(error)
        finally:
            self._store.__exit__(kind, error, None)

    def _restore(self, skip: str | Iterable[str] | None) -> None:
        """Restore the user's state and the place in the data, if there is a checkpoint."""
        began = time.perf_counter()
        skip = read_skip(skip)
        # The ChainMap keeps our part out of the user's mapping. Every value that the restore
        # replaces lands in its first map, and is moved over from there.
        replaced = {RUN: None}
        step = self._store.restore(ChainMap(replaced, self._state), skip=skip)
        self._position: dict[str, Any] | None = replaced.pop(RUN)
        self._state.update(replaced)
        self._step = self._saved_step = step or 0
        self._resumed = step is not None
        self._restored_rng = get_rng_states() if self._resumed and "rng" not in skip else {}
        self._attempt.restored(step, time.perf_counter() - began)

    def _start_loop(self, steps: float) -> float:
        """Get ready for the first step, and return the last one to take."""
        if self._looping:
            raise InputError(
                "A Run has one loop, which is what it resumes. For several epochs, pass epochs=N "
                "or the total number of steps."
            )
        self._looping = True
        # Whatever was built since the restore has drawn numbers that a fresh run drew earlier.
        set_rng_states(self._restored_rng)
        self._attempt.decider.begin(self._step)
        return min(steps, self._most_steps)

    def _loop(self, last: float, fetch: Callable[[], list[Any]]) -> Iterator[tuple[int, list[Any]]]:
        """Yield each step with the batches that `fetch` gives, and save and stop between steps."""
        decider, first = self._attempt.decider, self._step + 1
        for step in count(first):
            group = fetch() if step <= last else []
            if not group:
                break
            if step == first:
                if decider.has_standing_notice(self._step):
                    self._stop()
                    return
                # The claim shuts out any older job. It comes this late so that a launch which is
                # refused, or has nothing to do, harms none.
                self._store._claim()
            self._note_batch(group, first=step == first)
            yield step, group
            # A break or an error in the body never gets here, so a half-done step is never saved.
            self._step = step
            if decider.should_save(step):
                self._save()
            if decider.should_stop and step < last:
                self._stop()
                return
        self._finish()

    def _finish(self) -> None:
        """Make the last step durable, at the end of the loop."""
        saves = self._attempt.saves
        if self._saved_step == self._step:
            # If that periodic save fails, the last save is still to be made.
            saves.settle()
        if (saves.durable_step or 0) != self._step:
            self._save()
        saves.wait()
        self._attempt.finished = True

    def _save(self) -> None:
        self._note_digests("save")
        with self._attempt.saving(self._step) as save:
            self._attempt.saves.settle()
            position = self._loader.position() if self._loader else None
            save.durable_when(self._store.save(self._step, {**self._state, RUN: position}))
        self._saved_step = self._step

    def _stop(self) -> None:
        """Wait for a notice's save, and exit unless the user has turned that off."""
        if self._exit_on_notice:
            self._attempt.exit_to_restart()
        self._attempt.saves.wait()

    def _note_digests(self, at: Literal["save", "restore"]) -> None:
        """In a drill, record digests of the state, and of what the process holds beside it."""

        def parts(process: ProcessState) -> dict[str, str]:
            position = (self._loader.epoch, self._loader.taken) if self._loader else None
            given = _part_digests(self._state, position)
            return given | process.digests(self._state.values(), rng=False)

        if at == "save" or self._resumed:
            self._attempt.note_digests(self._step, at, parts)

    def _note_batch(self, group: list[Any], *, first: bool) -> None:
        """In a drill, record the batch after a save, which should also follow its restore."""
        if self._loader and self._step and self._step == self._saved_step:
            self._attempt.note_digests(
                self._step, "restore" if first else "save", lambda _: batch_digest(group)
            )


def _part_digests(state: Mapping[str, Any], data_position: object) -> dict[str, str]:
    """Hash each part of the state as a save would capture it on this rank."""
    with torch.no_grad():
        capture = Capture(state)
    nodes = capture.state | {"checkpace.rng": capture.rng, "checkpace.data": data_position}

    def pieces(part: str) -> Iterator[Piece]:
        yield msgspec.json.encode(nodes[part])
        for key, tensor in capture.tensors.items():
            if capture.parts[key] == part:
                yield from tensor_memory(tensors.bits(tensors.local(tensor)))

    return {part: digest_pieces(pieces(part)) for part in nodes}


def _most_steps() -> float:
    """Read the step at which the environment ends the loop early, as a drill does."""
    text = os.environ.get("CHECKPACE_MAX_STEPS", "").strip()
    if text and not text.isdecimal():
        raise InputError(f"CHECKPACE_MAX_STEPS is {quote(text)}. Give a whole number, or unset it.")
    return int(text) if text else math.inf
