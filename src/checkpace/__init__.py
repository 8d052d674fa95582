"""How often to checkpoint an ML training job, from your scheduler's log."""

from importlib import import_module
from typing import TYPE_CHECKING

from checkpace._core.errors import InputError
from checkpace._core.version import __version__

if TYPE_CHECKING:
    from checkpace._api.fit import fit
    from checkpace._api.plan import plan
    from checkpace._api.replay import replay

__all__ = ["InputError", "__version__", "fit", "plan", "replay"]

# Loaded on first use, so that a training script does not pay for Polars and SciPy.
_HOMES = {"fit": "_api.fit", "plan": "_api.plan", "replay": "_api.replay"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'checkpace' has no attribute {name!r}")
        return getattr(import_module(f"checkpace.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
