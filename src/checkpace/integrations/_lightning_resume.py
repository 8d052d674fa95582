"""What Lightning leaves out of a resume: each rank's generators, and a clean start of an epoch."""

import json
from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch, sized_len
from lightning.pytorch import Trainer

from checkpace._distributed.ranks import Ranks
from checkpace._store.state import rng

KEY = "checkpace"
"""In the checkpoint. It holds only what `weights_only=True` loads."""


def capture(ranks: Ranks, *, between_epochs: bool) -> dict[str, Any]:
    """On every rank. Only rank 0, which writes it, gets the generators."""

    def mine() -> str:
        # As one string, since the safe unpickler is slow over thousands of numbers a rank.
        return json.dumps({name: rng.encode(each) for name, each in rng.of_the_process().items()})

    generators: list[str] = []
    ranks.gather_and_broadcast(mine, generators.extend)
    return {"generators": generators, "between_epochs": between_epochs}


def set_epoch(trainer: Trainer, loader: Any) -> None:
    """Lightning does so only after it has made the first iterator, in the order of epoch 0."""
    if trainer.training:
        epochs: Any = trainer.fit_loop.epoch_progress.current
        _set_sampler_epoch(loader, epochs.processed)


def put_back(trainer: Trainer, kept: dict[str, Any]) -> None:
    """After the first iterator and the `on_train_start` hooks have drawn their numbers."""
    if kept.get("between_epochs"):
        _leave_the_epoch(trainer)
    # With another count of ranks no stream continues, and the script's own seeds stand.
    if len(generators := kept.get("generators", ())) == trainer.world_size:
        saved = json.loads(generators[trainer.global_rank])
        for name, each in rng.of_the_process().items():
            if name in saved and rng.fits(each, saved[name]):
                rng.restore(each, saved[name], None)


def _leave_the_epoch(trainer: Trainer) -> None:
    """Make the next epoch begin as any other does, with its hooks and a new iterator.

    Lightning would keep its first iterator and, under `max_steps`, re-enter the finished epoch.
    """
    loop = trainer.fit_loop
    loaders, fetcher = loop._combined_loader, loop._data_fetcher
    assert loaders is not None
    assert fetcher is not None
    # Under max_epochs it does not load these, though they hold the next epoch's shuffle.
    if states := loop._combined_loader_states_to_load:
        loop._combined_loader_states_to_load = []
        loaders._load_state_dicts(states)
        iter(fetcher)
    if all(
        hasattr(each, "load_state_dict") and sized_len(each) == trainer.num_training_batches
        for each in loaders.flattened
    ):
        # A sampler that takes up its place lazily would take it into the next epoch.
        next(fetcher, None)
    for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
        each.on_iteration_done()
