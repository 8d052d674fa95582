"""Save and load with checkpace's own Store."""

from typing import Any

from checkpace._store.handle import Save
from checkpace._store.store import Store


class StoreEngine:
    """Saves through a Store. That names its own folders, so it opens the one above `folder`."""

    takes_urls = True

    def __init__(self) -> None:
        self._store: Store | None = None
        self._saves = 0

    def save(self, state: dict[str, Any], folder: str) -> Save:
        self._saves += 1
        return self._open(folder).save(self._saves, state)

    def load(self, state: dict[str, Any], folder: str) -> None:
        self._open(folder).restore(state)

    def _open(self, folder: str) -> Store:
        if self._store is None:
            self._store = Store(folder.rpartition("/")[0])
        return self._store
