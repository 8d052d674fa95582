"""The shapes in which an argument may come: one or many, as text or as Python's own values."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from checkpace._core.errors import InputError, quote
from checkpace._core.locations import open_location
from checkpace._core.wording import listing

Path = str | os.PathLike[str]
Names = str | Sequence[str]
Pairs = Mapping[str, str] | Names
"""A mapping, or texts like "KEY=VALUE"."""

T = TypeVar("T")


def choice(value: str, flag: str, choices: Sequence[str]) -> str:
    if (word := value.strip().lower()) not in choices:
        raise InputError(f"{flag} {quote(value)} is not known. Use {listing(choices, 20, 'or')}.")
    return word


def items(value: str | Iterable[T]) -> list[str | T]:
    """A list, in which a text may hold several items between commas."""
    found: list[str | T] = []
    for each in [value] if isinstance(value, str) else value:
        found += filter(None, map(str.strip, each.split(","))) if isinstance(each, str) else [each]
    return list(dict.fromkeys(found))


def pairs(value: Pairs, flag: str, form: str) -> list[tuple[str, str]]:
    if isinstance(value, Mapping):
        return [(str(key), str(each)) for key, each in value.items()]
    found = []
    for text in [value] if isinstance(value, str) else value:
        key, sign, each = text.partition("=")
        if not (sign and key.strip()):
            raise InputError(f"{flag} {quote(text)} is not of the form {form}. Write it so.")
        found.append((key.strip(), each.strip()))
    return found


def paths(value: Path | Iterable[Path]) -> list[str]:
    given = [value] if isinstance(value, str | os.PathLike) else value
    return [os.fspath(each) for each in given]


def storages(value: Path | Iterable[Path]) -> tuple[str, ...]:
    """Each place once, however it is spelled."""
    by_place: dict[str, str] = {}
    for name in paths(value):
        by_place.setdefault(open_location(name).url, name)
    if not by_place:
        raise InputError("--storage is empty. Give a folder.")
    return tuple(by_place.values())
