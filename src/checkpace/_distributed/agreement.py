"""Find the maxima of a few numbers over all ranks, without making training wait for them."""

import itertools
import json
import sys
import threading
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from functools import partial
from typing import Any, Protocol

from checkpace._core.errors import InputError
from checkpace._distributed import environment, gloo
from checkpace._distributed.tree import FAN_OUT, Tree

Reduce = Callable[[list[float]], Sequence[float] | Future[Sequence[float]]]
Pending = Callable[[], Sequence[float]]
"""A function that waits for the maxima, and returns them."""

_TIMEOUT = timedelta(hours=2)
"""A rank may evaluate for long while the others wait. The launcher sees one that has died."""
_CLOSING_S = 5


class Agreement(Protocol):
    """One way for the ranks to exchange numbers. One exchange is under way at a time."""

    rank: int

    @property
    def size(self) -> int | None:
        """The number of ranks, if it is known."""

    def start(self, values: list[float]) -> Pending:
        """Begin an exchange. Every rank calls this, with as many values."""

    def close(self) -> None:
        """Stop, without hanging on a rank that has left."""


def connect(reduce: Reduce | None, rank: int | None) -> Agreement | None:
    """Join the other ranks, or return None for a process that is alone.

    It asks only a framework that the program has already loaded.
    """
    if reduce:
        return _UserAgreement(reduce, rank)
    if size := gloo.world_size():
        return over_gloo(gloo.meet(_TIMEOUT.total_seconds())) if size > 1 else None
    jax: Any = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if jax and jax.client:
        return _JaxAgreement(jax) if jax.num_processes > 1 else None
    environment.refuse_lone_rank("Start torch.distributed or jax.distributed first, give reduce")
    return None


def over_gloo(meeting: gloo.Meeting) -> Agreement:
    """Join the ranks of a PyTorch job."""
    # gloo's own all-reduce needs no Python thread, but it goes round a ring of all the ranks.
    if meeting.size <= FAN_OUT + 1:
        return _RingAgreement(meeting)
    return _TreeAgreement(meeting)


class _UserAgreement:
    """Agrees through the user's `reduce` function."""

    def __init__(self, reduce: Reduce, rank: int | None) -> None:
        if rank is None:
            rank = environment.any_launchers_rank()
        if rank is None:
            raise InputError("With reduce, give rank too: rank 0 keeps the time and the ledger.")
        self.rank, self.size = rank, environment.any_launchers_world_size()
        self._reduce = reduce

    def start(self, values: list[float]) -> Pending:
        # It runs on the caller's thread, to keep its place among training's collectives.
        result: Any = self._reduce(values)

        def read() -> Sequence[float]:
            maxima = result.result() if hasattr(result, "result") else result
            return [float(maximum) for maximum in maxima]

        return read

    def close(self) -> None:
        return None


class _RingAgreement:
    """Agrees through an all-reduce in one gloo group, which suits a few ranks."""

    def __init__(self, meeting: gloo.Meeting) -> None:
        self._torch = sys.modules["torch"]
        self._group = meeting.group("all", range(meeting.size)).backend
        self.rank, self.size = meeting.rank, meeting.size
        self._maximum = self._torch.distributed.AllreduceOptions()
        self._maximum.reduceOp = self._torch.distributed.ReduceOp.MAX
        self._work: Any = None

    def start(self, values: list[float]) -> Pending:
        # The tensor shares the array's memory, so the maxima arrive in the array.
        numbers = array("d", values)
        tensor = self._torch.frombuffer(numbers, dtype=self._torch.float64)
        self._work = work = self._group.allreduce([tensor], self._maximum)

        def read() -> Sequence[float]:
            work.wait()
            return numbers

        return read

    def close(self) -> None:
        try:
            if self._work:
                self._work.wait(timedelta(seconds=_CLOSING_S))
        except RuntimeError:
            # Another rank has left the loop early, so this exchange will never end.
            gloo.abandon(self._group)
        self._group = self._work = None


class _TreeAgreement:
    """Agrees by passing maxima up a tree of the ranks, and the result down, on a thread."""

    def __init__(self, meeting: gloo.Meeting) -> None:
        self.rank, self.size = meeting.rank, meeting.size
        self._tree: Tree | None = Tree(meeting)
        self._thread: threading.Thread | None = None

    def start(self, values: list[float]) -> Pending:
        assert self._tree
        self._thread, pending = _on_a_thread(partial(self._reduce, self._tree, values))
        return pending

    def close(self) -> None:
        if self._thread:
            self._thread.join(_CLOSING_S)
        if self._tree and self._thread and self._thread.is_alive():
            # Another rank has left the loop early. A thread that woke from gloo while Python was
            # exiting would abort the process, so it is woken now.
            self._tree.hang_up()
            self._thread.join(_CLOSING_S)
        # This closes the connections, which tells any rank that goes on to vote again.
        self._tree = None

    @staticmethod
    def _reduce(tree: Tree, values: list[float]) -> Sequence[float]:
        try:
            rows = [values, *(array("d", data) for data in tree.receive_from_children())]
            maxima = array("d", [max(column) for column in zip(*rows, strict=True)])
            if tree.rank != 0:
                tree.send_up(maxima.tobytes())
                maxima = array("d", tree.receive_from_parent())
            tree.send_down([maxima.tobytes()] * len(tree.branches))
        except RuntimeError:
            # The ranks beyond this one would otherwise wait for it until their time is up.
            tree.hang_up()
            raise
        return maxima


class _JaxAgreement:
    """Agrees through the key-value store of JAX's coordinator, which leaves the devices alone."""

    _made = itertools.count()

    def __init__(self, state: Any) -> None:
        self.rank, self.size = state.process_id, state.num_processes
        self._client = state.client
        self._prefix = f"checkpace/{next(self._made)}"
        self._rounds = itertools.count()
        self._thread: threading.Thread | None = None

    def start(self, values: list[float]) -> Pending:
        number = next(self._rounds)
        self._thread, pending = _on_a_thread(lambda: self._reduce(number, values))
        return pending

    def close(self) -> None:
        if self._thread:
            self._thread.join(_CLOSING_S)

    def _reduce(self, number: int, values: list[float]) -> list[float]:
        """Hold exchange `number`: rank 0 reads every rank's values, and posts their maxima."""
        folder = f"{self._prefix}/{number}"
        if self.rank != 0:
            self._client.key_value_set(f"{folder}/{self.rank}", json.dumps(values))
            return self._get(f"{folder}/maxima")
        rows = [values, *(self._get(f"{folder}/{rank}") for rank in range(1, self.size))]
        maxima = [max(column) for column in zip(*rows, strict=True)]
        self._client.key_value_set(f"{folder}/maxima", json.dumps(maxima))
        # Every rank has begun this round, and so has read the last.
        self._client.key_value_delete(f"{self._prefix}/{number - 1}/")
        return maxima

    def _get(self, key: str) -> list[float]:
        timeout_ms = _TIMEOUT // timedelta(milliseconds=1)
        return list(json.loads(self._client.blocking_key_value_get(key, timeout_ms)))


def _on_a_thread(exchange: Callable[[], Sequence[float]]) -> tuple[threading.Thread, Pending]:
    """Begin an exchange on a thread that cannot keep the process alive."""
    result: Future[Sequence[float]] = Future()

    def run() -> None:
        try:
            result.set_result(exchange())
        except Exception as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, name="checkpace-agreement", daemon=True)
    thread.start()
    return thread, result.result
