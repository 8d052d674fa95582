"""Read one checkpoint's files. No block is handed on before its checksum has matched."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_hexdigest

from checkpace._checkpoints.layout import Absent, Damaged, check_size
from checkpace._checkpoints.order import Name
from checkpace._core.errors import quote
from checkpace._core.locations.base import Location
from checkpace._core.locations.folder import Folder
from checkpace._core.threads import in_parallel
from checkpace._store import manifest
from checkpace._store.grids import Box
from checkpace._store.manifest import BLOCK_BYTES, HASH_BYTES, Chunk, Count, Manifest, RankRecord
from checkpace._store.memory import Buffer
from checkpace._store.names import CHECKSUMS, MANIFEST, rank_of, record_file

Block = tuple[int, int]
"""A file's index, and the block's index in it."""

UseBlock = Callable[[Block, Buffer], None]
"""Takes a verified block out of a buffer, which is reused as soon as it returns."""


class _Extent(NamedTuple):
    """A run of a file's bytes that has a checksum: a block or a header."""

    file: int
    start: int
    bytes: int
    xxh3: str


class _HeaderEntry(msgspec.Struct, frozen=True, gc=False):
    """What a safetensors header says of one tensor. The header's own metadata has neither key."""

    shape: tuple[Count, ...] = ()
    data_offsets: tuple[Count, Count] = (0, 0)


def read_manifest(location: Location, name: Name) -> Manifest:
    """Read a checkpoint's manifest, or raise `Damaged` or `NewerFormat`."""
    return manifest.decode(_manifest_bytes(location, name))


