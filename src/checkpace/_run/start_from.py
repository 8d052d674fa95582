"""Begin a Run at the step of a checkpoint that something else wrote."""

import os
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

from checkpace._checkpoints.order import read_step
from checkpace._core.errors import InputError
from checkpace._core.wording import listing
from checkpace._store.foreign.parts import ForeignCheckpoint
from checkpace._store.settings import ScriptSettings
from checkpace._store.store import Store


class StartFrom:
    """A Run's arguments `start_from`, `start_step` and `start_keys`."""

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        step: int | None,
        keys: Mapping[str, str | None] | None,
    ) -> None:
        if path is None and (step is not None or keys):
            raise InputError("start_step and start_keys describe start_from. Give that too.")
        if "://" in str(path):
            raise InputError(f"start_from is {path}. Copy it to a folder that every rank sees.")
        self._path = None if path is None else Path(path).expanduser()
        self._step = None if step is None else read_step(step)
        self._keys = dict(keys or {})
        self.checkpoint: ForeignCheckpoint | None = None
        """It is open from `load` until the loop begins."""

    def load(self, store: Store, state: MutableMapping[str, Any]) -> int | None:
        """Fill the state on every rank, and return its step. That is None if no path was given."""
        if (path := self._path) is None:
            return None
        if unknown := [name for name in self._keys if name not in state]:
            raise InputError(f"start_keys names {listing(unknown)}, which the state lacks.")

        def read() -> int:
            self.checkpoint = ForeignCheckpoint(path, self._keys)
            return self.checkpoint.step() if self._step is None else self._step

        def fill() -> None:
            assert self.checkpoint
            script = ScriptSettings(state, may_reapply=True)
            self.checkpoint.load(state)
            if store._continuity.lineage.settings_from == "script":
                script.reapply(script.overruled())

        step = store._ranks.gather_and_broadcast(read, lambda steps: steps[0])
        store._ranks.run_on_all(fill)
        return step
