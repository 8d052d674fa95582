"""Open passes over a loader: a new epoch's, or one that begins at a bookmark."""

import copy
import multiprocessing
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch.utils.data import DataLoader

from checkpace._pacing import workers
from checkpace._pacing.process_state import instances_of
from checkpace._run.data import loaders
from checkpace._run.data.own_state import Attributes, OwnState
from checkpace._run.data.position import Bookmark, EarlierEpoch
from checkpace._run.data.random_states import get_rng_states, leaving_rng_alone, set_rng_states
from checkpace._run.data.worker_states import WorkerState, WorkerStates
from checkpace._store.state.holders import is_stateful

END: Any = object()
"""What `next` is told to give when a pass has ended."""
_INNER_WAIT_S = 1


class Passes:
    """A loader, with the state that its objects and its workers keep."""

    def __init__(self, loader: Any, world_size: int) -> None:
        self.loader, self._world_size = loader, world_size
        self.attributes = Attributes(loader)
        self.global_batch_size = loaders.global_batch_size(loader, world_size)
        self.has_persistent_workers = loaders.has_persistent_workers(loader)
        self._workers: WorkerStates | None = None
        self._jumps = loaders.has_state(loader) and loaders.worker_count(loader) > 0
        self._state_to_undo: tuple[Any, Any] | None = None
        self.early_start: Bookmark | None = None
        """The point from which persistent workers were started, if that was before any epoch."""
        if self._jumps or self.has_persistent_workers:
            dataset = workers.unwrap(loader).dataset
            order_bytes = 0 if loaders.is_indexed(loader) else Attributes(dataset).order_bytes
            self._workers = WorkerStates.install(loader, order_bytes, every_batch=self._jumps)
            self.early_start = restart_workers(loader)
        # Accelerate has torchdata make the first epoch's iterator as the loader is built.
        inner = workers.unwrap(loader)
        self._made_in_advance = inner.state_dict() if _has_unused_iterator(inner) else None
        self._inner = {
            path: (wrapped, _follow_inner_workers(wrapped))
            for path, wrapped in self.attributes.inner_loaders.items()
            if not isinstance(inner, DataLoader)
            and wrapped is workers.unwrap(wrapped)
            and loaders.has_persistent_workers(wrapped)
        }

    def open(self, skipped_samples: int = 0, start: Bookmark | None = None) -> Iterator[Any]:
        """Begin a pass from the present state. `start` is given if it has been begun before."""
        if self._workers:
            self._workers.begin_pass()
        for _, states in self._inner.values():
            states.begin_pass()
        with loaders.skipping(self.loader, skipped_samples, self._world_size):
            with workers.starting(self.loader):
                batches = iter(self.loader)
            if start and start.set_late:
                self.attributes.write(OwnState(numbers=start.set_late), all_numbers=True)
            # Accelerate's loader opens its sampler only for the first batch.
            ahead = [next(batches, END)] if skipped_samples else []
        return _by_next_alone(ahead, batches)

    def open_at_start(
        self,
        start: Bookmark,
        first_epoch: Bookmark | None,
        *,
        skipped_samples: int = 0,
        all_numbers: bool = False,
    ) -> Iterator[Any]:
        """Begin an epoch again. `first_epoch` is given unless this is the first."""
        self.prepare(start, first_epoch, all_numbers=all_numbers)
        set_rng_states(start.process)
        with loaders.shuffling_with(self.loader, start.shuffler if skipped_samples else None):
            return self.open(skipped_samples, start)

    def prepare(
        self, start: Bookmark, first_epoch: Bookmark | None, *, all_numbers: bool = False
    ) -> None:
        """Put the loader and its workers as they were between two epochs."""
        self._undo()
        if self._workers:
            self._workers.start_from(start.workers, after=1)
        if first_epoch and self.has_persistent_workers:
            # Persistent workers draw a seed when they first start, and none in later epochs.
            self.attributes.write(first_epoch.own)
            set_rng_states(first_epoch.process)
            with workers.starting(self.loader):
                iter(workers.unwrap(self.loader))
            self.attributes.reset()
        elif self._made_in_advance and not first_epoch:
            inner = workers.unwrap(self.loader)
            inner.load_state_dict(copy.deepcopy(self._made_in_advance))
            inner.state_dict()
        for path, (wrapped, states) in self._inner.items():
            loaders.drop_iterator(wrapped)
            states.start_from(start.inner_workers.get(path, []), after=1)
            if path in start.inner_workers:
                with leaving_rng_alone(), workers.starting(wrapped):
                    iter(wrapped)
                states.at_start()
                self.attributes.reset()
        self.attributes.write(start.own, all_numbers=all_numbers)

    def load_again(self, epochs: list[EarlierEpoch]) -> None:
        """Load and drop whole epochs, which is the only way to move an iterator that spans them."""
        for epoch in epochs:
            self.attributes.write(epoch.start.own)
            set_rng_states(epoch.start.process)
            batches = self.open(start=epoch.start)
            for number in range(epoch.fetches):
                set_rng_states(epoch.before_batch.get(number, {}))
                next(batches, END)

    def running_inner_workers(self) -> dict[str, list[WorkerState]]:
        """Name the wrapped loaders whose workers are running. Their states are read later."""
        return {path: [] for path, (inner, _) in self._inner.items() if inner._iterator is not None}

    def read_inner_workers(self, bookmark: Bookmark, *, in_epoch: bool) -> None:
        """Fill in the states with which those workers began this pass, or will begin the next."""
        for path, known in bookmark.inner_workers.items():
            if not known and path in self._inner:
                states = self._inner[path][1]
                # A wrapper may not have come to this loader yet.
                began = states.at_start(_INNER_WAIT_S) if in_epoch else []
                bookmark.inner_workers[path] = began or states.latest()

    def open_at(self, bookmark: Bookmark, state: Any, start: Bookmark | None) -> Iterator[Any]:
        """Begin a pass in mid-epoch, from the loader's state_dict at a bookmark."""
        self._undo()
        inner = workers.unwrap(self.loader)
        holder = getattr(inner, "dataset", inner)
        if self._state_to_undo is None and is_stateful(holder):
            with suppress(Exception):
                self._state_to_undo = (holder, copy.deepcopy(holder.state_dict()))
        if start:
            # Workers that start now draw the seeds that the epoch's first ones did.
            self.attributes.write(start.own)
            set_rng_states(start.process)
        if self._workers:
            # torchdata reads a stream that has no state_dict from its start.
            jumps = loaders.is_indexed(inner) or is_stateful(holder)
            self._workers.start_from(bookmark.workers if jumps else [], taken=bookmark.taken)
        self.loader.load_state_dict(copy.deepcopy(state))
        batches = self.open(start=start)
        self.attributes.write(bookmark.own)
        return batches

    def forget_given_states(self) -> None:
        """Let workers that start from now on be seeded as usual."""
        if self._workers:
            self._workers.start_from([])

    def workers_at_start(self) -> list[WorkerState]:
        return self._workers.at_start() if self._workers and self.has_persistent_workers else []

    def workers_at_end(self) -> list[WorkerState]:
        if not (self._workers and self.has_persistent_workers):
            return []
        iterator = getattr(workers.unwrap(self.loader), "_iterator", None)
        # A stream's worker may have ended, and would never make what it was asked for.
        outstanding: int = getattr(iterator, "_tasks_outstanding", 0)
        is_cut_short = loaders.is_indexed(self.loader) and outstanding > 0
        return self._workers.at_end(getattr(iterator, "_send_idx", 0) if is_cut_short else 0)

    def workers_after(self, taken: int) -> list[WorkerState]:
        return self._workers.after(taken) if self._workers and self._jumps else []

    def _undo(self) -> None:
        """Take back what an earlier try has done to the loader."""
        loaders.drop_iterator(self.loader)
        self.attributes.reset()
        if self._state_to_undo:
            holder, state = self._state_to_undo
            holder.load_state_dict(copy.deepcopy(state))


