"""Wrap the methods of Lightning's loops, where it has no public hook."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import lightning
from lightning.pytorch import Callback, Trainer

from checkpace._core.errors import InputError

_PRIVATE_NAMES = (
    "_checkpoint_connector._restore_modules_and_callbacks",
    "_checkpoint_connector.dump_checkpoint",
    "_checkpoint_connector._loaded_checkpoint",
    "_checkpoint_connector.restore_model",
    "_checkpoint_connector.restore_training_state",
    "_logger_connector._first_loop_iter",
    "_signal_connector._original_handlers",
    "_signal_connector.register_signal_handlers",
    "_val_check_time_interval",
    "fit_loop._can_stop_early",
    "fit_loop._combined_loader",
    "fit_loop._combined_loader_states_to_load",
    "fit_loop._data_fetcher",
    "fit_loop._load_combined_loader_states",
    "fit_loop._should_reload_train_dl",
    "fit_loop._skip_backward",
    "fit_loop.advance",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop._num_ready_batches_reached",
    "fit_loop.epoch_loop._results.update_metrics",
    "fit_loop.epoch_loop._should_accumulate",
    "fit_loop.epoch_loop._should_check_val_fx",
    "fit_loop.epoch_loop.advance",
    "fit_loop.epoch_loop.on_advance_end",
    "fit_loop.epoch_loop.on_run_start",
    "fit_loop.epoch_loop.val_loop._combined_loader",
    "fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch",
    "fit_loop.epoch_loop.val_loop._should_reload_val_dl",
    "fit_loop.epoch_loop.val_loop._on_evaluation_model_train",
    "fit_loop.epoch_loop.val_loop.setup_data",
    "fit_loop.on_advance_end",
    "fit_loop.on_iteration_done",
    "fit_loop.on_run_end",
    "fit_loop.on_run_start",
    "fit_loop.setup_data",
)


def check_version(trainer: Trainer) -> None:
    """Refuse a release of Lightning that has moved something that the callback relies on."""
    for name in _PRIVATE_NAMES:
        try:
            attrgetter(name)(trainer)
        except AttributeError:
            raise InputError(
                f"Lightning {lightning.__version__} has no Trainer.{name}, which checkpace needs "
                "to save and resume exactly. Install lightning 2.6, or a newer checkpace."
            ) from None


class Patches:
    """The methods that are wrapped during one fit. `remove` puts them all back."""

    def __init__(self, trainer: Trainer, callback: Callback) -> None:
        self._trainer, self._callback = trainer, callback
        self._undo = ExitStack()

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Have `wrapper` called in place of a method, with that method as its first argument."""
        original = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            # The Tuner takes the callbacks away while it runs its trials in the same loops.
            if self._callback not in callbacks_of(self._trainer):
                return original(*args, **kwargs)
            return wrapper(original, *args, **kwargs)

        self._undo.enter_context(overridden(owner, name, call))

    def remove(self) -> None:
        self._undo.close()


@dataclass
class _Override:
    """A function that stands in for a method of one object."""

    owner: object
    name: str
    function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker is sent the trainer if its data refers to it. It gets the stock method.
        return getattr, (self.owner, self.name)


def overridden(
    owner: object, name: str, function: Callable[..., Any]
) -> AbstractContextManager[None]:
    """Call `function` in place of one object's method, until the block ends."""
    return replaced(owner, name, _Override(owner, name, function))


@contextmanager
def replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    """Give one object another value for an attribute, until the block ends."""
    attributes = vars(owner)
    had_its_own, original = name in attributes, attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if had_its_own:
            attributes[name] = original
        else:
            attributes.pop(name, None)


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined, no-any-return]


def do_nothing(*_: Any) -> None:
    """Stand in for a method whose work has been done already."""


def is_lightnings(code: Any) -> bool:
    """Tell whether a class or a function is part of Lightning, or of its callback here."""
    module = getattr(code, "__module__", None) or ""
    return module.startswith(("lightning.", "checkpace."))


def has_own_hook(trainer: Trainer, *names: str) -> bool:
    """Tell whether the module or a callback has one of these hooks that is not Lightning's."""
    owners = (trainer.lightning_module, *callbacks_of(trainer))
    hooks = [getattr(owner, name, None) for owner in owners for name in names]
    return any(hook and not is_lightnings(hook) for hook in hooks)
