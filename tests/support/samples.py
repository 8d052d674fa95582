"""The stored samples of each released format, which stand for what users have on disk."""

from pathlib import Path

SAMPLES = Path(__file__).parents[1] / "samples"


def holds(whole, part):
    """Tell whether `whole` has all that `part` has. At any depth it may have more keys."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part
