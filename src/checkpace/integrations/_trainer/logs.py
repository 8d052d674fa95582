"""Add the run's status to what the Trainer logs, so that it reaches TensorBoard and W&B."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from transformers import PrinterCallback, ProgressCallback

from checkpace._pacing.attempt import Attempt
from checkpace.integrations._trainer.hooks import wrapped


@contextmanager
def status_in_logs(trainer: Any, attempt: Attempt) -> Iterator[None]:
    """Give the status to every callback with each log of the loss, whatever their order.

    The lines that the Trainer prints and its `log_history` stay as they were.
    """

    def on_log(tell: Callable[..., Any], args: Any, state: Any, control: Any, logs: Any) -> Any:
        # The loss of every step is recorded already, and this one is a mean.
        attempt.record({name: value for name, value in logs.items() if name != "loss"})
        if "loss" in logs:
            logs = logs | attempt.status().metrics()
        return tell(args, state, control, logs)

    with ExitStack() as stack:
        stack.enter_context(wrapped(trainer.callback_handler, "on_log", on_log))
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, PrinterCallback | ProgressCallback):
                stack.enter_context(wrapped(callback, "on_log", _without_status))
        yield


def _without_status(show: Callable[..., Any], *args: Any, logs: Any, **parts: Any) -> Any:
    if "loss" in logs:
        logs = {name: value for name, value in logs.items() if not name.startswith("checkpace/")}
    return show(*args, logs=logs, **parts)
