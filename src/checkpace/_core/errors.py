"""The errors that a caller can act on."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec


class InputError(ValueError):
    """Bad usage or input. The message names the place and the remedy."""


class SaveError(RuntimeError):
    """A save is not durable. Earlier checkpoints are as they were."""

    _is_transient = False


class DivergedError(SaveError):
    """The weights or the optimizer's state have turned non-finite. The good checkpoints stay."""


class RestoreError(RuntimeError):
    """No checkpoint was restored. If `state_modified`, the state is a mixture: do not use it."""

    def __init__(self, message: str, state_modified: bool = False) -> None:
        super().__init__(message)
        self.state_modified = state_modified


def storage_trouble(message: str) -> SaveError:
    """Make the error of a save that storage failed, and that may succeed if it is tried again."""
    error = SaveError(message)
    error._is_transient = True
    return error


def is_storage_trouble(error: BaseException | None) -> bool:
    """Tell whether `storage_trouble` made this error."""
    return isinstance(error, SaveError) and error._is_transient


def quote(value: object, most: int = 60) -> str:
    """Quote a user's value for a message: cut short, and with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= most else text[: most - 3] + "...")


def not_installed(name: str | None, extra: str) -> ModuleNotFoundError:
    """Make the error for a missing module, with the command that installs its extra."""
    # This Python's pip has checkpace already. Another would look for the name in the index.
    python = shlex.quote(sys.executable)
    # An environment that uv made has no pip.
    pip = f"{python} -m pip install" if find_spec("pip") else f"uv pip install -p {python}"
    return ModuleNotFoundError(
        f"This needs {name}, which is not installed. Run:\n  {pip} 'checkpace[{extra}]'", name=name
    )


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Name the extra to install, if an import inside the block fails."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise not_installed(error.name, extra) from None
