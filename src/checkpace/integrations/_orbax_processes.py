"""Steps that the processes of a JAX job take together. A failure on one is raised on all.

They talk through the key-value store of JAX's coordinator, so any thread can, and no device does.
"""

import itertools
import math
import pickle
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import orbax.checkpoint as ocp

from checkpace._core.errors import SaveError
from checkpace._core.locations.base import described
from checkpace._core.threads import patience_s

T = TypeVar("T")
R = TypeVar("R")
_POLL_MS = 500
_OPENED: Counter[str] = Counter()


class PeerFailed(Exception):
    """Another process failed in this save, and has the error that says why."""


class _Failure(NamedTuple):
    error: Exception


class Processes:
    """They are those of Orbax's `MultiprocessingOptions`, and its primary host leads."""

    def __init__(self, options: Any) -> None:
        self._me = self._leader = ocp.multihost.process_index()
        self._members = [self._me]
        self._client: Any = None
        # With no primary host, each process has a folder of its own.
        if options.primary_host is not None and not ocp.multihost.should_skip_process_sync(
            options.active_processes
        ):
            self._members = sorted(options.active_processes or range(jax.process_count()))
            self._leader = options.primary_host
            self._client = ocp.multihost.get_jax_distributed_client()
        self.size, self.leads = len(self._members), self._me == self._leader
        group = f"{options.barrier_sync_key_prefix}-{hash(tuple(self._members))}"
        _OPENED[group] += 1
        self._prefix = f"checkpace-orbax/{group}-{_OPENED[group]}"
        self._rounds, self._barriers = itertools.count(), itertools.count()
        self._has_left = False

    def run_on_leader(self, work: Callable[[], R]) -> R:
        """The leader alone works, and every process gets its result."""
        return self.gather_and_broadcast(lambda: None, lambda _: work())

    def gather_and_broadcast(self, work: Callable[[], T], choose: Callable[[list[T]], R]) -> R:
        """Every process works, the leader chooses from all the results, and all get its choice."""
        if self.size == 1:
            return choose([work()])

        def answer(results: list[Any]) -> Any:
            failures = [result for result in results if isinstance(result, _Failure)]
            if failures:
                return min(failures, key=lambda failure: isinstance(failure.error, PeerFailed))
            return _outcome(lambda: choose(results))

        chosen = self._exchange("steps", next(self._rounds), _outcome(work), answer, math.inf)
        if isinstance(chosen, _Failure):
            raise chosen.error
        return chosen  # type: ignore[no-any-return]

    def new_barrier(self) -> Callable[..., None]:
        """Make a `barrier_sync_fn` for Orbax that does not wait for a process which has failed.

        A process whose write fails skips the barriers of the write, and goes to those that close
        the save. With Orbax's own barriers, both sides would wait for ten minutes.
        """
        channel, rounds, lock = f"orbax{next(self._barriers)}", itertools.count(), threading.Lock()

        def barrier(*, key: str, timeout_ms: int) -> None:
            deadline = time.monotonic() + timeout_ms / 1000
            with lock:
                while len(keys := self._exchange(channel, next(rounds), key, set, deadline)) > 1:
                    if _is_of_the_write(key) or not any(map(_is_of_the_write, keys)):
                        raise PeerFailed("another process could not write its part")

        return barrier

    def leave(self) -> None:
        """End every wait for another process, here and on the others, after an error."""
        if self._client and not self._has_left:
            self._has_left = True
            try:
                self._client.key_value_set(f"{self._prefix}/left", "", allow_overwrite=True)
            except jax.errors.JaxRuntimeError:
                # The coordinator's host has died, and then JAX ends every process.
                return

    def _exchange(
        self, channel: str, number: int, mine: Any, answer: Callable[[Any], Any], deadline: float
    ) -> Any:
        folder = f"{self._prefix}/{channel}/{number}"
        if not self.leads:
            self._client.key_value_set_bytes(f"{folder}/{self._me}", pickle.dumps(mine))
            return self._get(f"{folder}/answer", deadline)
        others = (member for member in self._members if member != self._me)
        chosen = answer([mine, *(self._get(f"{folder}/{other}", deadline) for other in others)])
        self._client.key_value_set_bytes(f"{folder}/answer", pickle.dumps(chosen))
        # Every process has begun this round, and so has read the last.
        self._client.key_value_delete(f"{self._prefix}/{channel}/{number - 1}/")
        return chosen

    def _get(self, key: str, deadline: float) -> Any:
        """Wait for what another process of this job sends. It never comes from a file."""
        while not (self._has_left or _is_exiting_with_an_error()):
            if data := self._poll(key, _POLL_MS):
                return pickle.loads(data)
            if time.monotonic() > deadline:
                raise TimeoutError("another process did not finish its part in time")
            if self._poll(f"{self._prefix}/left", 1) is not None:
                break
        raise SaveError("A process of this job has ended with an error. See its log.")

    def _poll(self, key: str, timeout_ms: int) -> bytes | None:
        try:
            return bytes(self._client.blocking_key_value_get_bytes(key, timeout_ms))
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
        return None


def _is_exiting_with_an_error() -> bool:
    """Tell whether a script that never closed its policy has failed, and has waited enough."""
    error = getattr(sys, "last_value", None)
    return not threading.main_thread().is_alive() and patience_s(error) == 0


def _is_of_the_write(barrier: str) -> bool:
    # If Orbax renames these, every process raises at a mismatch, which still ends the save.
    return "async_write_complete" in barrier or "async_commit_complete" in barrier


def _outcome(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except Exception as error:
        # An error that does not survive the trip would leave the other processes waiting.
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:
            return _Failure(RuntimeError(described(error)))
        return _Failure(error)
