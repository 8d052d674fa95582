"""Save and load with checkpace's own Store."""

from collections.abc import Callable
from typing import Any

from checkpace._bench.training.messages import WARM_UP
from checkpace._core.errors import DivergedError
from checkpace._store.handle import SaveResult
from checkpace._store.store import Store

_WARM_UP_STEP, _TIMED_STEP = 1, 2


class StoreEngine:
    """Saves through a Store. That names its own folders, so it opens the one above `folder`.

    A Store stops a run that has diverged, and refuses a relaunch with other settings. It still
    makes both checks here, so that they are timed. But any workload is worth measuring, so neither
    ends the trial.
    """

    takes_urls = True

    def __init__(self) -> None:
        self._store: Store | None = None

    def save(self, state: dict[str, Any], folder: str) -> Callable[[], SaveResult | None]:
        step = _WARM_UP_STEP if folder.endswith(WARM_UP) else _TIMED_STEP
        save = self._open(folder).save(step, state)

        def wait() -> SaveResult | None:
            try:
                return save.wait()
            except DivergedError:
                # It is raised only once the checkpoint is durable.
                return None

        return wait

    def load(self, state: dict[str, Any], folder: str) -> None:
        # A checkpoint that has diverged is restored only when its step is asked for.
        self._open(folder).restore(state, step=_TIMED_STEP)

    def _open(self, folder: str) -> Store:
        if self._store is None:
            # The first worker saves with no restore, so the settings that the Store records are
            # those after a step. A workload that changes them by hand would be refused.
            self._store = Store(folder.rpartition("/")[0], settings_from="checkpoint")
        return self._store
