"""A second copy of a framework's checkpoints, for a relaunch on a machine with an empty disk."""

import mmap
from collections.abc import Iterator

from xxhash import xxh3_64

from checkpace._core.files import replacing
from checkpace._core.locations.base import Location
from checkpace._core.locations.folder import Folder
from checkpace._core.parallel import in_parallel
from checkpace._store.memory import Buffer
from checkpace.integrations import _markers as markers
from checkpace.integrations._markers import COMPLETE, INCOMPLETE, Marker, folder_of

_PART_BYTES = 16 * 2**20
_PARTS_AT_ONCE = 8


def upload(source: Folder, mirror: Location, marker: Marker) -> None:
    step, files, folder = marker.step, marker.files, folder_of(marker.step)

    def send(name: str) -> None:
        mirror.make(f"{folder}/{name}".rpartition("/")[0])
        data = _mapped(source, f"{folder}/{name}")
        mirror.write(f"{folder}/{name}", data)
        mirror.sync(f"{folder}/{name}".rpartition("/")[0])

    if earlier := markers.read(mirror, COMPLETE, step) or markers.read(mirror, INCOMPLETE, step):
        markers.remove(mirror, step, earlier)
    mirror.make(folder)
    markers.write(mirror, INCOMPLETE, step, files)
    in_parallel(send, files, mirror.write_threads)
    markers.write(mirror, COMPLETE, step, files, xxh3=marker.xxh3)
    mirror.delete([f"{folder}/{INCOMPLETE}"])


def download(mirror: Location, target: Folder, marker: Marker, step: int) -> str | None:
    """Returns what is damaged, if anything is."""
    folder = folder_of(step)
    target.make(folder)
    markers.write(target, INCOMPLETE, step, marker.files)
    target.delete([f"{folder}/{COMPLETE}"])
    for name, size in marker.files.items():
        path, digest = f"{folder}/{name}", xxh3_64()
        target.make(path.rpartition("/")[0])
        with replacing(target.path / path) as file:
            for data in parts(mirror, path, size):
                digest.update(data)
                file.write(data)
        if digest.hexdigest() != marker.xxh3.get(name):
            markers.remove(target, step, marker)
            return f"{name} does not match its checksum"
    markers.write(target, COMPLETE, step, marker.files, xxh3=marker.xxh3)
    target.delete([f"{folder}/{INCOMPLETE}"])
    return None


def parts(location: Location, path: str, size: int) -> Iterator[memoryview]:
    """Each takes the place of the one before."""
    buffer = Buffer(min(size, _PARTS_AT_ONCE * _PART_BYTES)).view
    for start in range(0, size, len(buffer)):
        yield _fetch(location, path, start, buffer[: size - start])


def _fetch(mirror: Location, path: str, start: int, into: memoryview) -> memoryview:
    try:
        in_parallel(
            lambda at: mirror.read(path, start + at, into[at : at + _PART_BYTES], cached=True),
            range(0, len(into), _PART_BYTES),
            _PARTS_AT_ONCE,
        )
    finally:
        mirror.done_reading()
    return into


def _mapped(source: Folder, name: str) -> memoryview:
    """It is unmapped with its last view."""
    if not source.size(name):
        return memoryview(b"")
    with (source.path / name).open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
