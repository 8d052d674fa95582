"""The names of what a store writes. Nothing by another name is ever deleted."""

import re
from collections.abc import Iterable

from checkpace._checkpoints.order import ORDER_PATTERN, Name, Order
from checkpace._core.files import DRAFT_PATTERN

MANIFEST = "manifest.json"
INCOMPLETE = "incomplete"
"""Stands in a folder while it is written or removed. So a lost manifest is seen as damage."""
DAMAGED = "damaged"
"""Left by a restore that met a wrong checksum, which a listing cannot see."""
RUN_FOLDER = "checkpoints"
"""A Run keeps its store here, inside the folder that it was given."""

DATA_FILE = re.compile(r"rank-[0-9]{5,9}(\.json|-[0-9]{3,9}\.safetensors)")
OWN_FILE = re.compile(rf"{DATA_FILE.pattern}|manifest\.json|{INCOMPLETE}|{DAMAGED}|{DRAFT_PATTERN}")
IDENTITY = re.compile(r"store-[0-9a-f]{16}")
"""An empty file that tells this store from an earlier one at the same location."""
_FOLDER = re.compile(rf"step-([0-9]{{9,18}})-{ORDER_PATTERN}")


def name_for(order: Order, step: int) -> Name:
    return Name(order, step, f"step-{step:09d}-{order}")


def checkpoint_names(folders: Iterable[str]) -> list[Name]:
    """Newest first."""
    matches = filter(None, map(_FOLDER.fullmatch, folders))
    names = (Name(Order.parse(*m.groups()[1:]), int(m[1]), m[0]) for m in matches)
    return sorted(names, reverse=True)


def record_file(rank: int) -> str:
    return f"rank-{rank:05d}.json"


def shard_file(rank: int, number: int) -> str:
    return f"rank-{rank:05d}-{number:03d}.safetensors"
