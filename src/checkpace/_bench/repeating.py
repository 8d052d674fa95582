"""What it takes to repeat a benchmark: the flags and the versions."""

import platform
from collections.abc import Iterable

from checkpace._core.version import __version__
from checkpace._core.vocabulary import HOUR
from checkpace._core.wording import flag_span


def versions() -> dict[str, str]:
    return {"checkpace": __version__, "python": platform.python_version()}


def flags(**given: str | int | Iterable[str] | None) -> list[str]:
    """The words of a command that repeats a run."""
    return [
        word
        for name, value in given.items()
        for each in ([value] if isinstance(value, str | int) else value or ())
        for word in (f"--{name.replace('_', '-')}", str(each))
    ]


def timeout(seconds: float) -> str | None:
    """Only a longer one than the default can matter to a run that is repeated."""
    return flag_span(seconds) if seconds > HOUR else None
