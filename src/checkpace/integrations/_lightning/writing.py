"""Call Lightning's own save, and find out early whether it can work."""

import io
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch import serialization
from torch.utils._pytree import tree_map_only

from checkpace._core.errors import SaveError
from checkpace.integrations._lightning.patches import is_lightnings
from checkpace.integrations._write_errors import errors_deferred

FILE = "checkpoint.ckpt"


def is_sharded(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy | ModelParallelStrategy)


class _DirectCheckpointIO(TorchCheckpointIO):
    """Gives `torch.save` the path, where Lightning's own would build the whole file in memory."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        torch.save(checkpoint, path)


def needs_files_now(trainer: Trainer) -> str | None:
    """Name any of the script's own code that takes part in a save, and so may read its files."""
    for owner in (trainer, trainer.strategy, _innermost_plugin(trainer)):
        if not is_lightnings(owner.save_checkpoint):
            return f"{type(owner).__name__}.save_checkpoint"
    return None


def _innermost_plugin(trainer: Trainer) -> Any:
    plugin: Any = trainer.strategy.checkpoint_io
    while type(plugin) is AsyncCheckpointIO and plugin.checkpoint_io:
        plugin = plugin.checkpoint_io
    return plugin


@contextmanager
def _writing_directly(trainer: Trainer) -> Iterator[None]:
    """Stand in for Lightning's own plugin, and leave any other in place."""
    strategy, plugin = trainer.strategy, trainer.strategy.checkpoint_io
    if type(_innermost_plugin(trainer)) is not TorchCheckpointIO:
        yield
        return
    strategy.checkpoint_io = _DirectCheckpointIO()
    try:
        yield
    finally:
        strategy.checkpoint_io = plugin


def write(trainer: Trainer, folder: Path) -> None:
    # Only rank 0 writes, and if it fails it must still meet the others at Lightning's barrier.
    deferring = errors_deferred(trainer.strategy, "save_checkpoint")
    try:
        with _writing_directly(trainer), nullcontext() if is_sharded(trainer) else deferring:
            trainer.save_checkpoint(folder / FILE, weights_only=False)
        # This plugin returns before it has written, and its teardown is its only wait.
        if isinstance(plugin := trainer.strategy.checkpoint_io, AsyncCheckpointIO):
            plugin.teardown()
    except OSError as error:
        # Lightning writes a temporary file and then moves it. Each retry would leave one behind.
        if error.filename2 != str(folder / FILE):
            raise
        Path(error.filename).unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, error.filename2) from None


def rehearse(checkpoint: dict[str, Any]) -> list[str]:
    """Pickle all of a checkpoint but its tensors, and raise if that fails.

    Returns the classes in it that PyTorch would not load with `weights_only=True`.
    """
    light = tree_map_only(torch.Tensor, lambda _: None, checkpoint)
    file = io.BytesIO()
    try:
        serialization.save(light, file)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise SaveError(
            f"checkpoint{_place_of_failure(light)} cannot be saved: {error}. Keep it out of the "
            "state_dict or the on_save_checkpoint that puts it there, or store plain values."
        ) from error
    file.seek(0)
    return sorted(serialization.get_unsafe_globals_in_checkpoint(file))


def _place_of_failure(value: Any) -> str:
    """Give the keys that lead to the first value that cannot be pickled."""
    if isinstance(value, Mapping):
        items = list(value.items())
    elif isinstance(value, list | tuple):
        items = list(enumerate(value))
    else:
        return ""
    for key, item in items:
        try:
            serialization.save(item, io.BytesIO())
        except (pickle.PicklingError, AttributeError, TypeError):
            return f"[{key!r}]{_place_of_failure(item)}"
    return ""