def _follow_inner_workers(loader: Any) -> WorkerStates:
    states = WorkerStates.install(loader, 0, every_batch=False)
    states.keeps_first_start = True
    if restart_workers(loader):
        states.at_start()
    return states


def restart_workers(loader: Any) -> Bookmark | None:
    """Replace workers that are already running, so that the new ones are shielded and followed.

    If the new ones have been started, return the point that they started from.
    """
    inner = workers.unwrap(loader)
    if getattr(inner, "_iterator", None) is None:
        return None
    was_used = not _has_unused_iterator(inner)
    loaders.drop_iterator(inner)
    if not (loaders.has_persistent_workers(inner) and was_used):
        return None
    # Starting them draws a seed, which the next epoch would not have drawn.
    attributes = Attributes(loader)
    start = Bookmark(0, get_rng_states(), attributes.read())
    with workers.starting(inner):
        iter(inner)
    set_rng_states(start.process)
    attributes.reset()
    attributes.write(start.own)
    return start


def _has_unused_iterator(loader: Any) -> bool:
    return getattr(loader, "_initial_iter_for_state_dict", False)


def restart_early_workers() -> None:
    """Restart the persistent workers that any loader started before there was a shield for them."""
    if not multiprocessing.active_children():
        return
    for loader in instances_of(lambda kind: issubclass(kind, DataLoader)):
        if vars(loader).get("persistent_workers") and "_dataloader" not in vars(loader):
            restart_workers(loader)


def _by_next_alone(ahead: list[Any], batches: Iterator[Any]) -> Iterator[Any]:
    """Pass batches on without calling `iter`, on which some loaders' iterators start again."""
    batch = ahead.pop() if ahead else next(batches, END)
    while batch is not END:
        yield batch
        batch = next(batches, END)
