"""Read one checkpoint's files. No block is handed on before its checksum has matched."""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from xxhash import xxh3_64_hexdigest

from checkpace._checkpoints.layout import Absent, Damaged, check_size
from checkpace._checkpoints.order import Name
from checkpace._core.locations.base import Location
from checkpace._core.threads import in_parallel
from checkpace._store import manifest
from checkpace._store.manifest import BLOCK_BYTES, Manifest, RankRecord
from checkpace._store.memory import Buffer
from checkpace._store.names import MANIFEST, record_file

Block = tuple[int, int]
"""A file's index, and the block's index in it."""

UseBlock = Callable[[Block, Buffer], None]
"""Takes a verified block out of a buffer, which is reused as soon as it returns."""


def read_manifest(location: Location, name: Name) -> Manifest:
    """Read a checkpoint's manifest, or raise `Damaged` or `NewerFormat`."""
    try:
        manifest.check_json_size(location.size(name.path(MANIFEST)), MANIFEST)
        return manifest.decode(location.get(name.path(MANIFEST)))
    except (FileNotFoundError, IsADirectoryError):
        raise Absent(f"{MANIFEST} is missing") from None


class CheckpointReader:
    """Reads a checkpoint from the first of its `locations` that has each block intact.

    Trouble in an earlier location, such as the local tier, is only noted in `bypassed`. Trouble in
    the last one is raised.
    """

    def __init__(self, locations: Sequence[Location], name: Name) -> None:
        self.name = name
        self.bypassed: str | None = None
        """What was wrong with a copy in an earlier location, if anything."""
        self._locations = locations
        self._locations_of: dict[int, list[Location]] = {}
        self._per_thread = threading.local()

    @cached_property
    def manifest(self) -> Manifest:
        for location in self._locations[:-1]:
            try:
                return read_manifest(location, self.name)
            except (Damaged, OSError) as error:
                self._note_bypass(error)
        return read_manifest(self._locations[-1], self.name)

    def record(self, rank: int) -> RankRecord:
        """Read what one rank saved apart from its tensors."""
        index = [file.name for file in self.manifest.files].index(record_file(rank))
        file = self.manifest.files[index]
        manifest.check_json_size(file.bytes, file.name)
        self.require([index])
        data = bytearray(file.bytes)

        def keep(block: Block, buffer: Buffer) -> None:
            start = block[1] * BLOCK_BYTES
            data[start : start + BLOCK_BYTES] = buffer.view[: file.bytes - start]

        self.read(self._blocks(index), keep)
        return manifest.from_json(data, RankRecord, file.name)

    def verify(self, progress: Callable[[int, int], None]) -> None:
        """Read every file. After each, `progress` gets the bytes done and the total."""
        files = self.manifest.files
        self.require(range(len(files)))
        total, done = sum(file.bytes for file in files), 0
        for index, file in enumerate(files):
            self.read(self._blocks(index), lambda *_: None)
            done += file.bytes
            progress(done, total)

    def require(self, files: Iterable[int]) -> None:
        """Raise if one of these files is missing or truncated. Call it before `read`."""
        new = sorted(set(files) - self._locations_of.keys())
        found = in_parallel(self._locate, new, self._locations[-1].read_threads)
        self._locations_of.update(zip(new, found, strict=True))

    def read(self, blocks: Iterable[Block], use: UseBlock, *, cached: bool = False) -> None:
        """Pass each block to `use`, from several threads.

        `cached` reads through the page cache, which suits bytes that other ranks read too.
        """
        try:
            in_parallel(
                lambda block: use(block, self._fetch(block, cached)),
                sorted(blocks),
                self._locations[-1].read_threads,
            )
        finally:
            for location in self._locations:
                location.done_reading()

    def _blocks(self, index: int) -> list[Block]:
        return [(index, number) for number in range(len(self.manifest.files[index].xxh3))]

    def _locate(self, index: int) -> list[Location]:
        """List the locations from the first one that has this file at its full size."""
        file = self.manifest.files[index]
        for place, location in enumerate(self._locations[:-1]):
            try:
                check_size(location, self.name, file.name, file.bytes)
                return list(self._locations[place:])
            except (Damaged, OSError) as error:
                self._note_bypass(error)
        check_size(self._locations[-1], self.name, file.name, file.bytes)
        return [self._locations[-1]]

    def _fetch(self, block: Block, cached: bool) -> Buffer:
        """Return this thread's buffer, with a verified copy of the block in it."""
        if not hasattr(self._per_thread, "buffer"):
            self._per_thread.buffer = Buffer(BLOCK_BYTES)
        *earlier, last = self._locations_of[block[0]]
        for location in earlier:
            try:
                return self._read_checked(location, block, cached)
            except (Damaged, OSError) as error:
                self._note_bypass(error)
        try:
            return self._read_checked(last, block, cached)
        except Damaged:
            # Bytes can also go wrong on their way here, so they get one more try, past any cache.
            return self._read_checked(last, block, cached=False)

    def _read_checked(self, location: Location, block: Block, cached: bool) -> Buffer:
        buffer: Buffer = self._per_thread.buffer
        file, start = self.manifest.files[block[0]], block[1] * BLOCK_BYTES
        view = buffer.view[: file.bytes - start]
        try:
            size = location.read(self.name.path(file.name), start, view, cached=cached)
        except (FileNotFoundError, IsADirectoryError):
            raise Absent(f"{file.name} is missing") from None
        if size != len(view) or xxh3_64_hexdigest(view) != file.xxh3[block[1]]:
            raise Damaged(
                f"{file.name} does not match its checksum in bytes {start:,} to "
                f"{start + len(view):,}"
            )
        return buffer

    def _note_bypass(self, error: Exception) -> None:
        # A node's local tier has only its own ranks' files, so an absent one is no news.
        if not isinstance(error, Absent):
            self.bypassed = str(error)
