"""From the checkpoint that was measured to the one that is planned for."""

from typing import Any

_ALIKE = 0.01


def scale_of(measured_bytes: float | None, given: dict[str, Any]) -> float:
    """--size over the measured size. It is 1 if they are alike, or if either is unknown."""
    size = given.get("size_bytes")
    ratio = size / measured_bytes if size and measured_bytes else 1.0
    return 1.0 if abs(ratio - 1) < _ALIKE else ratio
