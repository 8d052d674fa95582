"""Give an engine a folder to save in, and make the save durable in the same way for each engine."""

import mmap
import shutil
from collections.abc import Callable
from pathlib import Path

from checkpace._bench.training.lockstep import RankBarrier
from checkpace._core import scratch
from checkpace._core.files import sync_folder
from checkpace._core.locations import open_location
from checkpace._core.locations.base import Location
from checkpace._core.locations.folder import Folder
from checkpace._core.threads import in_parallel
from checkpace._distributed.environment import leads_a_machine

PART_BYTES = 16 * 2**20


class EngineStorage:
    """Holds one engine's checkpoint. Every rank makes the same calls.

    In a folder, the engine writes in place and `sync` makes that durable. In a bucket, an engine
    that takes URLs also writes in place. Any other writes to `staging`, which is then uploaded.
    """

    def __init__(
        self, url: str, staging: str, rank: int, sync: Callable[[str], None], *, takes_urls: bool
    ) -> None:
        self.location = open_location(url, retry_s=scratch.RETRY_S)
        is_folder = isinstance(self.location, Folder)
        self._is_staged = not (is_folder or takes_urls)
        self._writes_files = is_folder or self._is_staged
        self._root = staging if self._is_staged else self.location.url
        self._rank, self._sync, self._barrier = rank, sync, RankBarrier()

    def folder(self, name: str) -> str:
        """Return the path or URL that the engine is given for the checkpoint of this name."""
        return f"{self._root}/{name}"

    def prepare(self, name: str) -> None:
        """Remove the earlier checkpoint, and make an empty folder for the next."""
        self._barrier.wait()
        if self._rank == 0:
            for earlier in self.location.entries().folders:
                scratch.remove(self.location, earlier)
        if self._is_staged and leads_a_machine():
            shutil.rmtree(self._root, ignore_errors=True)
        self._barrier.wait()
        if self._writes_files:
            Path(self.folder(name)).mkdir(parents=True, exist_ok=True)
            # The save's first fsync would otherwise pay for the removal.
            sync_folder(Path(self._root))

    def make_durable(self) -> None:
        """Wait until every rank has written. Then sync or upload what each node holds."""
        if self._is_staged:
            self._once_per_node(lambda: _upload(Path(self._root), self.location))
        elif self._writes_files:
            self._once_per_node(lambda: self._sync(self._root))

    def download(self) -> None:
        """Bring the checkpoint to each node, if the engine cannot read it where it is."""
        if self._is_staged:
            self._once_per_node(lambda: _download(self.location, Path(self._root)))

    def _once_per_node(self, work: Callable[[], None]) -> None:
        self._barrier.wait()
        if leads_a_machine():
            work()
        self._barrier.wait()


def _upload(folder: Path, bucket: Location) -> None:
    def upload_file(path: Path) -> None:
        name = path.relative_to(folder).as_posix()
        if path.stat().st_size < PART_BYTES:
            bucket.put(name, path.read_bytes())
        else:
            with path.open("rb") as file:
                bucket.write(name, memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)))

    files = [path for path in folder.rglob("*") if path.is_file()]
    in_parallel(upload_file, files, bucket.write_threads)


def _download(bucket: Location, folder: Path) -> None:
    sizes = scratch.files(bucket)
    for name in sizes:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"")

    def download_part(part: tuple[str, int]) -> None:
        name, start = part
        data = memoryview(bytearray(min(PART_BYTES, sizes[name] - start)))
        bucket.read(name, start, data, cached=False)
        with (folder / name).open("r+b") as file:
            file.seek(start)
            file.write(data)

    parts = [(name, start) for name, size in sizes.items() for start in range(0, size, PART_BYTES)]
    in_parallel(download_part, parts, bucket.read_threads)
