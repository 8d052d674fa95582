"""Reach the Trainer from inside a callback, and wrap its methods while it trains.

A callback is given neither its Trainer nor the folder that was resumed. Both are variables of the
method that calls it, so they are read from that method's frame.
"""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import transformers
from transformers import Trainer

from checkpace._core.errors import InputError

_PRIVATE_METHODS = (
    "_evaluate",
    "_finalize_training",
    "_get_output_dir",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_maybe_log_save_evaluate",
    "_push_from_checkpoint",
    "_run_epoch",
    "_save_checkpoint",
)
_LOOP_CALLS = {"_run_epoch", "_finalize_training"}
_EPOCH_ARGUMENTS = {
    "epoch",
    "ignore_keys_for_eval",
    "model",
    "num_update_steps_per_epoch",
    "resume_from_checkpoint",
    "start_time",
    "steps_in_epoch",
    "train_dataloader",
    "trial",
}


class TrainCall(NamedTuple):
    """One call of a Trainer's `train`, as it is about to begin its epochs."""

    trainer: Any
    resumed: Path | None
    """The folder that it has loaded."""
    epoch_arguments: dict[str, Any]
    """What it would give `_run_epoch`, apart from the epoch's number."""


def calling_trainer() -> Any:
    """Return the Trainer that is calling a callback, or None if something else is."""
    frame = _trainers_frame("args")
    return frame.f_locals["self"] if frame else None


def current_train_call() -> TrainCall:
    """Describe the call that is in `on_train_begin`, or refuse a loop that cannot be wrapped."""
    frame = _trainers_frame("resume_from_checkpoint")
    if frame and all(hasattr(Trainer, name) for name in _PRIVATE_METHODS):
        variables = frame.f_locals
        names = set(inspect.signature(Trainer._run_epoch).parameters) - {"self"}
        known = names >= _EPOCH_ARGUMENTS and names - {"epoch"} <= variables.keys()
        if known and set(frame.f_code.co_names) >= _LOOP_CALLS:
            resumed = variables["resume_from_checkpoint"]
            return TrainCall(
                variables["self"],
                Path(resumed).resolve() if resumed else None,
                {name: variables[name] for name in names - {"epoch"}},
            )
    raise InputError(
        f"The callback does not know this trainer's loop, on Transformers "
        f"{transformers.__version__}. Upgrade checkpace. For a subclass with a training loop of "
        "its own, use checkpace.Pacer."
    )


def is_sharded(trainer: Any) -> bool:
    """Tell whether an engine spreads the state over the ranks, which then talk as they save."""
    return bool(trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)


def is_in_gathering_loop() -> bool:
    """Tell whether the Trainer's own evaluation loop is calling, which keeps the ranks in step."""
    # Reading that frame's variables would keep its tensors alive, so only their names are read.
    frames = traceback.walk_stack(inspect.currentframe())
    return any("observed_num_examples" in frame.f_code.co_varnames for frame, _ in frames)


def _trainers_frame(variable: str) -> FrameType | None:
    """Find the nearest caller that is a Trainer's method, and has this variable."""
    frame = inspect.currentframe()
    while frame:
        if isinstance(frame.f_locals.get("self"), Trainer) and variable in frame.f_locals:
            return frame
        frame = frame.f_back
    return None


@contextmanager
def wrapped(owner: object, method: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Send one object's calls of a method to `wrapper`, which gets the original method first."""
    original, was_own = getattr(owner, method), method in vars(owner)
    vars(owner)[method] = partial(wrapper, original)
    try:
        yield
    finally:
        if was_own:
            vars(owner)[method] = original
        else:
            del vars(owner)[method]
