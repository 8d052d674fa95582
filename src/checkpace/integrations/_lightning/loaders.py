"""Keep this rank's place in the loaders, and make them again as the first launch made them."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import msgspec
import torch
from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.fabric.utilities.seed import pl_worker_init_function
from lightning.pytorch import Trainer

from checkpace._core.findings import FindingLog
from checkpace._distributed.ranks import Ranks
from checkpace._pacing import workers
from checkpace._pacing.signals import Signal
from checkpace._run.data.loaders import has_persistent_workers, is_indexed
from checkpace._run.data.own_state import Attributes, OwnState
from checkpace._run.data.place import DataPlace
from checkpace.integrations._lightning import progress
from checkpace.integrations._lightning.origins import Origin, note_origin, repeating
from checkpace.integrations._lightning.patches import Patches, replaced


class _Tracked:
    """Stands in for one training loader inside Lightning's iterator, and keeps its place."""

    def __init__(self, loader: Any, place: DataPlace) -> None:
        self.loader, self.place = loader, place
        self.is_spent = False
        """Whether this epoch will take no more from it."""
        self.stays_shut = False
        """Whether to give nothing for now, and leave the loader untouched."""

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if self.stays_shut:
            return iter(())
        self.is_spent = False
        return self._noting_the_end(self.place.open_epoch())

    def _noting_the_end(self, batches: Iterator[Any]) -> Iterator[Any]:
        yield from batches
        self.is_spent = True


