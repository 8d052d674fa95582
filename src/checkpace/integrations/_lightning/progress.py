"""Read and set the counters of Lightning's loops, and enter them in the middle of an epoch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar, StochasticWeightAveraging

from checkpace.integrations._lightning.patches import callbacks_of, do_nothing, overridden, replaced


def counters(trainer: Trainer) -> dict[str, Any]:
    """Copy the counts of epochs, batches and steps."""
    loop = trainer.fit_loop
    # Otherwise it would ask the loaders for their states too.
    with replaced(loop, "_combined_loader", None):
        return loop.state_dict()


def set_counters(trainer: Trainer, saved: dict[str, Any]) -> None:
    trainer.fit_loop.load_state_dict(saved)


@contextmanager
def counters_at(trainer: Trainer, earlier: dict[str, Any]) -> Iterator[None]:
    """Let a block see the epoch and the step of an earlier moment."""
    now = counters(trainer)
    set_counters(trainer, earlier)
    try:
        yield
    finally:
        set_counters(trainer, now)


def forget_restart(trainer: Trainer) -> None:
    """Turn off Lightning's own guesses at where a checkpoint was saved, which skip some work."""
    loop = trainer.fit_loop
    for part in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
        part.on_iteration_done()


def is_epoch_over(trainer: Trainer) -> bool:
    """Tell whether the epoch's last batch has been trained on."""
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def is_last_step(trainer: Trainer) -> bool:
    """Tell whether the batch that has just been trained on is the last that the limits allow."""
    is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    return reached(trainer.global_step, trainer.max_steps) or (
        is_last_epoch and is_epoch_over(trainer)
    )


def reached(count: int, limit: int | None) -> bool:
    return limit is not None and 0 <= limit <= count


def is_validation_due(trainer: Trainer) -> bool:
    loop: Any = trainer.fit_loop
    return bool(loop.epoch_loop._should_check_val_fx(loop._data_fetcher))


def is_accumulating(trainer: Trainer) -> bool:
    """Tell whether Lightning holds gradients back for a later step."""
    is_automatic = trainer.lightning_module.automatic_optimization
    return is_automatic and trainer.fit_loop.epoch_loop._should_accumulate()


def reenter_epoch(trainer: Trainer) -> None:
    """Tell those of Lightning's callbacks that forget it on a resume that an epoch has begun.

    Others are not told twice. What they did at the epoch's start is in the checkpoint.
    """
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    settings = [dict(group) for group in groups]
    for callback in callbacks_of(trainer):
        if isinstance(callback, ProgressBar | StochasticWeightAveraging):
            callback.on_train_epoch_start(trainer, trainer.lightning_module)
    # Stochastic weight averaging has made its scheduler again, which sets the rates.
    for group, saved in zip(groups, settings, strict=True):
        group.update(saved)


def finish_batch(trainer: Trainer, *, validate: bool) -> None:
    """Do what follows a batch: the validation, and the plateau schedulers' step."""
    loop: Any = trainer.fit_loop
    validate = validate and trainer.enable_validation
    with overridden(loop.epoch_loop, "_should_check_val_fx", lambda _: validate):
        loop.epoch_loop.on_advance_end(loop._data_fetcher)


def finish_epoch(trainer: Trainer) -> None:
    """Train on the rest of the epoch, without starting it again, and run its last hooks."""
    loop = trainer.fit_loop
    with (
        overridden(loop.epoch_loop, "reset", do_nothing),
        overridden(loop.epoch_loop, "on_run_start", do_nothing),
    ):
        loop.advance()
    loop.on_advance_end()