def _manifest_bytes(location: Location, name: Name) -> bytes:
    try:
        manifest.check_json_size(location.size(name.path(MANIFEST)), MANIFEST)
        return location.get(name.path(MANIFEST))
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
        self._manifest: Manifest | None = None
        self._checksum_blocks: dict[int, bytes] = {}
        """The blocks of the file of checksums that have been read."""
        self._headers: dict[int, dict[str, _HeaderEntry]] = {}

    @property
    def manifest(self) -> Manifest:
        if self._manifest is None:
            self.fetch_manifest()
        assert self._manifest
        return self._manifest

    def fetch_manifest(self) -> bytes:
        """Read the manifest, and return its bytes for other ranks' `take_manifest`."""
        for location in self._locations[:-1]:
            try:
                self._manifest = manifest.decode(data := _manifest_bytes(location, self.name))
                return data
            except (Damaged, OSError) as error:
                self._note_bypass(error)
        self._manifest = manifest.decode(data := _manifest_bytes(self._locations[-1], self.name))
        return data

    def take_manifest(self, data: bytes) -> None:
        """Use the manifest that another rank has read, so that the storage serves it only once."""
        if self._manifest is None:
            self._manifest = manifest.decode(data)

    def record(self, rank: int) -> RankRecord:
        """Read what one rank saved apart from its tensors."""
        index = self._file_indexes[record_file(rank)]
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
        self._read_checksums(new)

    def chunks_in(self, wanted: Sequence[tuple[str, Box]]) -> list[list[Chunk]]:
        """For each key and box, list the chunks of that tensor which may reach into the box."""
        table = self.manifest.tensors
        shards = [
            grid.shards_in(table[key].shape, box) if (grid := table[key].grid) else []
            for key, box in wanted
        ]
        self._read_headers({rank for found in shards for rank, _ in found})
        return [
            table[key].chunks or [self._chunk(key, rank, box) for rank, box in found]
            for (key, _), found in zip(wanted, shards, strict=True)
        ]

    def read(self, blocks: Iterable[Block], use: UseBlock, *, cached: bool = False) -> None:
        """Pass each block to `use`, from several threads.

        `cached` reads through the page cache, which suits bytes that other ranks read too.
        """
        try:
            in_parallel(
                lambda block: use(block, self.fetch(block, cached=cached)),
                sorted(blocks),
                self._locations[-1].read_threads,
            )
        finally:
            self.done_reading()

    def fetch(self, block: Block, *, cached: bool = False) -> Buffer:
        """Return this thread's buffer, with a verified copy of the block in it."""
        if not hasattr(self._per_thread, "buffer"):
            self._per_thread.buffer = Buffer(BLOCK_BYTES)
        buffer: Buffer = self._per_thread.buffer
        self._fetch_into(buffer, self._extent(block), cached)
        return buffer

    def block_bytes(self, block: Block) -> int:
        return self._extent(block).bytes

    def is_intact(self, block: Block, buffer: Buffer) -> bool:
        """Tell whether a buffer that another rank has filled starts with this block."""
        extent = self._extent(block)
        return xxh3_64_hexdigest(buffer.view[: extent.bytes]) == extent.xxh3

    @property
    def has_page_cache(self) -> bool:
        """Tell whether the node itself can keep what one rank has read for the next."""
        return isinstance(self._locations[-1], Folder)

    def done_reading(self) -> None:
        """Close the files that `fetch` has left open."""
        for location in self._locations:
            location.done_reading()

    @cached_property
    def _file_indexes(self) -> dict[str, int]:
        return {file.name: index for index, file in enumerate(self.manifest.files)}

    @cached_property
    def _files_of_rank(self) -> dict[int, list[int]]:
        """The indexes of each rank's safetensors files, in a checkpoint that has grids."""
        files = defaultdict(list)
        for index in range(len(self.manifest.headers)):
            files[rank_of(self.manifest.files[index].name)].append(index)
        return files

    def _blocks(self, index: int) -> list[Block]:
        return [(index, number) for number in range(self.manifest.files[index].blocks)]

    def _extent(self, block: Block) -> _Extent:
        index, number = block
        file, start = self.manifest.files[index], number * BLOCK_BYTES
        if isinstance(file.xxh3, list):
            checksum = file.xxh3[number]
        else:
            holder, at = divmod((file.xxh3 + number) * HASH_BYTES, BLOCK_BYTES)
            checksum = self._checksum_blocks[holder][at : at + HASH_BYTES].hex()
        return _Extent(index, start, min(file.bytes - start, BLOCK_BYTES), checksum)

    def _read_checksums(self, files: Iterable[int]) -> None:
        """Read the parts of the file of checksums that these files need, if there is one."""
        wanted: set[int] = set()
        for index in files:
            file = self.manifest.files[index]
            if not isinstance(file.xxh3, list):
                first, last = file.xxh3 * HASH_BYTES, (file.xxh3 + file.blocks - 1) * HASH_BYTES
                wanted.update(range(first // BLOCK_BYTES, last // BLOCK_BYTES + 1))

        def keep(block: Block, buffer: Buffer) -> None:
            self._checksum_blocks[block[1]] = bytes(buffer.view[: self._extent(block).bytes])

        if new := wanted - self._checksum_blocks.keys():
            source = self._file_indexes[CHECKSUMS]
            self.require([source])
            self.read([(source, number) for number in new], keep)

    def _read_headers(self, ranks: Iterable[int]) -> None:
        """Read where the tensors lie in these ranks' files."""

        def read(index: int) -> dict[str, _HeaderEntry]:
            size, checksum = self.manifest.headers[index]
            buffer = Buffer(size)
            self._fetch_into(buffer, _Extent(index, 0, size, checksum), cached=False)
            # The first 8 bytes give the length of the JSON.
            text, name = bytes(buffer.view[8:size]), self.manifest.files[index].name
            return manifest.from_json(text, dict[str, _HeaderEntry], name)

        files = {index for rank in ranks for index in self._files_of_rank[rank]}
        new = sorted(files - self._headers.keys())
        self.require(new)
        try:
            found = in_parallel(read, new, self._locations[-1].read_threads)
        finally:
            self.done_reading()
        self._headers.update(zip(new, found, strict=True))

    def _chunk(self, key: str, rank: int, box: Box) -> Chunk:
        """Find a shard in the files of the rank that a grid gives for it."""
        size = box.elements * self.manifest.tensors[key].item_bytes
        for index in self._files_of_rank[rank]:
            if entry := self._headers[index].get(key):
                data_start = self.manifest.headers[index].bytes
                start, end = (data_start + offset for offset in entry.data_offsets)
                is_inside = end - start == size and end <= self.manifest.files[index].bytes
                # A dtype that safetensors lacks has one more dimension there.
                if is_inside and entry.shape[: len(box.sizes)] == box.sizes:
                    return Chunk(index, start, *box)
        raise Damaged(f"the files of rank {rank} lack its shard of {quote(key)}")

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

    def _fetch_into(self, buffer: Buffer, extent: _Extent, cached: bool) -> None:
        """Put a verified copy of an extent at the start of a buffer."""
        view = buffer.view[: extent.bytes]
        *earlier, last = self._locations_of[extent.file]
        for location in earlier:
            try:
                return self._read_checked(location, extent, view, cached)
            except (Damaged, OSError) as error:
                self._note_bypass(error)
        try:
            return self._read_checked(last, extent, view, cached)
        except Damaged:
            # Bytes can also go wrong on their way here, so they get one more try, past any cache.
            return self._read_checked(last, extent, view, cached=False)

    def _read_checked(
        self, location: Location, extent: _Extent, view: memoryview, cached: bool
    ) -> None:
        file = self.manifest.files[extent.file].name
        try:
            size = location.read(self.name.path(file), extent.start, view, cached=cached)
        except (FileNotFoundError, IsADirectoryError):
            raise Absent(f"{file} is missing") from None
        if size != len(view) or xxh3_64_hexdigest(view) != extent.xxh3:
            raise Damaged(
                f"{file} does not match its checksum in bytes {extent.start:,} to "
                f"{extent.start + len(view):,}"
            )

    def _note_bypass(self, error: Exception) -> None:
        # A node's local tier has only its own ranks' files, so an absent one is no news.
        if not isinstance(error, Absent):
            self.bypassed = str(error)
