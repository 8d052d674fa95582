"""How many runs there may be, and the order of the cases in each."""

from collections.abc import Sequence
from typing import TypeVar

MOST_RUNS = 1000
T = TypeVar("T")


def rotated(cases: Sequence[T], by: int) -> list[T]:
    """Each round begins with another case, so that none always has the same place."""
    by %= len(cases)
    return [*cases[by:], *cases[:by]]
