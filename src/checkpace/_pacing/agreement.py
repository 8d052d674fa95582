"""The maxima of a few numbers over all ranks: begun on one step, and read on the next."""

import ctypes
import itertools
import json
import os
import sys
import threading
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, Protocol

from checkpace._core import gloo
from checkpace._core.errors import InputError

Reduce = Callable[[list[float]], Sequence[float] | Future[Sequence[float]]]
Pending = Callable[[], Sequence[float]]

_TIMEOUT = timedelta(hours=2)
"""A rank may evaluate for long while the others wait. The launcher sees one that has died."""
_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_SIZE_VARIABLES = ("WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


class Agreement(Protocol):
    rank: int
    size: int | None

    def start(self, values: list[float]) -> Pending: ...

    def close(self) -> None: ...


def connect(reduce: Reduce | None, rank: int | None) -> Agreement | None:
    """None for a process that is alone. Only a framework that is already loaded is asked."""
    if reduce:
        return _Supplied(reduce, rank)
    if size := gloo.world_size():
        return _Torch() if size > 1 else None
    jax: Any = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if jax and jax.client:
        return _Jax(jax) if jax.num_processes > 1 else None
    gloo.refuse_lone_rank("Start torch.distributed or jax.distributed first, give reduce")
    return None


def _number_in(variables: Sequence[str]) -> int | None:
    texts = (os.environ.get(name, "") for name in variables)
    return next((int(text) for text in texts if text.isdecimal()), None)


class _Supplied:
    def __init__(self, reduce: Reduce, rank: int | None) -> None:
        rank = _number_in(_RANK_VARIABLES) if rank is None else rank
        if rank is None:
            raise InputError("With reduce, give rank too: rank 0 keeps the time and the ledger.")
        self.rank, self.size, self._reduce = rank, _number_in(_SIZE_VARIABLES), reduce

    def start(self, values: list[float]) -> Pending:
        # On the caller's thread, so that it keeps its place among training's collectives.
        result: Any = self._reduce(values)

        def read() -> Sequence[float]:
            return [float(each) for each in getattr(result, "result", lambda: result)()]

        return read

    def close(self) -> None:
        return None


class _Torch:
    def __init__(self) -> None:
        self._group, self._torch = gloo.new_group(_TIMEOUT.total_seconds()), sys.modules["torch"]
        self.rank, self.size = self._group.rank(), self._group.size()
        self._maximum = self._torch.distributed.AllreduceOptions()
        self._maximum.reduceOp = self._torch.distributed.ReduceOp.MAX
        self._work: Any = None

    def start(self, values: list[float]) -> Pending:
        tensor = self._torch.frombuffer(numbers := array("d", values), dtype=self._torch.float64)
        self._work = work = self._group.allreduce([tensor], self._maximum)
        return lambda: work.wait() and numbers

    def close(self) -> None:
        try:
            if self._work:
                self._work.wait(timedelta(seconds=5))
        except RuntimeError:
            # A rank has left the loop early. Freeing the group, even at exit, would wait for it.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._group))
        self._group = self._work = None


class _Jax:
    """Through the key-value store of JAX's coordinator, which leaves the devices alone."""

    _made = itertools.count()

    def __init__(self, state: Any) -> None:
        self.rank, self.size = state.process_id, state.num_processes
        self._client = state.client
        self._prefix = f"checkpace/{next(self._made)}"
        self._rounds = itertools.count()
        self._thread: threading.Thread | None = None

    def start(self, values: list[float]) -> Pending:
        result: Future[Sequence[float]] = Future()
        number = next(self._rounds)

        def run() -> None:
            try:
                result.set_result(self._reduce(number, values))
            except Exception as error:
                result.set_exception(error)

        self._thread = threading.Thread(target=run, name="checkpace-agreement", daemon=True)
        self._thread.start()
        return result.result

    def close(self) -> None:
        if self._thread:
            self._thread.join(5)

    def _reduce(self, number: int, values: list[float]) -> list[float]:
        folder = f"{self._prefix}/{number}"
        if self.rank:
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