class Loaders:
    """The training and validation loaders of one fit. The script goes on seeing its own."""

    def __init__(
        self,
        trainer: Trainer,
        patches: Patches,
        ranks: Ranks,
        signals: tuple[Signal, ...],
        *,
        accept_changes: bool,
    ) -> None:
        self.log = FindingLog()
        self.waits_for_resume = False
        """Whether a checkpoint's place is still to come, so that no loader should be read."""
        self._trainer, self._signals = trainer, signals
        self._loop: Any = trainer.fit_loop
        self._val_loop: Any = trainer.fit_loop.epoch_loop.val_loop
        self._new_place = partial(
            DataPlace,
            ranks=ranks,
            log=self.log,
            seed=torch.initial_seed(),
            accept_changes=accept_changes,
        )
        self._tracked: list[_Tracked] = []
        self._val_attributes: list[Attributes] = []
        self._origins: dict[str, Origin] = {}
        self._stock_class: tuple[Any, type] | None = None
        patches.wrap(trainer.strategy, "process_dataloader", self._shield_workers)
        patches.wrap(self._loop, "setup_data", self._set_up_training)
        patches.wrap(self._val_loop, "setup_data", self._set_up_validation)
        # This is the last thing that Lightning does before it opens new loaders.
        patches.wrap(self._loop, "_load_combined_loader_states", self._track)

    def close(self) -> None:
        if self._stock_class:
            combined, stock_class = self._stock_class
            combined.__class__ = stock_class
            self._stock_class = None

    def end_epoch(self) -> None:
        """Spare a resume the replay of an epoch that is over."""
        for tracked in self._tracked:
            # A stream that was not read to its end may go on from there in the next epoch.
            if is_indexed(tracked.loader):
                tracked.place.end_epoch()
                tracked.is_spent = True

    def capture(self, *, is_epoch_over: bool) -> dict[str, Any]:
        fetcher = self._loop._data_fetcher
        # With no length to go by, Lightning fetches a batch ahead to know which is the last.
        ahead = len(getattr(fetcher, "batches", ()))
        if is_epoch_over:
            self.end_epoch()
        training = [
            {
                "position": tracked.place.position(unused=0 if tracked.is_spent else ahead),
                "is_in_epoch": tracked.place.is_in_epoch,
                "is_spent": tracked.is_spent,
                "behind": tracked.place.batches_behind,
            }
            for tracked in self._tracked
        ]
        validation = [
            {"own": msgspec.json.encode(attributes.read()).decode(), "has_workers": _runs(loader)}
            for loader, attributes in zip(self._validation(), self._val_attributes, strict=False)
        ]
        return {
            "origins": dict(self._origins),
            "training": training,
            "is_epoch_over": is_epoch_over,
            "fetched": fetcher.fetched,
            "cycled": list(getattr(self._loop._combined_loader._iterator, "_consumed", ())),
            "validation": validation,
            "validation_epoch": self._val_loop._last_val_dl_reload_epoch,
        }

    def make_anew(self) -> None:
        """Make the training loaders, even if the script has had them made before the load."""
        if self._loop._combined_loader is not None:
            self._loop._combined_loader.reset()
            self._loop._combined_loader = None
        self._loop.setup_data()

    def make_again(self, saved: Mapping[str, Any], *, same_ranks: bool) -> Callable[[], None]:
        """Make the saved loaders, unopened. Call the result once their place has been found."""
        origins = saved["origins"]
        # These are rank 0's alone.
        self._loop._combined_loader_states_to_load = []
        catching_up = ExitStack()
        # They are in the order in which the first launch made them.
        for kind, origin in origins.items():
            with repeating(self._trainer, origin, same_ranks=same_ranks) as catch_up:
                if kind == "training":
                    self.make_anew()
                else:
                    self._make_validation_anew()
            catching_up.callback(catch_up)
        self._val_loop._last_val_dl_reload_epoch = saved["validation_epoch"]
        self._origins = dict(origins)
        return catching_up.close

    def _make_validation_anew(self) -> None:
        self._val_loop._combined_loader = None
        self._trainer.validating = True
        self._val_loop.setup_data()
        self._trainer.training = True

    def go_back_to(self, saved: Mapping[str, Any], *, same_ranks: bool) -> None:
        """Open the loaders at the saved place. Every rank does so together."""
        fetcher, combined = self._loop._data_fetcher, self._loop._combined_loader
        self.waits_for_resume = False
        for tracked in self._tracked:
            tracked.stays_shut = False
        pairs = list(zip(self._tracked, saved["training"], strict=False))
        for tracked, record in pairs:
            if not same_ranks and not record["is_spent"]:
                # The saved place is rank 0's, so the other ranks' samplers have not been told.
                _set_sampler_epoch(tracked.loader, self._trainer.current_epoch)
            tracked.place.resume(record["position"])
            if record["is_spent"] and record["is_in_epoch"]:
                # The loader had come to its end, and may have changed its state there.
                next(iter(tracked), None)
            tracked.stays_shut = tracked.is_spent = record["is_spent"]
        if saved["is_epoch_over"]:
            self._loop.epoch_loop.batch_progress.is_last_batch = True
            for tracked, _ in pairs:
                iter(tracked)
        else:
            iter(fetcher)
            fetcher.fetched = saved["fetched"]
            combined._iterator._idx = saved["fetched"]
            if len(saved["cycled"]) == len(self._tracked):
                combined._iterator._consumed = list(saved["cycled"])
            self._recount(pairs)
        for tracked in self._tracked:
            tracked.stays_shut = False

        for loader, attributes, record in zip(
            self._validation(), self._val_attributes, saved["validation"], strict=False
        ):
            if record["has_workers"] and not _runs(loader):
                # Starting them draws a seed, which the next validation would not have drawn.
                iter(loader)
            attributes.write(msgspec.json.decode(record["own"], type=OwnState))

    def _recount(self, pairs: list[tuple[_Tracked, Any]]) -> None:
        """Count the epoch's batches anew, if the batch size or the number of ranks has changed."""
        epoch_loop, fetcher = self._loop.epoch_loop, self._loop._data_fetcher
        batch_progress = epoch_loop.batch_progress
        unspent = [(t.place.batches_behind, r["behind"]) for t, r in pairs if not r["is_spent"]]
        if all(now == then for now, then in unspent):
            return
        behind = max(now for now, _ in unspent)
        fetcher.fetched = behind
        trained = min(behind - len(getattr(fetcher, "batches", ())), self._loop.max_batches)
        batch_progress.current.increment_by(trained - batch_progress.current.ready)
        if progress.is_epoch_over(self._trainer):
            epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    def _validation(self) -> list[Any]:
        combined = self._val_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    def _set_up_training(self, set_up: Callable[[], None]) -> None:
        if self._loop._combined_loader is None or self._loop._should_reload_train_dl:
            self._origins.pop("training", None)
            self._origins["training"] = note_origin(self._trainer)
        set_up()

    def _set_up_validation(self, set_up: Callable[[], None]) -> None:
        if self._val_loop._combined_loader is not None and not self._val_loop._should_reload_val_dl:
            return
        origin, before = note_origin(self._trainer), self._validation()
        set_up()
        if loaders := self._validation():
            self._origins.pop("validation", None)
            self._origins["validation"] = origin
            if list(map(id, loaders)) != list(map(id, before)):
                self._val_attributes = [Attributes(loader) for loader in loaders]

    def _track(self, load_states: Callable[[], None]) -> None:
        """Make Lightning's combination of the loaders read each one through its `_Tracked`."""
        combined = self._loop._combined_loader
        known = {id(tracked.loader): tracked for tracked in self._tracked}
        self._tracked = stand_ins = [
            known.pop(id(loader))
            if id(loader) in known
            else _Tracked(loader, self._new_place(loader))
            for loader in combined.flattened
        ]
        for tracked in stand_ins:
            tracked.stays_shut = self.waits_for_resume
        self.close()
        stock_class = type(combined)

        def open_tracked(combined: Any) -> Any:
            with replaced(combined, "_flattened", stand_ins):
                return stock_class.__iter__(combined)

        def reduce(combined: Any, protocol: int) -> tuple[Any, ...]:
            return stock_class, (combined.iterables, combined._mode)

        # Python looks such methods up on the class, and never on the object.
        self._stock_class = (combined, stock_class)
        methods = {"__iter__": open_tracked, "__reduce_ex__": reduce}
        combined.__class__ = type(stock_class.__name__, (stock_class,), methods)
        load_states()

    def _shield_workers(self, process: Callable[[Any], Any], loader: Any) -> Any:
        loader = process(loader)
        # Lightning seeds only the workers that have no function of their own, as ours would be.
        if os.environ.get("PL_SEED_WORKERS") == "1" and not getattr(loader, "worker_init_fn", True):
            loader.worker_init_fn = partial(pl_worker_init_function, rank=self._trainer.global_rank)
        return workers.protect(loader, signals=self._signals)


def _runs(loader: Any) -> bool:
    """Tell whether a loader has persistent workers that have been started."""
    return has_persistent_workers(loader) and getattr(loader, "_iterator", None) is not None
