"""Keep the ranks of a job in step, so that each clock starts and stops on all of them together."""

from collections.abc import Callable
from time import perf_counter

import torch

from checkpace._core.errors import InputError
from checkpace._distributed import gloo
from checkpace._distributed.agreement import over_gloo

STEPS_AFTER_A_START = 3
"""The fewest steps from which the step time is taken, after a restore and after a fresh start."""
_FEWEST_QUIET_S = 0.3
_WEEK_S = 7 * 86400


def wait_for_gpu() -> None:
    """Wait for the work that is queued on the GPU, which a call may return before."""
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()


class RankBarrier:
    """Makes the ranks wait for one another, on a channel apart from training's and the engine's."""

    def __init__(self) -> None:
        # In effect it has no time limit, since --timeout ends a worker that hangs.
        self._agreement = over_gloo(gloo.meet(_WEEK_S)) if gloo.world_size() > 1 else None

    def wait(self) -> None:
        self.all_agree(True)

    def all_agree(self, vote: bool) -> bool:
        """Wait for every rank, and tell whether all of them voted True."""
        if self._agreement is None:
            return vote
        (against,) = self._agreement.start([float(not vote)])()
        return not against


class StepTimer:
    """Takes training steps, as many on each rank as on every other, and times them."""

    def __init__(self, step: Callable[[], object], barrier: RankBarrier) -> None:
        self._step, self._barrier = step, barrier

    def step_until(self, is_enough: Callable[[list[float]], bool]) -> list[float]:
        """Take a step, and more until every rank finds the times enough. Return the times."""
        times: list[float] = []
        done = False
        while not done:
            began = perf_counter()
            try:
                self._step()
            except StopIteration:
                raise InputError(
                    "The workload ran out of data. Its step is called any number of times, so "
                    "cycle through the batches."
                ) from None
            wait_for_gpu()
            # The vote is timed as part of every step, and so cancels out between them.
            done = self._barrier.all_agree(is_enough([*times, perf_counter() - began]))
            times.append(perf_counter() - began)
        return times

    def step_once(self) -> None:
        self.step_until(lambda _: True)

    def quiet_steps(self, fewest: int) -> list[float]:
        """Take enough steps to show their usual time, with no save in flight. Return the times."""
        return self.step_until(lambda times: len(times) >= fewest and sum(times) >= _FEWEST_QUIET_S)
