"""The names of what a store writes. Nothing by another name is ever deleted."""

import operator
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple, Self

from checkpace._core.errors import InputError
from checkpace._core.files import DRAFT_PATTERN

MANIFEST = "manifest.json"
INCOMPLETE = "incomplete"
"""Stands in a folder while it is written or removed. So a lost manifest is seen as damage."""
DAMAGED = "damaged"
"""Left by a restore that met a wrong checksum, which a listing cannot see."""

DATA_FILE = re.compile(r"rank-[0-9]{5,9}(\.json|-[0-9]{3,9}\.safetensors)")
OWN_FILE = re.compile(rf"{DATA_FILE.pattern}|manifest\.json|{INCOMPLETE}|{DAMAGED}|{DRAFT_PATTERN}")
_GENERATION = r"g([0-9]{1,18})-([0-9a-f]{8})"
_MARKER = re.compile(rf"writer-{_GENERATION}")
IDENTITY = re.compile(r"store-[0-9a-f]{16}")
"""An empty file that tells this store from an earlier one at the same location."""
_FOLDER = re.compile(rf"step-([0-9]{{9,18}})-{_GENERATION}-([0-9]{{1,18}})")


class Generation(NamedTuple):
    """One writer. The token orders two that took a number at once, so no lock is needed."""

    number: int
    token: str

    @classmethod
    def after(cls, number: int) -> Self:
        return cls(number + 1, os.urandom(4).hex())

    @property
    def marker(self) -> str:
        return f"writer-g{self.number}-{self.token}"


class Name(NamedTuple):
    """Sorts in the order of writing, which after a rollback is not the order of steps."""

    generation: Generation
    sequence: int
    step: int
    folder: str

    @classmethod
    def new(cls, generation: Generation, sequence: int, step: int) -> Self:
        folder = f"step-{step:09d}-g{generation.number}-{generation.token}-{sequence}"
        return cls(generation, sequence, step, folder)

    def path(self, file: str) -> str:
        return f"{self.folder}/{file}".lstrip("/")


def generations(files: Iterable[str]) -> list[Generation]:
    return [Generation(int(m[1]), m[2]) for m in map(_MARKER.fullmatch, files) if m]


def checkpoint_names(folders: Iterable[str]) -> list[Name]:
    """Newest first."""
    matches = filter(None, map(_FOLDER.fullmatch, folders))
    names = (Name(Generation(int(m[2]), m[3]), int(m[4]), int(m[1]), m[0]) for m in matches)
    return sorted(names, reverse=True)


def read_step(step: Any) -> int:
    with suppress(TypeError):
        if 0 <= operator.index(step) < 10**18 and not isinstance(step, bool):
            return operator.index(step)
    raise InputError(f"The step is {step!r:.60}. Give a whole number, from 0.")


def record_file(rank: int) -> str:
    return f"rank-{rank:05d}.json"


def shard_file(rank: int, number: int) -> str:
    return f"rank-{rank:05d}-{number:03d}.safetensors"
