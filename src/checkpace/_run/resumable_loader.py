"""Take batches from a loader over several epochs, from a position that can be saved."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from checkpace._core.errors import InputError
from checkpace._run.data import loaders
from checkpace._run.data.passes import END
from checkpace._run.data.place import DataPlace
from checkpace._store.per_rank import PerRank


class ResumableLoader:
    """Counts a loader's epochs. Its `DataPlace` keeps the place within one."""

    def __init__(self, loader: Any, place: DataPlace, epochs: int | None) -> None:
        self.epoch = 0
        self._loader, self._place, self._epochs = loader, place, epochs
        self._batches: Iterator[Any] | None = None
        self._is_resumed_epoch = False
        self._final_position: Mapping[str, Any] | None = None

    @property
    def taken(self) -> int:
        """The number of batches taken in this epoch."""
        return self._place.taken if self._batches else 0

    def take(self, count: int) -> list[Any]:
        """Return the next `count` batches, or fewer if the last epoch ends first."""
        batches: list[Any] = []
        while len(batches) < count and self._has_epochs_left():
            batch = next(self._batches or self._open_epoch(), END)
            if batch is not END:
                batches.append(batch)
            elif self.taken == 0 and self._epochs is None and not self._is_resumed_epoch:
                raise InputError(
                    f"The loader gave no batch in epoch {self.epoch}, with steps still to go. Give "
                    "one that can be iterated again, or give epochs too."
                )
            else:
                self.epoch, self._batches, self._is_resumed_epoch = self.epoch + 1, None, False
        return batches

    def position(self, unused: int = 0) -> dict[str, Any]:
        """Describe the place in the data, as it was before the last `unused` batches."""
        position = dict(self._final_position or self._place.position(unused))
        return position | {"epoch": self.epoch, "states": PerRank(position.get("states"))}

    def resume(self, position: Mapping[str, Any]) -> None:
        """Go to a saved position. Every rank calls this together."""
        self.epoch = position["epoch"]
        if not self._has_epochs_left():
            self._final_position = position
            return
        self._place.resume(position)
        self._open_epoch()
        self._is_resumed_epoch = True

    def skip(self, count: int) -> None:
        """Pass over the first `count` batches, for a checkpoint that holds no position."""
        # A stream tells its length only by ending.
        with suppress(TypeError, NotImplementedError, ZeroDivisionError):
            self.epoch, count = divmod(count, len(self._loader))
        for _ in range(count):
            if not self.take(1):
                return

    def _has_epochs_left(self) -> bool:
        return self._epochs is None or self.epoch < self._epochs

    def _open_epoch(self) -> Iterator[Any]:
        loaders.set_epoch(self._loader, self.epoch)
        self._batches = self._place.open_epoch()
        return self._batches
