"""One-dimensional searches. Importing scipy.optimize takes longer than a whole plan."""

import math
from collections.abc import Callable


def boundary(
    holds: Callable[[float], bool], inside: float, outside: float, steps: int = 50
) -> float:
    """Bisect for the last point that `holds`, on the way from one positive number to another."""
    for _ in range(steps):
        middle = math.sqrt(inside * outside)
        if holds(middle):
            inside = middle
        else:
            outside = middle
    return inside


def peak(function: Callable[[float], float], low: float, high: float, steps: int = 40) -> float:
    """Find where a function with one maximum has it, by golden-section search."""
    ratio = (math.sqrt(5) - 1) / 2
    left, right = high - ratio * (high - low), low + ratio * (high - low)
    at_left, at_right = function(left), function(right)
    for _ in range(steps):
        if at_left >= at_right:
            high, right, at_right = right, left, at_left
            left = high - ratio * (high - low)
            at_left = function(left)
        else:
            low, left, at_left = left, right, at_right
            right = low + ratio * (high - low)
            at_right = function(right)
    return (low + high) / 2
