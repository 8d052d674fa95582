"""Encode and decode the manifest and the ranks' records, checking each number before it is used."""

from datetime import datetime
from math import prod
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct
from xxhash import xxh3_64_hexdigest

from checkpace._checkpoints.layout import Damaged, Provenance
from checkpace._core.errors import InputError, quote
from checkpace._store.grids import Box, Grid
from checkpace._store.names import CHECKSUMS, DATA_FILE, MANIFEST, record_file

VERSION = 2
BLOCK_BYTES = 4 * 2**20
LARGEST_JSON_BYTES = 2**30
HASH_BYTES = 8
_MOST_LISTED_BLOCKS = 2**16
"""A checkpoint with more blocks than these, which hold 256 GiB, gets a file of checksums."""
_FILE_ENTRY_BYTES = 128
"""The most that a file adds to a manifest, apart from a long list of checksums."""
_OTHER_BYTES = 32 * 2**20
"""Room in a manifest for such lists, and for the provenance."""

Count = Annotated[int, Meta(ge=0, lt=2**62)]
Shape = Annotated[tuple[Count, ...], Meta(max_length=64)]
T = TypeVar("T")


class NewerFormat(InputError):
    """A checkpoint is sound, but a later release wrote it."""


class StoredFile(Struct, frozen=True):
    """One file of a checkpoint."""

    name: str
    bytes: Count
    xxh3: list[str] | Count
    """One checksum for each block, or the position of the first in the file of checksums."""

    @property
    def blocks(self) -> int:
        return -(-self.bytes // BLOCK_BYTES)


class FileHeader(NamedTuple):
    """The start of a safetensors file, which says where in it each tensor lies."""

    bytes: Count
    xxh3: str


class Chunk(Struct, frozen=True, array_like=True, gc=False):
    """A box of a tensor. It lies in row-major order from byte `start` of `files[file]`."""

    file: Count
    start: Count
    offsets: Shape
    sizes: Shape

    @property
    def box(self) -> Box:
        return Box(self.offsets, self.sizes)


class StoredTensor(Struct, frozen=True, gc=False, omit_defaults=True):
    """A whole tensor, and either the chunks that it is stored in or the grid that gives them."""

    dtype: str
    item_bytes: Annotated[int, Meta(ge=1, le=16)]
    shape: Shape
    chunks: list[Chunk]
    grid: Grid | None = None

    @property
    def bytes(self) -> int:
        return prod(self.shape) * self.item_bytes


class Table(NamedTuple):
    """The part of a manifest that is known once a save is planned."""

    tensors: dict[str, StoredTensor]
    headers: list[FileHeader]


class Manifest(Struct, frozen=True, omit_defaults=True):
    """Lists a checkpoint's files and tensors. The checkpoint exists once this is written."""

    step: Count
    saved_at: datetime
    written_by: str
    world_size: Annotated[int, Meta(ge=1)]
    parts: list[str]
    differed: list[str]
    """The parts that were not alike on every rank, outside what is kept for each rank."""
    alike: list[str]
    """The random generators that were alike on every one of several ranks."""
    files: list[StoredFile]
    tensors: dict[str, StoredTensor]
    provenance: Provenance = Provenance()
    headers: list[FileHeader] = []
    """If a tensor has a grid, the header of each safetensors file. Those come first in `files`."""


class RankRecord(Struct, frozen=True):
    """One rank's state, with each tensor replaced by its key."""

    state: dict[str, Any]
    rng: dict[str, Any]
    renamed: dict[str, str]
    """The keys under which this rank's own versions of tensors are stored."""
    unlisted: dict[str, Any] = {}
    """What no state_dict lists: a record for each of its `owners`, and nodes for its `tensors`."""
    pretrained: dict[str, Any] = {}
    """What an export needs to know of each Transformers or PEFT model, by its path."""

    def stored_key(self, key: str) -> str:
        """Return the manifest's key for the tensor that this rank's nodes call `key`."""
        return self.renamed.get(key, key)


class _Envelope(Struct):
    """Wraps a manifest in the same way in every version, so a later one is not taken for damage."""

    kind: Literal["checkpoint"]
    version: int
    xxh3: str
    checkpoint: msgspec.Raw


def checksums(data: memoryview) -> list[str]:
    """Return the checksum of each block of a file."""
    starts = range(0, len(data), BLOCK_BYTES)
    return [xxh3_64_hexdigest(data[start : start + BLOCK_BYTES]) for start in starts]


def encode(manifest: Manifest) -> dict[str, bytes]:
    """Return the bytes of the files that commit a checkpoint, by name. The manifest is last."""
    files = {}
    if sum(file.blocks for file in manifest.files) > _MOST_LISTED_BLOCKS:
        manifest, files[CHECKSUMS] = _move_checksums_out(manifest)
    body = msgspec.json.encode(manifest)
    checksum = xxh3_64_hexdigest(body, seed=VERSION)
    files[MANIFEST] = to_json(_Envelope("checkpoint", VERSION, checksum, msgspec.Raw(body)))
    return files


def _move_checksums_out(manifest: Manifest) -> tuple[Manifest, bytes]:
    """Put the long lists of checksums in a file, of which a rank reads only the part it needs."""
    files, packed = [], bytearray()
    for file in manifest.files:
        if isinstance(file.xxh3, list) and len(file.xxh3) > 2:
            files.append(StoredFile(file.name, file.bytes, len(packed) // HASH_BYTES))
            packed += bytes.fromhex("".join(file.xxh3))
        else:
            files.append(file)
    files.append(StoredFile(CHECKSUMS, len(packed), checksums(memoryview(packed))))
    return msgspec.structs.replace(manifest, files=files), bytes(packed)


def check_describable(table: Table, files: int) -> None:
    """Refuse a plan whose manifest a restore would not read, before any data is written."""
    size = len(msgspec.json.encode(table)) + files * _FILE_ENTRY_BYTES + _OTHER_BYTES
    if size > LARGEST_JSON_BYTES:
        raise InputError(
            f"The state's {len(table.tensors):,} tensors take over 1 GiB to describe, which is "
            "more than a restore reads. A tensor that differs between ranks counts once for each. "
            "Join small tensors into larger ones, or make them DTensors."
        )


def to_json(value: Struct) -> bytes:
    """Encode a record or a manifest, and refuse one that a restore would not read."""
    data = msgspec.json.encode(value)
    if len(data) > LARGEST_JSON_BYTES:
        raise InputError(
            "The state takes over 1 GiB to describe, which is more than a restore reads. "
            "Keep long lists in tensors, and join small tensors into larger ones."
        )
    return data


def from_json(data: bytes | bytearray | msgspec.Raw, kind: type[T], file: str) -> T:
    """Decode the contents of `file`, or raise `Damaged`."""
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise Damaged(f"{file} is not valid: {quote(error, 120)}") from None


def check_json_size(size: int, file: str) -> None:
    """Raise `Damaged` for a file that is larger than any save writes, before it is read."""
    if size > LARGEST_JSON_BYTES:
        raise Damaged(f"{file} is over the limit of 1 GiB")


def decode(data: bytes) -> Manifest:
    """Read the bytes of manifest.json, or raise `Damaged` or `NewerFormat`."""
    envelope = from_json(data, _Envelope, MANIFEST)
    version = envelope.version
    is_known = 1 <= version <= VERSION
    if envelope.xxh3 != xxh3_64_hexdigest(memoryview(envelope.checkpoint), seed=version % 2**64):
        odd = "" if is_known else f", and gives the unknown format version {quote(version)}"
        raise Damaged(f"{MANIFEST} does not match its checksum{odd}")
    if not is_known:
        raise NewerFormat(
            f"It has format version {version}, and this checkpace reads up to {VERSION}. "
            "Upgrade checkpace."
        )
    manifest = from_json(envelope.checkpoint, Manifest, MANIFEST)
    _check_files(manifest)
    _check_tensors(manifest)
    return manifest


def _check_files(manifest: Manifest) -> None:
    packed = sum(file.bytes for file in manifest.files if file.name == CHECKSUMS) // HASH_BYTES
    for file in manifest.files:
        if not (DATA_FILE.fullmatch(file.name) or file.name == CHECKSUMS):
            raise Damaged(f"{MANIFEST} names {quote(file.name)}, which is no file of a checkpoint")
        if isinstance(file.xxh3, list):
            is_covered = len(file.xxh3) == file.blocks
        else:
            is_covered = file.name != CHECKSUMS and file.xxh3 < file.xxh3 + file.blocks <= packed
        if not is_covered:
            raise Damaged(f"{MANIFEST} gives {file.name} a size that its checksums do not cover")
    if len(manifest.headers) > len(manifest.files) or not all(
        file.name.endswith(".safetensors")
        and 8 < header.bytes <= min(file.bytes, LARGEST_JSON_BYTES)
        for file, header in zip(manifest.files, manifest.headers, strict=False)
    ):
        raise Damaged(f"{MANIFEST} lists a header that its file cannot have")
    names = {file.name for file in manifest.files}
    if len(names) < len(manifest.files) or not all(
        record_file(rank) in names for rank in range(manifest.world_size)
    ):
        raise Damaged(f"{MANIFEST} does not list each rank's files once")


def _check_tensors(manifest: Manifest) -> None:
    """Check that no tensor can ask for more memory than the files have bytes."""
    # Each chunk uses up room in its file, so that many chunks cannot claim the same bytes.
    room = [file.bytes for file in manifest.files]
    room_for_grids = sum(room)
    for key, stored in manifest.tensors.items():
        if stored.grid:
            room_for_grids -= stored.bytes
            fits = stored.grid.fits(stored.shape, manifest.world_size)
            if stored.chunks or room_for_grids < 0 or not fits:
                raise Damaged(f"{MANIFEST} gives {quote(key)} a grid that its files cannot hold")
            continue
        total = 0
        for chunk in stored.chunks:
            size = prod(chunk.sizes) * stored.item_bytes
            if not (
                chunk.file < len(room)
                and size <= room[chunk.file]
                and chunk.start + size <= manifest.files[chunk.file].bytes
                and _within(chunk, stored.shape)
            ):
                raise Damaged(f"{MANIFEST} puts {quote(key)} outside its file or its shape")
            room[chunk.file] -= size
            total += size
        if total != stored.bytes:
            raise Damaged(f"{MANIFEST} gives {quote(key)} a shape that its chunks do not fill")


def _within(chunk: Chunk, shape: Shape) -> bool:
    if chunk.sizes == shape:
        return chunk.offsets == (0,) * len(shape)
    return len(chunk.offsets) == len(chunk.sizes) == len(shape) and all(
        offset + size <= whole
        for offset, size, whole in zip(chunk.offsets, chunk.sizes, shape, strict=True)
    )
