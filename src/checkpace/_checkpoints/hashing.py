"""Read the files of a framework's checkpoint, and give their checksums."""

import threading
from collections.abc import Iterator, Mapping

from xxhash import xxh3_64

from checkpace._checkpoints.layout import Absent, ByteProgress, Damaged
from checkpace._checkpoints.order import Name
from checkpace._core.locations.base import Location
from checkpace._core.locations.folder import Folder
from checkpace._core.threads import in_parallel

_FOLDER_PART_BYTES = 2**20
"""A part this small is hashed while it is still in the processor's cache."""
_BUCKET_PART_BYTES = 16 * 2**20
_THREADS = 8


def checksums(
    location: Location, name: Name, sizes: Mapping[str, int], progress: ByteProgress | None = None
) -> dict[str, str]:
    """Hash each of these files of a checkpoint."""
    total, done, lock = sum(sizes.values()), 0, threading.Lock()

    def of_one(file: str) -> str:
        nonlocal done
        digest = xxh3_64()
        for data in read(location, name, file, sizes[file]):
            digest.update(data)
            if progress:
                with lock:
                    progress(done := done + len(data), total)
        return digest.hexdigest()

    # A bucket's threads go to the parts of one file.
    threads = _THREADS if isinstance(location, Folder) else 1
    try:
        return dict(zip(sizes, in_parallel(of_one, sizes, threads), strict=True))
    finally:
        location.done_reading()


def read(location: Location, name: Name, file: str, size: int) -> Iterator[memoryview]:
    """Yield a file's bytes in pieces, each in the place of the last. Call `done_reading` after."""
    part, parts = (
        (_FOLDER_PART_BYTES, 1)
        if isinstance(location, Folder)
        else (
            _BUCKET_PART_BYTES,
            _THREADS,
        )
    )
    buffer = memoryview(bytearray(min(size, parts * part)))

    def fill(start: int) -> None:
        into = buffer[start % len(buffer) :][: min(part, size - start)]
        try:
            count = location.read(name.path(file), start, into, cached=True)
        except (FileNotFoundError, IsADirectoryError):
            raise Absent(f"{file} is missing") from None
        if count < len(into):
            raise Damaged(f"{file} has {start + count:,} bytes, not {size:,}")

    for start in range(0, size, parts * part):
        end = min(start + parts * part, size)
        in_parallel(fill, range(start, end, part), parts)
        yield buffer[: end - start]
