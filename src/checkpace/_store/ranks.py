"""Steps that every rank takes together. A failure on one is raised on all."""

import os
import pickle
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from checkpace._core.errors import InputError
from checkpace._core.locations.base import described
from checkpace._store.manifest import Absent, Damaged

T = TypeVar("T")
R = TypeVar("R")


class Lost(Exception):
    """The ranks could not talk, so none knows what the others have done."""


class _Failure(NamedTuple):
    rank: int
    error: Exception


def _world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0


class Ranks:
    def __init__(self, *, distributed: bool, timeout_s: float) -> None:
        self.rank, self.size = 0, 1
        self._distributed = distributed
        self._group: Any = None
        if not distributed:
            return
        if not _world_size() and os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
            raise InputError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but torch.distributed has not started. "
                "Make the Store after init_process_group, on every rank, or pass "
                "distributed=False if this process saves alone."
            )
        if _world_size() > 1:
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
            # A group of its own, so that a background save never interleaves with training's
            # collectives, and on gloo, so that it needs no GPU.
            self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_s))

    def check_unchanged(self) -> None:
        if self._distributed and max(_world_size(), 1) != self.size:
            raise InputError(
                f"The Store was made for a world size of {self.size}, which is now "
                f"{max(_world_size(), 1)}. Make it after init_process_group, and close it before "
                "destroy_process_group."
            )

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None and group in dist.distributed_c10d._world.pg_map:
            dist.destroy_process_group(group)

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
        results: Any = [None] * self.size if self.rank == 0 else None
        self._talk(dist.gather_object, mine, results, dst=0)
        answers: list[Any] = [None]
        if self.rank == 0:
            failure = min(
                (each for each in results if isinstance(each, _Failure)),
                key=_mildness,
                default=None,
            )
            try:
                answers = [failure] if failure else list(choose(results))
            except Exception as error:
                raised, answers = error, [self._portable(error)]
        if deal:
            dealt, answers = answers * (self.size // len(answers)), [None]
            self._talk(dist.scatter_object_list, answers, dealt if self.rank == 0 else None, src=0)
        else:
            self._talk(dist.broadcast_object_list, answers, src=0)
        if isinstance(answer := answers[0], _Failure):
            answer.error.add_note(f"On rank {answer.rank}.")
            answer.error.__dict__["rank"] = answer.rank
            raise answer.error from raised
        return answer  # type: ignore[no-any-return]

    def _talk(self, collective: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        try:
            collective(*args, group=self._group, **kwargs)
        except (RuntimeError, ValueError) as error:
            raise Lost(f"another rank has ended, or did not take part ({error})") from error

    def _portable(self, error: Exception) -> _Failure:
        # Users' own exceptions may not survive the trip, and then the other ranks would hang.
        try:
            return _Failure(self.rank, pickle.loads(pickle.dumps(error)))
        except Exception:
            return _Failure(self.rank, RuntimeError(described(error)))


def _mildness(failure: _Failure) -> tuple[bool, bool]:
    """Damage allows a fall back, so any other failure must be the one that is raised."""
    return isinstance(failure.error, Damaged), isinstance(failure.error, Absent)


def explained(error: BaseException) -> str:
    """The cause and its rank, for a message."""
    ours = type(error).__module__.startswith("checkpace")
    rank = f" (on rank {error.__dict__['rank']})" if "rank" in error.__dict__ else ""
    return (str(error).rstrip(".") if ours else described(error)) + rank
