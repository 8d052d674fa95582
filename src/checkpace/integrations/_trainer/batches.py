"""Route the Trainer's batches through a DataPlace, and go back to a saved place."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from accelerate import skip_first_batches
from transformers import Trainer
from transformers.trainer_utils import has_length

from checkpace._run.data import loaders
from checkpace._run.data.passes import END
from checkpace._run.data.place import DataPlace
from checkpace._run.data.random_states import leaving_rng_alone
from checkpace.integrations._session import Session
from checkpace.integrations._trainer.hooks import TrainCall
from checkpace.integrations._trainer.progress import LoopProgress


class TrainingBatches:
    """The training loader of one call of `train`."""

    def __init__(
        self, call: TrainCall, session: Session, seed: int | None, *, accept_changes: bool
    ) -> None:
        self.has_run_out = False
        """Whether the loader has ended its pass. A stream does so with no warning."""
        self._trainer, self._session = call.trainer, session
        self._loader = loader = call.epoch_arguments["train_dataloader"]
        self.per_epoch = call.epoch_arguments["steps_in_epoch"] if has_length(loader) else None
        self.global_batch_size = loaders.global_batch_size(loader, session.ranks.size)
        self._place: DataPlace | None = None
        if not _script_keeps_the_place(self._trainer):
            self._place = DataPlace(
                loader, session.ranks, session.attempt.log, seed=seed, accept_changes=accept_changes
            )
        self._is_place_known = True
        """It is not in an epoch that was resumed by the count of its batches alone."""
        self._unused = 0
        """The batches that have been fetched since the last step."""

    def position(self) -> dict[str, Any] | None:
        if self._place and self._is_place_known:
            return self._place.position(unused=self._unused)
        return None

    def step_ended(self) -> None:
        self._unused = 0

    def end_epoch(self) -> None:
        self._unused = 0
        if self._place:
            self._place.end_epoch()

    def resume(self, progress: LoopProgress, position: dict[str, Any] | None) -> None:
        """Note where to go on from, and restate `progress` in batches of the present size."""
        if self._place and position:
            self._place.resume(position)
        else:
            self._is_place_known = False

        trainer = self._trainer
        batching = (
            self.global_batch_size,
            trainer.args.gradient_accumulation_steps,
            self.per_epoch,
        )
        if batching != (
            progress.global_batch_size,
            progress.accumulation,
            progress.batches_per_epoch,
        ):
            if progress.global_batch_size != self.global_batch_size:
                progress.batches = self._count_batches(progress.samples)
            progress.global_batch_size, progress.accumulation, progress.batches_per_epoch = batching
            if self.per_epoch and progress.batches >= self.per_epoch:
                progress.data_ended = True
            progress.count_extra_steps(trainer.state.global_step)

        if trainer.args.ignore_data_skip and not progress.data_ended:
            progress.batches = progress.samples = 0

    def new_epoch(self) -> Iterable[Any]:
        """Return what stands in for the loader in an epoch that is trained from its start."""
        self._is_place_known, self.has_run_out = True, False
        return _Loader(self._loader, self)

    def open_epoch(self) -> Iterator[Any]:
        batches = self._place.open_epoch() if self._place else iter(self._loader)
        return self._noted(batches)

    def rest_of_epoch(self, progress: LoopProgress) -> Iterator[Any] | None:
        """Return the batches that the saved epoch has left, or None if it has none."""
        _set_epoch(self._loader, progress.epoch)
        if self._place and self._is_place_known:
            batches = self._place.open_epoch()
            first = next(batches, END)
        else:
            # This is the Trainer's own way, which is exact for a sampler that the epoch seeds.
            skip = getattr(self._trainer, "get_resumed_dataloader", skip_first_batches)
            with leaving_rng_alone():
                rest = skip(self._loader, progress.batches)
                _set_epoch(rest, progress.epoch)
                batches = iter(rest)
                first = next(batches, END)
        if first is END:
            return None
        return self._noted(batches, ahead=[first])

    def _noted(self, batches: Iterator[Any], ahead: Iterable[Any] = ()) -> Iterator[Any]:
        # A `for` would call `iter`, on which some loaders' iterators start again.
        for batch in chain(ahead, _until_end(batches)):
            self._unused += 1
            self._session.attempt.resume_check.note_batch(batch)
            yield batch
        self.has_run_out = True

    def _count_batches(self, samples: int) -> int:
        """Count the batches that an epoch is shorter by, once it has used these samples."""
        size, dataset = self.global_batch_size, getattr(self._loader, "dataset", None)
        if self.per_epoch and has_length(dataset):
            total = len(dataset)
            to_whole = math.floor if self._trainer.args.dataloader_drop_last else math.ceil
            if to_whole(total / size) == self.per_epoch:
                return int(self.per_epoch - to_whole(max(total - samples, 0) / size))
        return samples // size


class _Loader:
    """Looks like the loader, so that the Trainer sets its epoch in its own way."""

    def __init__(self, loader: Any, batches: TrainingBatches) -> None:
        self._loader, self._batches = loader, batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches.open_epoch()

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def _until_end(batches: Iterator[Any]) -> Iterator[Any]:
    while (batch := next(batches, END)) is not END:
        yield batch


def _set_epoch(loader: Any, epoch: int) -> None:
    """Set the epoch where the Trainer would. Setting it elsewhere could change the order."""
    sharded_sampler = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)
    for owner in (loader, sharded_sampler):
        if set_epoch := getattr(owner, "set_epoch", None):
            set_epoch(epoch)


def _script_keeps_the_place(trainer: Any) -> bool:
    """Tell whether the script has turned the Trainer's way of resuming off, or has replaced it."""
    own, stock = (
        getattr(kind, "get_resumed_dataloader", None) for kind in (type(trainer), Trainer)
    )
    return bool(trainer.args.ignore_data_skip) or own is not stock
