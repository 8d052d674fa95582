"""The wrapper that marks a value as one rank's own."""

from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass
class PerRank(Generic[T]):
    """Marks a part of the state that belongs to one rank. A restore updates `value`.

    On another world size it is left as it is, with a finding. If it holds weights, the
    restore is refused.
    """

    value: T
