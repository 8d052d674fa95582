"""Read a torch.save file or a folder of PyTorch's distributed checkpoint (DCP).

Both are pickles. Only data is taken from them: an object of any class that is not listed here
becomes an `UnreadObject`, and nothing that the file names is imported or called.
"""

import argparse
import io
import pickle
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.checkpoint import filesystem, metadata

from checkpace._core.errors import InputError
from checkpace._store.state.leaves import numpy_description

_DCP_INDEX = ".metadata"
_DCP_CLASSES = (
    *(metadata.Metadata, metadata.MetadataIndex, metadata.ChunkStorageMetadata, torch.Size),
    *(metadata.TensorStorageMetadata, metadata.BytesStorageMetadata, filesystem._StorageInfo),
)


class UnreadObject:
    """Stands for an object that only its own code could have made."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        pass


def _numpy_scalar(dtype: UnreadObject, data: bytes) -> Any:
    """Make a NumPy number, such as a learning rate that np.cos gave."""
    return np.frombuffer(data, numpy_description(np.dtype(dtype.arguments[0])))[0].item()


class _AnyMapping:
    """Makes a plain dict in place of a dict's subclass, such as a defaultdict."""

    def __new__(cls, *arguments: Any) -> Any:
        return {}


def _stand_in(name: str) -> Any:
    """Choose what the unpickler gets for a class or a function that a file names."""
    if name.startswith("numpy.") and name.endswith("multiarray.scalar"):
        return _numpy_scalar
    if name == "argparse.Namespace":
        return argparse.Namespace
    return _AnyMapping if name.endswith(("defaultdict", ".AttributeDict")) else UnreadObject


@contextmanager
def _without_numpy_globals() -> Iterator[None]:
    """Hide the NumPy classes that another library has allowed, as they do not fit our stand-ins."""
    serialization = torch.serialization
    before = serialization.get_safe_globals()
    serialization.clear_safe_globals()
    serialization.add_safe_globals([entry for entry in before if not _is_numpys(entry)])
    try:
        yield
    finally:
        serialization.add_safe_globals(before)


def _is_numpys(entry: Any) -> bool:
    name = entry[1] if isinstance(entry, tuple) else entry.__module__
    return str(name).startswith("numpy")


@_without_numpy_globals()
def _load(source: Path | IO[bytes]) -> Any:
    """Load what torch.save wrote, through PyTorch's own restricted unpickler."""
    is_zip = zipfile.is_zipfile(source)
    allowed: list[Any] = [UnreadObject]
    if is_zip:
        _rewind(source)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(source)
        allowed += [(_stand_in(name), name) for name in names]
    _rewind(source)
    with torch.serialization.safe_globals(allowed):
        mapped = is_zip and isinstance(source, Path)
        return torch.load(source, map_location="cpu", weights_only=True, mmap=mapped)


def _rewind(source: Path | IO[bytes]) -> None:
    if not isinstance(source, Path):
        source.seek(0)


def read(path: Path) -> Any:
    """Return a checkpoint's contents. A DCP folder's tensors are `ShardedEntry`s, not yet read."""
    if not path.exists():
        raise InputError(f"start_from is {path}, which does not exist. Every rank must see it.")
    if path.is_dir() and not (path / _DCP_INDEX).is_file():
        raise InputError(
            f"start_from is {path}, a folder with no {_DCP_INDEX} file. Give a file that "
            "torch.save wrote, or the folder of one finished DCP checkpoint."
        )
    try:
        return _read_dcp(path) if path.is_dir() else _load(path)
    except InputError:
        raise
    except Exception as error:
        # PyTorch's own message advises turning its safeguard off.
        is_refused = str(error).startswith("Weights only")
        why = "it is no torch.save file, or needs code to be run" if is_refused else error
        raise InputError(
            f"start_from is {path}, which cannot be read as data ({why!s:.200}). "
            "If it is whole "
            "and you trust it, load it yourself, and torch.save only its state_dicts and its step."
        ) from error


class _TensorProperties:
    """Takes only the dtype of DCP's class, whose other fields are pickled as calls."""

    def __setstate__(self, state: Any) -> None:
        self.dtype = state[0]


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name == "TensorProperties":
            return _TensorProperties
        for kind in _DCP_CLASSES:
            if (module, name) == (kind.__module__, kind.__name__):
                return kind
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        return UnreadObject


@dataclass
class ShardedEntry:
    """One entry of a DCP folder. Entries are read one at a time, as a model may not fit whole."""

    folder: Path
    described: Any
    places: list[tuple[Sequence[int] | None, Any]]
    """Each chunk's offsets in the tensor, and where it is stored."""

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.described.size)

    def read(self) -> Tensor:
        whole = torch.empty(self.shape, dtype=self.described.properties.dtype, device="cpu")
        filled = 0
        for offsets, place in self.places:
            chunk = _read_chunk(self.folder, place)
            box = (slice(at, at + n) for at, n in zip(offsets or (), chunk.shape, strict=True))
            whole[tuple(box)] = chunk
            filled += chunk.numel()
        if filled != whole.numel():
            raise InputError(f"{self.folder} lacks some shards of a tensor.")
        return whole


def _read_chunk(folder: Path, place: Any) -> Any:
    if Path(place.relative_path).name != place.relative_path:
        raise InputError(f"{folder / _DCP_INDEX} names a file outside its folder.")
    if getattr(place, "transform_descriptors", None):
        raise InputError(f"{folder} is compressed. Save it again with no DCP extensions.")
    try:
        with (folder / place.relative_path).open("rb") as file:
            file.seek(place.offset)
            return _load(io.BytesIO(file.read(place.length)))
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
        raise InputError(
            f"{folder / place.relative_path} is missing or damaged ({error!s:.120}). Copy it again."
        ) from error


def _read_dcp(folder: Path) -> dict[Any, Any]:
    with (folder / _DCP_INDEX).open("rb") as file:
        index = _IndexUnpickler(file).load()
    places: dict[str, list[tuple[Any, Any]]] = {key: [] for key in index.state_dict_metadata}
    for chunk, place in index.storage_data.items():
        places[chunk.fqn].append((getattr(chunk, "offset", None), place))
    paths: Mapping[str, Sequence[Any]] = index.planner_data or {}
    contents: dict[Any, Any] = {}
    for key, described in index.state_dict_metadata.items():
        *parents, last = paths.get(key, [key])
        parent = contents
        for name in parents:
            parent = parent.setdefault(name, {})
        if isinstance(described, metadata.BytesStorageMetadata):
            parent[last] = _read_chunk(folder, places[key][0][1])
        else:
            parent[last] = ShardedEntry(folder, described, places[key])
    return {name: _with_lists(entry) for name, entry in contents.items()}


def _with_lists(value: Any) -> Any:
    """Make lists again of those that DCP took apart. It turned every other key into text."""
    if type(value) is not dict:
        return value
    items = {key: _with_lists(item) for key, item in value.items()}
    if items and items.keys() == set(range(len(items))):
        return [items[number] for number in range(len(items))]
    return items
