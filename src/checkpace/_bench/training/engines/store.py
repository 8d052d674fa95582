from typing import Any

from checkpace._store.handle import Save
from checkpace._store.store import Store


class Ours:
    """The Store names its own folders, so it is given the one above."""

    takes_urls = True

    def __init__(self) -> None:
        self._store: Store | None = None
        self._saves = 0

    def save(self, state: dict[str, Any], folder: str) -> Save:
        self._saves += 1
        return self._opened(folder).save(self._saves, state)

    def load(self, state: dict[str, Any], folder: str) -> None:
        self._opened(folder).restore(state)

    def _opened(self, folder: str) -> Store:
        self._store = self._store or Store(folder.rpartition("/")[0])
        return self._store
