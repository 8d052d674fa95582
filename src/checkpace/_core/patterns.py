"""Compile the regular expressions that a user gives in a flag, and read what they match."""

import re
from collections.abc import Iterable

from checkpace._core.errors import InputError, quote
from checkpace._core.wording import listing


def compiled(given: str, flag: str) -> re.Pattern[str]:
    """Compile a flag's pattern, or raise an InputError that names the flag."""
    # Most other languages write a named group without the P.
    in_python = re.sub(r"\(\?<(step|loss|time)>", r"(?P<\1>", given)
    try:
        return re.compile(in_python)
    except (re.error, RecursionError, OverflowError) as error:
        raise InputError(f"{flag} {_as_typed(given)} is not a pattern: {error}. Mend it.") from None


def of_progress(given: str, presets: Iterable[str]) -> re.Pattern[str]:
    """Compile a `--progress` pattern. If it has no step, the error offers the `presets`."""
    pattern = compiled(given, "--progress")
    if "step" not in pattern.groupindex:
        raise InputError(
            f"--progress {_as_typed(given)} has no group named step. Give a pattern like "
            rf"'step (?P<step>\d+) loss (?P<loss>\S+)', or {listing(presets, word='or')}."
        )
    return pattern


def step_of(match: re.Match[str], flag: str) -> int | None:
    """Return the number in the group `step`, if there is one. It may be written as `12,000`."""
    text = match.groupdict().get("step")
    if text is None:
        return None
    if not re.fullmatch(r"[0-9][0-9,_]{0,20}", text.strip()):
        raise _not_a_number(flag, "step", match)
    return int(text.replace(",", "").replace("_", ""))


def loss_of(match: re.Match[str], flag: str) -> float | None:
    """Return the number in the group `loss`, if there is one, less any punctuation after it."""
    text = match.groupdict().get("loss")
    if text is None:
        return None
    try:
        return float(text.strip().rstrip(",;|").removesuffix("."))
    except ValueError:
        raise _not_a_number(flag, "loss", match) from None


def _not_a_number(flag: str, group: str, match: re.Match[str]) -> InputError:
    return InputError(
        f"{flag} took {quote(match[group])} for the {group} in the line "
        f"{quote(match.string, 200)}. Make that group match the number alone."
    )


def _as_typed(pattern: str) -> str:
    """Quote a pattern without doubling its backslashes."""
    return quote(pattern).replace("\\\\", "\\")
