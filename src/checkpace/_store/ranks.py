"""Steps that every rank takes together. A failure on one is raised on all."""

import ctypes
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from checkpace._checkpoints.layout import Absent, Damaged
from checkpace._core import gloo
from checkpace._core.errors import InputError, SaveError, storage_trouble
from checkpace._core.locations.base import described

T = TypeVar("T")
R = TypeVar("R")


class Lost(Exception):
    """The ranks could not talk, so none knows what the others have done."""


class _Failure(NamedTuple):
    rank: int
    error: Exception


class Ranks:
    def __init__(self, *, distributed: bool, timeout_s: float) -> None:
        self.rank, self.size = 0, 1
        self.doing = "opening"
        """Sent with each result, so that ranks on different branches get a clear error."""
        self._distributed = distributed
        self._group: Any = None
        if distributed and gloo.world_size() > 1:
            self._group = gloo.new_group(timeout_s)
            self.rank, self.size = self._group.rank(), self._group.size()
        elif distributed and not gloo.world_size():
            gloo.refuse_lone_rank("Make the Store on every rank, after init_process_group")

    def check_unchanged(self) -> None:
        if self._distributed and gloo.world_size() > self.size == 1:
            raise InputError("The Store was made before init_process_group. Make it afterwards.")

    def close(self) -> None:
        self._group = None

    def abandon(self) -> None:
        """Leave a group in which a thread is stuck. Freeing it, even at exit, would wait."""
        if self._group is not None:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._group))

    def on_first(self, work: Callable[[], R]) -> R:
        """Rank 0 alone works, and every rank gets its result."""
        return self.decide(lambda: None, lambda _: work())

    def each(self, work: Callable[[], object]) -> None:
        self.decide(work, lambda _: None)

    def decide(self, work: Callable[[], T], choose: Callable[[list[T]], R]) -> R:
        """Every rank works, rank 0 chooses from all the results, and every rank gets its choice."""
        return self._exchange(work, lambda results: [choose(results)], deal=False)

    def deal(self, work: Callable[[], T], choose: Callable[[list[T]], Sequence[R]]) -> R:
        """As `decide`, but rank 0 chooses an answer for each rank."""
        return self._exchange(work, choose, deal=True)

    def _exchange(
        self, work: Callable[[], T], choose: Callable[[list[T]], Sequence[R]], *, deal: bool
    ) -> R:
        if self.size == 1:
            return choose([work()])[0]
        raised: Exception | None = None
        mine: Any
        try:
            mine = work()
        except Exception as error:
            raised, mine = error, self._portable(error)
        try:
            gathered = self._gather((self.doing, mine))
            answers: Sequence[Any] = ()
            if self.rank == 0:
                try:
                    answers = _answers(gathered, choose)
                except Exception as error:
                    raised, answers = error, [self._portable(error)]
            answer = self._deal(answers) if deal else self._broadcast(answers)
        except RuntimeError as error:
            # Closing the connections tells the ranks that are still waiting.
            self.close()
            raise Lost(
                "another rank has ended, or did not take part. Call the Store on every rank, or "
                f"pass distributed=False ({error})"
            ) from None
        if isinstance(answer, _Failure):
            answer.error.add_note(f"On rank {answer.rank}.")
            answer.error.__dict__["rank"] = answer.rank
            raise answer.error from raised
        return answer  # type: ignore[no-any-return]

    def _gather(self, mine: Any) -> list[Any]:
        if self._group is None:
            raise RuntimeError("in an earlier call")
        if self.rank:
            self._send_to(0, mine)
            return []
        return [mine, *map(self._receive_from, range(1, self.size))]

    def _deal(self, answers: Sequence[Any]) -> Any:
        if self.rank:
            return self._receive_from(0)
        for rank in range(1, self.size):
            # A failure is one answer for all.
            self._send_to(rank, answers[rank % len(answers)])
        return answers[0]

    def _broadcast(self, answers: Sequence[Any]) -> Any:
        if self.rank:
            return _receive(lambda data: self._group.broadcast([data]))
        _send(answers[0], lambda data: self._group.broadcast([data]))
        return answers[0]

    def _send_to(self, rank: int, value: Any) -> None:
        _send(value, lambda data: self._group.send([data], rank, 0))

    def _receive_from(self, rank: int) -> Any:
        return _receive(lambda data: self._group.recv([data], rank, 0))

    def _portable(self, error: Exception) -> _Failure:
        # Users' own exceptions may not survive the trip, and then the other ranks would hang.
        try:
            return _Failure(self.rank, pickle.loads(pickle.dumps(error)))
        except Exception:
            return _Failure(self.rank, RuntimeError(described(error)))


def _send(value: Any, move: Callable[[torch.Tensor], Any]) -> None:
    data = bytearray(pickle.dumps(value))
    for part in (bytearray(len(data).to_bytes(8)), data):
        move(torch.frombuffer(part, dtype=torch.uint8)).wait()


def _receive(move: Callable[[torch.Tensor], Any]) -> Any:
    """From another rank of this job, as in PyTorch's own object collectives. Never from a file."""
    move(torch.frombuffer(size := bytearray(8), dtype=torch.uint8)).wait()
    move(torch.frombuffer(data := bytearray(int.from_bytes(size)), dtype=torch.uint8)).wait()
    return pickle.loads(data)


def _answers(gathered: list[Any], choose: Callable[[list[Any]], Sequence[Any]]) -> Sequence[Any]:
    if len(doings := sorted({doing for doing, _ in gathered})) > 1:
        raise InputError(f"Some ranks are {' and some '.join(doings)}. Make the same calls on all.")
    results = [result for _, result in gathered]
    failures = [each for each in results if isinstance(each, _Failure)]
    return [min(failures, key=_mildness)] if failures else choose(results)


def _mildness(failure: _Failure) -> tuple[bool, bool]:
    """Damage allows a fall back, so any other failure must be the one that is raised."""
    return isinstance(failure.error, Damaged), isinstance(failure.error, Absent)


def explained(error: BaseException) -> str:
    """The cause and its rank, for a message."""
    ours = type(error).__module__.startswith("checkpace")
    rank = f" (on rank {error.__dict__['rank']})" if "rank" in error.__dict__ else ""
    return (str(error).rstrip(".") if ours else described(error)) + rank


def not_saved(step: int, error: BaseException) -> SaveError:
    """Make the error that a user sees when a save has failed, keeping whether it may pass."""
    message = (
        f"Step {step} was not saved: {explained(error)}. Earlier checkpoints are as they were."
    )
    # A file that is short just after it was written is the storage's fault too.
    failure = (
        storage_trouble(message) if isinstance(error, OSError | Damaged) else SaveError(message)
    )
    failure.__cause__ = error
    return failure
