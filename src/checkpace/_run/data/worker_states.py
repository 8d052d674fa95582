"""Carry the random state of a loader's workers over a restart.

A worker is seeded as it starts. So loading an epoch again repeats its augmentation, unless the
worker had lived through earlier epochs, or the loader jumps to its place by a state_dict. For those
two cases each worker posts its state in shared memory, and can be started from one.

PyTorch has no hook for the start of an epoch in a worker. So inside the worker, and only there,
the function that makes each epoch's fetcher is wrapped.
"""

import json
import multiprocessing
import struct
import time
from collections.abc import Callable
from typing import Any

import msgspec
import torch.utils.data

from checkpace._pacing.workers import unwrap
from checkpace._run.data.own_state import Attributes, OwnState
from checkpace._run.data.random_states import Encoded, get_rng_states, set_rng_states

_SLOT_BYTES = 128 * 1024
_HEADER = struct.Struct("qqq")
"""A slot begins with its pass over the data, its count of batches, and its length."""
_AT_START = -1
_WAIT_S = 10


class WorkerState(msgspec.Struct):
    """What one worker's next batch depends on, apart from its indices."""

    process: Encoded
    own: OwnState


class WorkerStates:
    """A `worker_init_fn` that calls the user's own, and then follows its worker's state."""

    def __init__(self, loader: Any, order_bytes: int, *, every_batch: bool) -> None:
        self.keeps_first_start = False
        """Whether one pass may go through the loader several times, as a wrapper's can."""
        self.wrapped: Callable[[int], object] | None = loader.worker_init_fn
        self._workers: int = loader.num_workers
        # A worker runs ahead of the loop by its prefetched batches.
        self._ring = loader.prefetch_factor + 4 if every_batch else 1
        self._slot_bytes = _SLOT_BYTES + order_bytes
        size = self._workers * (1 + self._ring) * self._slot_bytes
        self._memory = multiprocessing.RawArray("B", size)
        self._pass = multiprocessing.RawValue("q", 0)
        self.start_from([])

    @classmethod
    def install(cls, loader: Any, order_bytes: int, *, every_batch: bool) -> "WorkerStates":
        """Follow the workers that this loader starts from now on."""
        inner = unwrap(loader)
        inner.worker_init_fn = states = cls(inner, order_bytes, every_batch=every_batch)
        return states

    def __deepcopy__(self, _: object) -> Any:
        # A copy of the loader has workers of its own, which must not post here.
        return self.wrapped

    def start_from(self, states: list[WorkerState], *, taken: int = 0, after: int = 0) -> None:
        """Give states to the workers that start next.

        They hold once the job has `taken` batches of an epoch. `after` passes are to be ignored.
        """
        self._given = states if len(states) == self._workers else []
        self._given_taken, self._given_after = taken, after

    def begin_pass(self) -> None:
        """Tell the coming pass's posts from those of the last."""
        self._pass.value += 1

    def at_start(self, wait_s: float = _WAIT_S) -> list[WorkerState]:
        """Read the state with which each worker began this pass."""
        return self._read_all(lambda _: _AT_START, time.monotonic() + wait_s)

    def after(self, taken: int) -> list[WorkerState]:
        """Read each worker's state as it was when its part of `taken` batches had been made."""
        return self._read_all(lambda worker: self._share(worker, taken), 0)

    def at_end(self, asked_for: int = 0) -> list[WorkerState]:
        """Read the state with which each worker ended this pass.

        If the pass was left early, the workers still make all the batches that were `asked_for`.
        """
        deadline = time.monotonic() + _WAIT_S
        while True:
            found = [self._batches_made(worker) for worker in range(self._workers)]
            if not asked_for or sum(found) >= asked_for or time.monotonic() > deadline:
                return self._read_all(found.__getitem__, 0)
            time.sleep(0.002)

    def _batches_made(self, worker: int) -> int:
        headers = [self._header(worker, count) for count in range(self._ring)]
        counts = [count for in_pass, count, _ in headers if in_pass == self._pass.value]
        return max(counts, default=_AT_START)

    def latest(self) -> list[WorkerState]:
        """Read each worker's last post, of whichever pass. It serves a ring of one slot."""
        states = []
        for worker in range(self._workers):
            start = self._offset(worker, 0) + _HEADER.size
            length = self._header(worker, 0)[2]
            if not length:
                return []
            post = bytes(memoryview(self._memory)[start : start + length])
            states.append(msgspec.convert(json.loads(post), WorkerState))
        return states

    def _share(self, worker: int, taken: int) -> int:
        """Count one worker's batches among the first `taken`. The workers take turns."""
        return len(range(worker, taken, self._workers))

    def _offset(self, worker: int, count: int) -> int:
        slot = 0 if count == _AT_START else 1 + count % self._ring
        return (worker * (1 + self._ring) + slot) * self._slot_bytes

    def _header(self, worker: int, count: int) -> tuple[int, ...]:
        return _HEADER.unpack_from(self._memory, self._offset(worker, count))

    def _read_all(self, count_of: Callable[[int], int], deadline: float) -> list[WorkerState]:
        """Read one post of every worker, or none if any is missing."""
        states = []
        for worker in range(self._workers):
            count = count_of(worker)
            while (post := self._read(worker, count)) is None:
                if time.monotonic() > deadline:
                    return []
                time.sleep(0.002)
            states.append(msgspec.convert(json.loads(post), WorkerState))
        return states

    def _read(self, worker: int, count: int) -> bytes | None:
        header = self._header(worker, count)
        if header[:2] != (self._pass.value, count):
            return None
        start = self._offset(worker, count) + _HEADER.size
        post = bytes(memoryview(self._memory)[start : start + header[2]])
        # The worker may have begun to write over it meanwhile.
        return post if self._header(worker, count) == header else None

    # The rest runs in a worker.

    def __call__(self, worker: int) -> None:
        if self.wrapped:
            self.wrapped(worker)
        kinds: Any = torch.utils.data._DatasetKind
        create_fetcher = kinds.create_fetcher
        self._attributes: Attributes | None = None
        self._passes_begun = 0
        self._waiting: WorkerState | None = None

        def create_followed_fetcher(kind: Any, dataset: Any, batched: Any, *rest: Any) -> Any:
            if self._attributes is None:
                self._attributes = Attributes([dataset, rest[0]])
            return self._follow(worker, lambda: create_fetcher(kind, dataset, batched, *rest))

        kinds.create_fetcher = staticmethod(create_followed_fetcher)

    def _follow(self, worker: int, create_fetcher: Callable[[], Any]) -> Any:
        """Make an epoch's fetcher, which posts this worker's state as it goes."""
        attributes, in_pass = self._attributes, self._pass.value
        assert attributes
        # If the resumed epoch had no batch left for this worker, its state is still waiting.
        self._take_waiting()
        count = 0
        if self._given and self._passes_begun == self._given_after:
            self._waiting, count = self._given[worker], self._share(worker, self._given_taken)
            if not self._given_taken:
                self._take_waiting()
        self._passes_begun += 1

        def post(count: int, own: OwnState) -> None:
            self._post(worker, in_pass, count, self._waiting or WorkerState(get_rng_states(), own))

        if not self.keeps_first_start or self._header(worker, _AT_START)[:2] != (
            in_pass,
            _AT_START,
        ):
            post(_AT_START, attributes.read())
        fetcher = create_fetcher()
        fetch = fetcher.fetch
        post(count, attributes.generators())

        def followed_fetch(indices: Any) -> Any:
            nonlocal count
            # In mid-epoch the dataset first loads its own state, which may draw numbers.
            self._take_waiting()
            count += 1
            try:
                batch = fetch(indices)
            except StopIteration:
                post(count, attributes.read())
                raise
            post(count, attributes.generators())
            return batch

        fetcher.fetch = followed_fetch
        return fetcher

    def _take_waiting(self) -> None:
        if self._waiting and self._attributes:
            set_rng_states(self._waiting.process)
            self._attributes.write(self._waiting.own, all_numbers=True)
        self._waiting = None

    def _post(self, worker: int, in_pass: int, count: int, state: WorkerState) -> None:
        post = json.dumps(msgspec.to_builtins(state)).encode()
        offset = self._offset(worker, count)
        _HEADER.pack_into(self._memory, offset, 0, 0, 0)
        if _HEADER.size + len(post) <= self._slot_bytes:
            start = offset + _HEADER.size
            memoryview(self._memory).cast("B")[start : start + len(post)] = post
            _HEADER.pack_into(self._memory, offset, in_pass, count, len(post))
