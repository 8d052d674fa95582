"""One writer's changes to one location, in the order that makes them safe."""

from contextlib import suppress

from checkpace._core.errors import SaveError
from checkpace._core.locations.base import Location
from checkpace._core.parallel import in_parallel
from checkpace._store import names
from checkpace._store.catalog import Catalog
from checkpace._store.names import Generation, Name
from checkpace._store.retention import Retention

_SMALL_BYTES = 32 * 2**20


class Superseded(SaveError):
    """A newer writer has the location."""


class Tier:
    """Of the ranks that share a location, only the one that leads makes these changes."""

    def __init__(self, location: Location, *, leads: bool) -> None:
        self.location = location
        self.leads = leads
        self.catalog = Catalog(location)
        self._tidy = False
        """Whether the location is known to hold no debris."""
        self._retired: list[Name] = []

    def newest_generation(self) -> Generation:
        entries = self.location.entries()
        # The folders count too, in case they were copied here without the marker.
        written = (name.generation for name in names.checkpoint_names(entries.folders))
        return max([*names.generations(entries.files), *written], default=Generation(0, ""))

    def mark(self, marker: str) -> None:
        self.location.make()
        self.location.write(marker, memoryview(b""))
        self.location.sync("")

    def begin(self, name: Name) -> None:
        self.check_newest(name.generation)
        if not self._tidy:
            # Before writing, or a job that dies in each save would fill the disk.
            self._clear_debris(name)
        self._tidy = False
        self.location.make(name.folder)
        self.location.put(name.path(names.INCOMPLETE), b"")

    def commit(self, name: Name, manifest: bytes) -> None:
        self.check_newest(name.generation)
        self.location.put(name.path(names.MANIFEST), manifest)
        self.location.delete([name.path(names.INCOMPLETE)])
        # Again, so that a save is acknowledged only if every later writer will find it.
        self.check_newest(name.generation)
        self._tidy = True

    def abandon(self, name: Name) -> None:
        """What this cannot remove, the next save will."""
        with suppress(OSError), self.location.without_retries():
            self._remove(name)

    def prune(self, committed: Name, retention: Retention) -> None:
        found = [name for name in self.catalog.names() if name <= committed]
        entries = in_parallel(self.catalog.inspect, found, self.location.read_threads)
        if entries and entries[0].name == committed and entries[0].status == "complete":
            self._expire(committed, retention.expired(entries))

    def keep_only(self, committed: Name) -> None:
        self._expire(committed, [name for name in self.catalog.names() if name < committed])

    def note_damage(self, name: Name, *, damaged: bool) -> None:
        with suppress(OSError), self.location.without_retries():
            if damaged:
                self.location.put(name.path(names.DAMAGED), b"")
            else:
                self.location.delete([name.path(names.DAMAGED)])

    def sweep(self) -> None:
        """Free the space of what was pruned. Deleting is slow, and no save waits for it."""
        retired, self._retired = self._retired, []
        tidy, self._tidy = self._tidy, False
        for name in retired:
            self._remove(name)
        self._tidy = tidy

    def _expire(self, committed: Name, expired: list[Name]) -> None:
        tidy, self._tidy = self._tidy, False
        for name in expired:
            self.check_newest(committed.generation)
            if sum(self.catalog.own_files(name).values()) < _SMALL_BYTES:
                self._remove(name)
            else:
                self._retire(name)
                self._retired.append(name)
        self._tidy = tidy

    def check_newest(self, mine: Generation) -> None:
        if (newest := self.newest_generation()) > mine:
            raise Superseded(
                f"A newer writer has opened {self.location.url} (generation {newest.number}; this "
                f"is {mine.number}). If the job was relaunched, end this one. A program that "
                "only looks must pass read_only=True."
            )

    def _clear_debris(self, mine: Name) -> None:
        older = [name for name in self.catalog.names() if name < mine]
        committed = in_parallel(self.catalog.was_committed, older, self.location.read_threads)
        for name, was_committed in zip(older, committed, strict=True):
            if not was_committed:
                self._remove(name)
        markers = names.generations(self.location.entries().files)
        self.location.delete([each.marker for each in markers if each < mine.generation])

    def _retire(self, name: Name) -> set[str]:
        """Turn a checkpoint into debris, with no moment at which it looks damaged."""
        files = set() if self.location.is_link(name.folder) else set(self.catalog.own_files(name))
        if names.MANIFEST in files:
            self.location.put(name.path(names.INCOMPLETE), b"")
            self.location.delete([name.path(names.MANIFEST)])
            self.location.sync(name.folder)
        return files

    def _remove(self, name: Name) -> None:
        # Several nodes may lead a local tier that is in fact shared.
        with suppress(FileNotFoundError):
            if files := self._retire(name):
                rest = files - {names.MANIFEST, names.INCOMPLETE}
                self.location.delete([name.path(file) for file in rest])
                # An old writer's rank may still be adding files, which must not look damaged.
                if self.catalog.own_files(name).keys() <= {names.INCOMPLETE}:
                    self.location.delete([name.path(names.INCOMPLETE)])
        self.location.remove_if_empty(name.folder)
