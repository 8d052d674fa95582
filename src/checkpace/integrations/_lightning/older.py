"""Resume from a checkpoint with no snapshots: Lightning's own, or one that holds only generators.

Lightning's own way of restarting stands. This adds what can be added without knowing more.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch, sized_len
from lightning.pytorch import Trainer

from checkpace._run.data import loaders
from checkpace._run.data.random_states import set_rng_states
from checkpace.integrations._lightning import progress
from checkpace.integrations._lightning.patches import overridden


@contextmanager
def setting_epochs(trainer: Trainer) -> Iterator[None]:
    """Tell new loaders their epoch. Lightning opens them first, in the order of epoch 0."""
    loop = trainer.fit_loop
    load_states = loop._load_combined_loader_states

    def load_states_and_set_epochs() -> None:
        load_states()
        for loader in _loaders(trainer):
            _set_sampler_epoch(loader, trainer.current_epoch)

    with overridden(loop, "_load_combined_loader_states", load_states_and_set_epochs):
        yield


def skip_used_batches(trainer: Trainer) -> None:
    """Pass over the batches that the saved epoch had used, which Lightning would give again."""
    loop: Any = trainer.fit_loop
    epochs, used = loop.epoch_progress.current, loop.epoch_loop.batch_progress.current.processed
    is_mid_epoch = epochs.started > epochs.processed and used < loop.max_batches
    # Any other loader may have found its own place, from a state_dict or from the step.
    are_plain = all(
        loaders.has_known_order(loader) and not loaders.has_state(loader)
        for loader in _loaders(trainer)
    )
    if is_mid_epoch and are_plain:
        for _ in range(used):
            next(loop._combined_loader, None)


def put_back(trainer: Trainer, stored: dict[str, Any]) -> None:
    """Restore the generators, once the loaders and `on_train_start` have drawn their numbers."""
    if stored.get("between_epochs"):
        _leave_the_epoch(trainer)
    # With another number of ranks no stream continues, and the script's own seeds stand.
    if len(generators := stored.get("generators", ())) == trainer.world_size:
        set_rng_states(json.loads(generators[trainer.global_rank]))


def _leave_the_epoch(trainer: Trainer) -> None:
    """Make the next epoch begin as any other does, with its hooks and a new iterator.

    Lightning would keep its first iterator and, under `max_steps`, enter the finished epoch again.
    """
    loop: Any = trainer.fit_loop
    # Under max_epochs it does not load these, though they hold the next epoch's shuffle.
    if states := loop._combined_loader_states_to_load:
        loop._combined_loader_states_to_load = []
        loop._combined_loader._load_state_dicts(states)
        iter(loop._data_fetcher)
    if all(
        hasattr(loader, "load_state_dict") and sized_len(loader) == trainer.num_training_batches
        for loader in _loaders(trainer)
    ):
        # A sampler that takes up its place lazily would take it into the next epoch.
        next(loop._data_fetcher, None)
    progress.forget_restart(trainer)


def _loaders(trainer: Trainer) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened
