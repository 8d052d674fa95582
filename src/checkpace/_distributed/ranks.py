"""Take steps on every rank together. A failure on one is raised on all."""

import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from checkpace._core.errors import InputError
from checkpace._core.locations.base import described
from checkpace._distributed import environment, gloo

T = TypeVar("T")
R = TypeVar("R")


class Lost(Exception):
    """The ranks could not talk, so none knows what the others have done."""


class _RankFailure(NamedTuple):
    """What a rank sends in place of its result when its work has raised."""

    rank: int
    error: Exception


class Ranks:
    """All the ranks of a PyTorch job, or one process alone. Every rank makes the same calls."""

    def __init__(self, *, distributed: bool, timeout_s: float) -> None:
        self.rank, self.size = 0, 1
        self.doing = "opening"
        """This is sent with each result, so that ranks on different branches get a clear error."""
        self._distributed = distributed
        self._group: Any = None
        if distributed and gloo.world_size() > 1:
            self._group = gloo.new_group(timeout_s)
            self.rank, self.size = self._group.rank(), self._group.size()
        elif distributed and not gloo.world_size():
            environment.refuse_lone_rank("Make the Store on every rank, after init_process_group")

    def check_unchanged(self) -> None:
        """Refuse to go on alone in a job whose ranks have joined since this object was made."""
        if self._distributed and self.size == 1 and gloo.world_size() > 1:
            raise InputError("The Store was made before init_process_group. Make it afterwards.")

    def close(self) -> None:
        self._group = None

    def abandon(self) -> None:
        """Leave the group without waiting for a thread that is stuck in it."""
        if self._group is not None:
            gloo.abandon(self._group)

    def run_on_rank_0(self, work: Callable[[], R]) -> R:
        """Call `work` on rank 0 alone, and give every rank its result."""
        return self.gather_and_broadcast(lambda: None, lambda _: work())

    def run_on_all(self, work: Callable[[], object]) -> None:
        """Call `work` on every rank, and wait until all have finished."""
        self.gather_and_broadcast(work, lambda _: None)

    def gather_and_broadcast(self, work: Callable[[], T], choose: Callable[[list[T]], R]) -> R:
        """Call `work` on every rank and `choose` on rank 0, and give every rank that choice."""
        return self._exchange(work, lambda results: [choose(results)], scatter=False)

    def gather_and_scatter(
        self, work: Callable[[], T], choose: Callable[[list[T]], Sequence[R]]
    ) -> R:
        """Call `work` on every rank, and give each its own item of what rank 0 chooses."""
        return self._exchange(work, choose, scatter=True)

    def _exchange(
        self, work: Callable[[], T], choose: Callable[[list[T]], Sequence[R]], *, scatter: bool
    ) -> R:
        """Gather and answer. A rank whose work fails still takes part, or the others would hang."""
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
            answer = self._scatter(answers) if scatter else self._broadcast(answers)
        except RuntimeError as error:
            # Closing the connections tells the ranks that are still waiting.
            self.close()
            raise Lost(
                "another rank has ended, or did not take part. Call the Store on every rank, or "
                f"pass distributed=False ({error})"
            ) from None
        if isinstance(answer, _RankFailure):
            answer.error.add_note(f"On rank {answer.rank}.")
            answer.error.__dict__["rank"] = answer.rank
            raise answer.error from raised
        return answer  # type: ignore[no-any-return]

    def _gather(self, mine: Any) -> list[Any]:
        if self._group is None:
            raise RuntimeError("in an earlier call")
        if self.rank != 0:
            self._send_to(0, mine)
            return []
        return [mine, *map(self._receive_from, range(1, self.size))]

    def _scatter(self, answers: Sequence[Any]) -> Any:
        if self.rank != 0:
            return self._receive_from(0)
        for rank in range(1, self.size):
            # A failure is one answer for all.
            self._send_to(rank, answers[rank] if len(answers) > 1 else answers[0])
        return answers[0]

    def _broadcast(self, answers: Sequence[Any]) -> Any:
        if self.rank != 0:
            return _receive(lambda data: self._group.broadcast([data]))
        _send(answers[0], lambda data: self._group.broadcast([data]))
        return answers[0]

    def _send_to(self, rank: int, value: Any) -> None:
        _send(value, lambda data: self._group.send([data], rank, 0))

    def _receive_from(self, rank: int) -> Any:
        return _receive(lambda data: self._group.recv([data], rank, 0))

    def _portable(self, error: Exception) -> _RankFailure:
        # Users' own exceptions may not survive the trip, and then the other ranks would hang.
        try:
            return _RankFailure(self.rank, pickle.loads(pickle.dumps(error)))
        except Exception:
            return _RankFailure(self.rank, RuntimeError(described(error)))


def _send(value: Any, move: Callable[[Any], Any]) -> None:
    """Send a value's size and then its pickle. `move` starts the transfer of one tensor."""
    data = bytearray(pickle.dumps(value))
    for part in (bytearray(len(data).to_bytes(8)), data):
        move(_as_tensor(part)).wait()


def _receive(move: Callable[[Any], Any]) -> Any:
    """Receive what `_send` sent."""
    size = bytearray(8)
    move(_as_tensor(size)).wait()
    data = bytearray(int.from_bytes(size))
    move(_as_tensor(data)).wait()
    # The pickle comes from a rank of this job, as in PyTorch's own collectives, and never a file.
    return pickle.loads(data)


def _as_tensor(memory: bytearray) -> Any:
    torch = sys.modules["torch"]
    return torch.frombuffer(memory, dtype=torch.uint8)


def _answers(gathered: list[Any], choose: Callable[[list[Any]], Sequence[Any]]) -> Sequence[Any]:
    """Choose from every rank's result, or give the worst of their failures as the one answer."""
    doings = sorted({doing for doing, _ in gathered})
    if len(doings) > 1:
        raise InputError(f"Some ranks are {' and some '.join(doings)}. Make the same calls on all.")
    results = [result for _, result in gathered]
    failures = [result for result in results if isinstance(result, _RankFailure)]
    return [min(failures, key=_mildness)] if failures else choose(results)


def _mildness(failure: _RankFailure) -> int:
    """Rank an error. One that the caller can recover from says so with a `mildness` above 0."""
    return getattr(failure.error, "mildness", 0)


def explained(error: BaseException) -> str:
    """Put an error and the rank that raised it into words, for a message."""
    ours = type(error).__module__.startswith("checkpace")
    rank = f" (on rank {error.__dict__['rank']})" if "rank" in error.__dict__ else ""
    return (str(error).rstrip(".") if ours else described(error)) + rank
