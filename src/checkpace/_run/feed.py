"""Batches from a loader over several epochs, from a position that can be saved."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from checkpace._core.errors import InputError
from checkpace._pacing import workers
from checkpace._store.per_rank import PerRank
from checkpace._store.state import rng
from checkpace._store.state.holders import is_stateful

Snapshot = dict[str, Any]
_END = object()


def generators(loader: Any = None) -> dict[str, Any]:
    """All that a loader's order and its workers' seeds can come from."""
    found = rng.of_the_process()
    owners = [loader, *_samplers(loader)]
    own = (getattr(owner, "generator", None) for owner in owners)
    return found | {f"loader{n}": each for n, each in enumerate(own) if rng.is_generator(each)}


def snapshot(loader: Any = None) -> Snapshot:
    return {name: rng.encode(each) for name, each in generators(loader).items()}


def rewind(saved: Snapshot, loader: Any = None) -> None:
    for name, each in generators(loader).items():
        if name in saved:
            rng.restore(each, saved[name], None)


def _samplers(loader: Any) -> list[Any]:
    batches = getattr(loader, "batch_sampler", None)
    return [getattr(loader, "sampler", None), batches, getattr(batches, "sampler", None)]


class Feed:
    def __init__(self, loader: Iterable[Any], epochs: int | None, world_size: int) -> None:
        self.epoch = self.taken = 0
        self._loader: Any = loader
        self._epochs = epochs
        sizes = (getattr(each, "batch_size", None) for each in (loader, *_samplers(loader)))
        self._samples = world_size * next(filter(None, sizes), 1)
        """In one batch of every rank."""
        self._batches: Iterator[Any] | None = None
        self._first: Snapshot | None = None
        self._began: Snapshot | None = None

    def position(self) -> dict[str, Any]:
        stateful = is_stateful(self._loader) and self._batches is not None
        mine = {
            "loader": self._loader.state_dict() if stateful else None,
            "first": self._first,
            "began": self._began,
            "now": snapshot(self._loader),
        }
        shared = {"epoch": self.epoch, "taken": self.taken, "samples": self._samples}
        return shared | {"mine": PerRank(mine)}

    def resume(self, position: dict[str, Any]) -> None:
        """This draws random numbers, so the caller sets the generators afterwards."""
        self.epoch, mine = position["epoch"], position["mine"]
        if not self._has_epochs_left():
            return
        if mine and position["taken"] and mine["loader"] is not None and is_stateful(self._loader):
            self._loader.load_state_dict(mine["loader"])
            self._open()
            self.taken = position["taken"]
        else:
            self._replay(position, mine if mine and mine["began"] else None)
        # The loader's own generators decide the later epochs.
        rewind((mine or {}).get("now", {}), self._loader)

    def _replay(self, position: dict[str, Any], mine: dict[str, Any] | None) -> None:
        if mine:
            self._first = mine["first"]
            if self.epoch and getattr(self._loader, "persistent_workers", False):
                # Their first start draws a seed that later epochs do not.
                rewind(mine["first"], self._loader)
                self._open()
                self._batches = None
            rewind(mine["began"], self._loader)
        # With another world size or batch size, to the same number of samples.
        if wanted := position["taken"] * position["samples"] // self._samples:
            # By loading them, which also takes the workers' generators to where they were.
            self.taken = sum(1 for _ in islice(self._open(), wanted))

    def next(self, count: int) -> list[Any]:
        """Fewer only when the data has ended."""
        found: list[Any] = []
        while len(found) < count and self._has_epochs_left():
            batch = next(self._batches or self._open(), _END)
            if batch is not _END:
                found.append(batch)
                self.taken += 1
                continue
            if not self.taken and self._epochs is None:
                raise InputError(
                    f"The loader gave no batch in epoch {self.epoch}, with steps still to go. Give "
                    "one that can be iterated again, or give epochs too."
                )
            self.epoch, self.taken, self._batches = self.epoch + 1, 0, None
        return found

    def _has_epochs_left(self) -> bool:
        return self._epochs is None or self.epoch < self._epochs

    def _open(self) -> Iterator[Any]:
        loader = self._loader
        for owner in (loader, getattr(loader, "dataset", None), *_samplers(loader)):
            if callable(set_epoch := getattr(owner, "set_epoch", None)):
                set_epoch(self.epoch)
        self._began = snapshot(loader)
        self._first = self._first or self._began
        with workers.starting(loader):
            batches = iter(loader)
        self._batches = _drained(batches)
        return self._batches


def _drained(batches: Iterator[Any]) -> Iterator[Any]:
    """With next() alone, since some loaders' iterators restart on iter()."""
    while (batch := next(batches, _END)) is not _END:
        yield batch
