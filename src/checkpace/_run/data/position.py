"""Declare one rank's place in the data, as checkpoints store it. docs/format.md specifies it."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct, field

from checkpace._run.data.own_state import OwnState
from checkpace._run.data.random_states import Encoded
from checkpace._run.data.worker_states import WorkerState

VERSION = 2
_VERSION_1_GENERATORS = {
    "loader0": "generator",
    "loader1": "sampler.generator",
    "loader2": "batch_sampler.generator",
    "loader3": "batch_sampler.sampler.generator",
}


class Bookmark(Struct):
    """A point in an epoch from which the loader can be started again."""

    taken: int = 0
    process: Encoded = field(default_factory=dict)
    own: OwnState = field(default_factory=OwnState)
    workers: list[WorkerState] = field(default_factory=list)
    shuffler: dict[str, Any] | None = None
    """The sampler's generator once more, as its path in `own` changes with the world size."""
    set_late: dict[str, int | float] = field(default_factory=dict)
    """The loader's numbers that were set after it was opened, and before its first batch."""
    inner_workers: dict[str, list[WorkerState]] = field(default_factory=dict)
    """The persistent workers that were running in the loaders that it wraps, by each one's path."""


class EarlierEpoch(Struct):
    """What it takes to load a finished epoch again."""

    start: Bookmark
    fetches: int
    """The number of its batches, and one more if the loader was read until it ended."""
    before_batch: dict[int, Encoded]


class Position(Struct):
    """How far one rank has come in an epoch, and all that is needed to come there again."""

    taken: int
    """The number of batches fetched in this epoch."""
    global_batch_size: int
    world_size: int | None = None
    unused: int = 0
    """How many of those were fetched ahead, and are still to be trained on."""
    skipped_samples: int = 0
    """The samples that this epoch had used before the batch size or the world size changed."""
    in_epoch: bool = True
    seed: int | None = None
    """PyTorch's seed at launch. Two launches with one seed should build the same data."""
    first_epoch: Bookmark | None = None
    """The start of the first epoch, from which persistent workers drew their seeds."""
    is_first_epoch: bool = True
    start: Bookmark | None = None
    anchor: Bookmark | None = None
    """A recent point at which the loader's state_dict was taken."""
    now: Bookmark = field(default_factory=Bookmark)
    digests: dict[int, list[str]] = field(default_factory=dict)
    """The digests of the fields of a few recent batches, by each batch's number from 0."""
    before_batch: dict[int, Encoded] = field(default_factory=dict)
    """The process's generators before some batches, since training draws from them in between."""
    shared_draws: list[int] = field(default_factory=list)
    """The batches for which a stream drew from a generator that training had drawn from."""
    earlier: list[EarlierEpoch] | None = field(default_factory=list)
    """The epochs before this one, if an iterator outlives them. None if they were too many."""


def encode(position: Position, anchor_state: Any, state: Any) -> dict[str, Any]:
    """Make plain values of a position, and of the loader's state_dicts at its anchor and now."""
    # As one text it costs a save far less than thousands of numbers would.
    text = json.dumps(msgspec.to_builtins(position))
    return {"version": VERSION, "place": text, "states": {"anchor": anchor_state, "now": state}}


def decode(saved: Mapping[str, Any]) -> tuple[Position, Any, Any]:
    """Read what `encode` gave, or a position of version 1."""
    if "version" not in saved:
        return _from_version_1(saved)
    position = msgspec.convert(json.loads(saved["place"]), Position, str_keys=True)
    states = saved["states"] or {}
    return position, states.get("anchor"), states.get("now")


def _from_version_1(saved: Mapping[str, Any]) -> tuple[Position, Any, Any]:
    # After a change of world size, a rank has no part of its own.
    mine = saved["mine"] or {}

    def bookmark(name: str, taken: int = 0) -> Bookmark:
        states = mine.get(name) or {}
        own = {path: states[old] for old, path in _VERSION_1_GENERATORS.items() if old in states}
        return Bookmark(taken, states, OwnState(own))

    position = Position(
        taken=saved["taken"],
        global_batch_size=saved["samples"],
        world_size=None if mine else 0,
        in_epoch=saved["taken"] > 0,
        first_epoch=bookmark("first") if mine.get("first") else None,
        is_first_epoch=saved["epoch"] == 0,
        start=bookmark("began"),
        now=bookmark("now", saved["taken"]),
    )
    return position, None, mine.get("loader")
