"""One checkpoint's bytes. No block leaves here before its checksum has matched."""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from xxhash import xxh3_64_hexdigest

from checkpace._core.locations.base import Location
from checkpace._core.parallel import in_parallel
from checkpace._store import manifest
from checkpace._store.catalog import read_manifest, size_problem
from checkpace._store.manifest import BLOCK_BYTES, Absent, Damaged, File, Manifest, Record
from checkpace._store.memory import Buffer
from checkpace._store.names import Name, record_file

Block = tuple[int, int]
"""A file's index, and the block's index in it."""

Use = Callable[[Block, Buffer, int], None]
"""Given a block, a buffer, and where in the buffer the block begins."""

_BLOCKS_A_READ = 2


class Source:
    """Each file comes from the first location that has it sound. The last one has the say."""

    def __init__(self, locations: Sequence[Location], name: Name) -> None:
        self.name = name
        self.bypassed: str | None = None
        """What was wrong with a copy in an earlier location, if anything."""
        self._locations = locations
        self._holders: dict[int, list[Location]] = {}
        self._buffers = threading.local()

    @cached_property
    def manifest(self) -> Manifest:
        for location in self._locations[:-1]:
            try:
                return read_manifest(location, self.name)
            except (Damaged, OSError) as error:
                self._bypass(error)
        return read_manifest(self._locations[-1], self.name)

    def record(self, rank: int) -> Record:
        index = [file.name for file in self.manifest.files].index(record_file(rank))
        file = self.manifest.files[index]
        manifest.check_json_size(file.bytes, file.name)
        self.require([index])
        data = bytearray(file.bytes)

        def keep(block: Block, buffer: Buffer, at: int) -> None:
            start = block[1] * BLOCK_BYTES
            size = min(BLOCK_BYTES, file.bytes - start)
            data[start : start + size] = buffer.view[at : at + size]

        self.read([(index, number) for number in range(len(file.xxh3))], keep)
        return manifest.from_json(data, Record, file.name)

    def verify(self, progress: Callable[[int, int], None]) -> None:
        files = self.manifest.files
        self.require(range(len(files)))
        total, done = sum(file.bytes for file in files), 0
        for index, file in enumerate(files):
            self.read([(index, number) for number in range(len(file.xxh3))], lambda *_: None)
            done += file.bytes
            progress(done, total)

    def require(self, files: Iterable[int]) -> None:
        """Find missing and truncated files before anything is read."""
        new = sorted(set(files) - self._holders.keys())
        holders = in_parallel(self._find, new, self._locations[-1].read_threads)
        self._holders.update(zip(new, holders, strict=True))

    def read(self, blocks: Iterable[Block], use: Use, *, cached: bool = False) -> None:
        """`use` is called from several threads. `cached` suits bytes that other ranks read too."""
        runs: list[tuple[int, list[int]]] = []
        for file, number in sorted(blocks):
            last = runs[-1][1] if runs and runs[-1][0] == file else []
            if number - 1 in last and len(last) < _BLOCKS_A_READ:
                last.append(number)
            else:
                runs.append((file, [number]))

        def read_run(run: tuple[int, list[int]]) -> None:
            buffer = self._fetch(*run, cached)
            for place, number in enumerate(run[1]):
                use((run[0], number), buffer, place * BLOCK_BYTES)

        in_parallel(read_run, runs, self._locations[-1].read_threads)

    def _find(self, index: int) -> list[Location]:
        file = self.manifest.files[index]
        for place, location in enumerate(self._locations[:-1]):
            try:
                self._check_size(location, file)
                return list(self._locations[place:])
            except (Damaged, OSError) as error:
                self._bypass(error)
        self._check_size(self._locations[-1], file)
        return [self._locations[-1]]

    def _check_size(self, location: Location, file: File) -> None:
        try:
            size = location.size(self.name.path(file.name))
        except FileNotFoundError:
            size = None
        if problem := size_problem(file.name, size, file.bytes):
            raise problem

    def _fetch(self, index: int, numbers: list[int], cached: bool) -> Buffer:
        if not hasattr(self._buffers, "mine"):
            self._buffers.mine = Buffer(_BLOCKS_A_READ * BLOCK_BYTES)
        buffer: Buffer = self._buffers.mine
        file, holders = self.manifest.files[index], self._holders[index]
        # The last location gets a second try, since bytes can also go wrong on their way here.
        for location in holders:
            try:
                self._read_checked(location, file, numbers, buffer, cached)
                return buffer
            except (Damaged, OSError) as error:
                if location is not holders[-1]:
                    self._bypass(error)
                elif isinstance(error, OSError):
                    raise
        self._read_checked(holders[-1], file, numbers, buffer, cached=False)
        return buffer

    def _read_checked(
        self, location: Location, file: File, numbers: list[int], buffer: Buffer, cached: bool
    ) -> None:
        start = numbers[0] * BLOCK_BYTES
        view = buffer.view[: min(len(numbers) * BLOCK_BYTES, file.bytes - start)]
        try:
            view = view[: location.read(self.name.path(file.name), start, view, cached=cached)]
        except (FileNotFoundError, IsADirectoryError):
            raise Absent(f"{file.name} is missing") from None
        for place, number in enumerate(numbers):
            block = view[place * BLOCK_BYTES : (place + 1) * BLOCK_BYTES]
            size = min(BLOCK_BYTES, file.bytes - number * BLOCK_BYTES)
            if len(block) != size or xxh3_64_hexdigest(block) != file.xxh3[number]:
                first = number * BLOCK_BYTES
                raise Damaged(
                    f"{file.name} does not match its checksum in bytes {first:,} to "
                    f"{first + size:,}"
                )

    def _bypass(self, error: Exception) -> None:
        # A node's local tier has only its own ranks' files, so an absent one is no news.
        if not isinstance(error, Absent):
            self.bypassed = str(error)
