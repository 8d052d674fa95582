"""Where an engine's checkpoint is kept. What makes it durable is the same for every engine."""

import mmap
import shutil
from collections.abc import Callable
from pathlib import Path

from checkpace._bench.training.team import Team, leads_node
from checkpace._core import scratch
from checkpace._core.files import sync_folder
from checkpace._core.locations import open_location
from checkpace._core.locations.base import Location
from checkpace._core.locations.folder import Folder
from checkpace._core.parallel import in_parallel

PART_BYTES = 16 * 2**20


class Keeping:
    """An engine that writes only files reaches an object store through a folder on its node."""

    def __init__(
        self, url: str, staging: str, sync: Callable[[str], None], *, takes_urls: bool
    ) -> None:
        self.place = open_location(url, retry_s=scratch.RETRY_S)
        self._staged = not (takes_urls or isinstance(self.place, Folder))
        self._root = staging if self._staged else self.place.url
        self._local = self._staged or isinstance(self.place, Folder)
        self._sync, self._team = sync, Team()

    def folder(self, name: str) -> str:
        return f"{self._root}/{name}"

    def begin(self, name: str, rank: int) -> None:
        """Remove the earlier checkpoint, and make an empty folder for the next."""
        self._team.all()
        if rank == 0:
            for earlier in self.place.entries().folders:
                scratch.remove(self.place, earlier)
        if self._staged and leads_node():
            shutil.rmtree(self._root, ignore_errors=True)
        self._team.all()
        if self._local:
            Path(self.folder(name)).mkdir(parents=True, exist_ok=True)
            # The removal is paid for now, and not by the save's first sync.
            sync_folder(Path(self._root))

    def finish(self) -> None:
        """Once every rank has written, each node syncs or uploads what it holds."""
        if self._staged:
            self._on_each_node(lambda: _upload(Path(self._root), self.place))
        elif self._local:
            self._on_each_node(lambda: self._sync(self._root))

    def fetch(self) -> None:
        if self._staged:
            self._on_each_node(lambda: _download(self.place, Path(self._root)))

    def _on_each_node(self, work: Callable[[], None]) -> None:
        self._team.all()
        if leads_node():
            work()
        self._team.all()


def _upload(folder: Path, place: Location) -> None:
    def one(path: Path) -> None:
        name = path.relative_to(folder).as_posix()
        if path.stat().st_size < PART_BYTES:
            return place.put(name, path.read_bytes())
        with path.open("rb") as file:
            return place.write(name, memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)))

    in_parallel(one, [each for each in folder.rglob("*") if each.is_file()], place.write_threads)


def _download(place: Location, folder: Path) -> None:
    def one(part: tuple[str, int]) -> None:
        name, start = part
        data = memoryview(bytearray(min(PART_BYTES, sizes[name] - start)))
        place.read(name, start, data, cached=False)
        with (folder / name).open("r+b") as file:
            file.seek(start)
            file.write(data)

    sizes = scratch.files(place)
    for name in sizes:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"")
    parts = [(name, start) for name, size in sizes.items() for start in range(0, size, PART_BYTES)]
    in_parallel(one, parts, place.read_threads)
