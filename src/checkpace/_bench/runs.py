"""Order a benchmark's runs, and record what it takes to repeat them."""

import platform
from collections.abc import Iterable, Sequence
from typing import TypeVar

from checkpace._core.version import __version__
from checkpace._core.vocabulary import HOUR
from checkpace._core.wording import format_duration_for_flag

MOST_RUNS = 1000
T = TypeVar("T")


def rotated(cases: Sequence[T], round_number: int) -> list[T]:
    """Order the cases for one round. Each round begins with another, so none is always first."""
    first = round_number % len(cases)
    return [*cases[first:], *cases[:first]]


def base_versions() -> dict[str, str]:
    """Return the versions that every benchmark's document states."""
    return {"checkpace": __version__, "python": platform.python_version()}


def as_flags(**options: str | int | Iterable[str] | None) -> list[str]:
    """Write options as a command's words. None gives no flag, and several values repeat it."""
    words = []
    for name, given in options.items():
        if given is None:
            continue
        values = [given] if isinstance(given, str | int) else given
        for value in values:
            words += [f"--{name.replace('_', '-')}", str(value)]
    return words


def timeout_to_repeat(timeout_s: float) -> str | None:
    """Return the value of --timeout if it is longer than the default, as only then is it needed."""
    return format_duration_for_flag(timeout_s) if timeout_s > HOUR else None
