"""Scale the costs of the checkpoint that was measured to the one that is planned for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from checkpace._core.findings import Finding

_SAME_SIZE_WITHIN = 0.01


class FoundCosts(NamedTuple):
    """Holds what a file in `--costs` gave."""

    inputs: dict[str, Any]
    """Values for a plan's inputs, by the names of their fields."""
    findings: list[Finding]


def size_ratio(measured_bytes: float | None, given: Mapping[str, Any]) -> float:
    """Divide `--size` by the measured size. Return 1 if they are alike, or either is unknown."""
    size = given.get("size_bytes")
    if not (size and measured_bytes):
        return 1.0
    ratio = float(size / measured_bytes)
    return 1.0 if abs(ratio - 1) < _SAME_SIZE_WITHIN else ratio
