"""Timed training steps, which every rank starts and stops together."""

from collections.abc import Callable
from time import perf_counter

import torch

from checkpace._bench.training.team import Team
from checkpace._bench.training.workloads import Step
from checkpace._core.errors import InputError

_QUIET_S = 0.3


def settle() -> None:
    """A GPU's work is only queued when a call returns."""
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()


class Stepping:
    def __init__(self, step: Step, team: Team) -> None:
        self._step, self.team = step, team

    def until(self, enough: Callable[[list[float]], bool]) -> list[float]:
        """The time of each, and always of one. Agreeing is part of every step alike."""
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
            settle()
            done = self.team.all(enough([*times, perf_counter() - began]))
            times.append(perf_counter() - began)
        return times

    def once(self) -> None:
        self.until(lambda _: True)

    def quiet(self, fewest: int) -> list[float]:
        return self.until(lambda times: len(times) >= fewest and sum(times) >= _QUIET_S)
