"""Take batches from a loader over several epochs, from a position that can be saved."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from checkpace._core.errors import InputError
from checkpace._pacing import workers
from checkpace._store.per_rank import PerRank
from checkpace._store.state import rng
from checkpace._store.state.holders import is_stateful

RngStates = dict[str, Any]
"""The encoded states of some random generators, by name."""
_END = object()


class ResumableLoader:
    """Wraps a loader, counts its epochs and batches, and finds its place again after a restore."""

    def __init__(self, loader: Iterable[Any], epochs: int | None, world_size: int) -> None:
        self.epoch = 0
        self.taken = 0
        """The number of batches taken in this epoch."""
        self._loader: Any = loader
        self._epochs = epochs
        self._global_batch_size = world_size * _batch_size(loader)
        self._batches: Iterator[Any] | None = None
        self._rng_at_first_epoch: RngStates | None = None
        self._rng_at_this_epoch: RngStates | None = None

    def take(self, count: int) -> list[Any]:
        """Return the next `count` batches, or fewer if the last epoch ends first."""
        batches: list[Any] = []
        while len(batches) < count and self._has_epochs_left():
            batch = next(self._batches or self._open_epoch(), _END)
            if batch is not _END:
                batches.append(batch)
                self.taken += 1
            elif self.taken == 0 and self._epochs is None:
                raise InputError(
                    f"The loader gave no batch in epoch {self.epoch}, with steps still to go. Give "
                    "one that can be iterated again, or give epochs too."
                )
            else:
                self.epoch, self.taken, self._batches = self.epoch + 1, 0, None
        return batches

    def position(self) -> dict[str, Any]:
        """Describe the place in the data. Checkpoints store these keys, so they must not change."""
        has_state = is_stateful(self._loader) and self._batches is not None
        this_rank = {
            "loader": self._loader.state_dict() if has_state else None,
            "first": self._rng_at_first_epoch,
            "began": self._rng_at_this_epoch,
            "now": get_rng_states(self._loader),
        }
        return {
            "epoch": self.epoch,
            "taken": self.taken,
            "samples": self._global_batch_size,
            "mine": PerRank(this_rank),
        }

    def resume(self, position: dict[str, Any]) -> None:
        """Go to a saved position. This draws random numbers, so set the generators afterwards."""
        self.epoch = position["epoch"]
        if not self._has_epochs_left():
            return
        # After a change of world size, a rank has no part of its own.
        this_rank = position["mine"] or {}
        if position["taken"] and this_rank.get("loader") is not None and is_stateful(self._loader):
            self._loader.load_state_dict(this_rank["loader"])
            self._open_epoch()
            self.taken = position["taken"]
        else:
            if this_rank.get("began"):
                self._rewind_to_start_of_epoch(this_rank)
            self._skip_samples(position["taken"] * position["samples"])
        # The loader's own generators decide the order of the later epochs.
        set_rng_states(this_rank.get("now", {}), self._loader)

    def _rewind_to_start_of_epoch(self, this_rank: dict[str, Any]) -> None:
        """Set the generators as they were when the saved epoch began, so that it shuffles alike."""
        self._rng_at_first_epoch = this_rank["first"]
        if self.epoch and getattr(self._loader, "persistent_workers", False):
            # Persistent workers draw a seed when they first start, and none in later epochs.
            set_rng_states(this_rank["first"], self._loader)
            self._open_epoch()
            self._batches = None
        set_rng_states(this_rank["began"], self._loader)

    def _skip_samples(self, samples: int) -> None:
        """Load and drop batches, which also takes the workers' generators to where they were."""
        # It counts in samples, since the world size or the batch size may have changed.
        if batches := samples // self._global_batch_size:
            self.taken = sum(1 for _ in islice(self._open_epoch(), batches))

    def _has_epochs_left(self) -> bool:
        return self._epochs is None or self.epoch < self._epochs

    def _open_epoch(self) -> Iterator[Any]:
        """Start a pass over the loader, and remember the generators that decide its order."""
        loader = self._loader
        for owner in (loader, getattr(loader, "dataset", None), *_samplers(loader)):
            set_epoch = getattr(owner, "set_epoch", None)
            if callable(set_epoch):
                set_epoch(self.epoch)
        self._rng_at_this_epoch = get_rng_states(loader)
        if not self._rng_at_first_epoch:
            self._rng_at_first_epoch = self._rng_at_this_epoch
        with workers.starting(loader):
            batches = iter(loader)
        self._batches = _without_restart(batches)
        return self._batches


def get_rng_states(loader: Any = None) -> RngStates:
    """Read the states of the process's random generators, and of the loader's own."""
    return {name: rng.encode(generator) for name, generator in _generators(loader).items()}


def set_rng_states(saved: RngStates, loader: Any = None) -> None:
    """Put back the states that `get_rng_states` gave."""
    for name, generator in _generators(loader).items():
        if name in saved:
            rng.restore(generator, saved[name], None)


def _generators(loader: Any) -> dict[str, Any]:
    """Find every generator that a loader's order and its workers' seeds can come from."""
    generators = dict(rng.of_the_process())
    for number, owner in enumerate([loader, *_samplers(loader)]):
        generator = getattr(owner, "generator", None)
        if rng.is_generator(generator):
            generators[f"loader{number}"] = generator
    return generators


def _samplers(loader: Any) -> list[Any]:
    """List the loader's sampler, its batch sampler and that one's sampler. Any may be None."""
    sampler = getattr(loader, "sampler", None)
    batch_sampler = getattr(loader, "batch_sampler", None)
    return [sampler, batch_sampler, getattr(batch_sampler, "sampler", None)]


def _batch_size(loader: Any) -> int:
    for owner in (loader, *_samplers(loader)):
        if size := getattr(owner, "batch_size", None):
            return int(size)
    return 1


def _without_restart(batches: Iterator[Any]) -> Iterator[Any]:
    """Pass the batches on by `next` alone, since some loaders' iterators restart on `iter`."""
    while (batch := next(batches, _END)) is not _END:
        yield batch
