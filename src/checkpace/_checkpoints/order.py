"""The order of checkpoints. It is the order of writing, which after a rollback is not by step."""

import operator
import os
from contextlib import suppress
from typing import Any, NamedTuple, Self

from checkpace._core.errors import InputError

GENERATION_PATTERN = r"g([0-9]{1,18})-([0-9a-f]{8})"
ORDER_PATTERN = rf"{GENERATION_PATTERN}-([0-9]{{1,18}})"


class Generation(NamedTuple):
    """One writer. The token orders two that took a number at once, so no lock is needed."""

    number: int
    token: str

    @classmethod
    def after(cls, number: int) -> Self:
        return cls(number + 1, os.urandom(4).hex())

    def __str__(self) -> str:
        return f"g{self.number}-{self.token}"


NO_GENERATION = Generation(0, "00000000")
"""It comes before every writer's, and stands in where a checkpoint does not name its own."""


class Order(NamedTuple):
    """A writer, and the count of its saves."""

    generation: Generation
    sequence: int

    @classmethod
    def parse(cls, number: str, token: str, sequence: str) -> Self:
        """Build one from the three groups of `ORDER_PATTERN`."""
        return cls(Generation(int(number), token), int(sequence))

    def __str__(self) -> str:
        return f"{self.generation}-{self.sequence}"


class Name(NamedTuple):
    """One checkpoint in one location. Names sort by their order."""

    order: Order
    step: int
    folder: str

    def path(self, file: str) -> str:
        return f"{self.folder}/{file}".lstrip("/")


def read_step(step: Any) -> int:
    with suppress(TypeError):
        if 0 <= operator.index(step) < 10**18 and not isinstance(step, bool):
            return operator.index(step)
    raise InputError(f"The step is {step!r:.60}. Give a whole number, from 0.")
