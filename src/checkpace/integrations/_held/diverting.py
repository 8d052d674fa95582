"""Stand in for the functions with which a trainer writes tensors, while it saves to one folder."""

import io
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, serialization

from checkpace._checkpoints import divergence
from checkpace._store import shards
from checkpace._store.state import tensors
from checkpace._store.watching import Weight, scan_weights, weights_in
from checkpace.integrations._held.files import FilePiece, HeldFile
from checkpace.integrations._held.memory import HostMemory

_SAFETENSORS_WRITERS = (
    ("safetensors.torch", "save_file"),
    ("transformers.modeling_utils", "safe_save_file"),
    ("peft.peft_model", "safe_save_file"),
    ("accelerate.utils.other", "safe_save_file"),
)
"""The modules in which a trainer looks safetensors' writer up, and its name in each."""
_DCP_WRITER = ("torch.distributed.checkpoint.filesystem", "_write_files_from_queue")

_Place = tuple[torch.device, int, int]
"""Where a tensor's bytes lie: its device, its address and their number."""


class Diversion:
    """What one rank writes into `folder` in one save. Without `memory`, nothing is held."""

    def __init__(self, folder: Path, memory: HostMemory | None) -> None:
        self.folder = folder
        self.held: dict[str, HeldFile] = {}
        """The files that have yet to be written, by their paths within the folder."""
        self.written: set[str] = set()
        """The files that this rank was seen to write at once."""
        self.unheld_bytes = 0
        """The bytes that were written at once for lack of memory."""
        self._memory = memory
        self._copies: dict[_Place, Tensor] = {}
        self._thread = threading.get_ident()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Divert this thread's writes into the folder. All others go on as they would."""
        with ExitStack() as stack:

            def stand_in(module: str, name: str, library: str, wrapper: Callable[..., Any]) -> None:
                owner = sys.modules.get(module)
                stock = getattr(owner, name, None)
                # A function that somebody else has put there may write other bytes.
                if stock and getattr(stock, "__module__", "").startswith(f"{library}."):
                    stack.enter_context(patch.object(owner, name, partial(wrapper, stock)))

            stand_in("torch.serialization", "_open_zipfile_writer", "torch", self._open_archive)
            for module, name in _SAFETENSORS_WRITERS:
                stand_in(module, name, "safetensors", self._save_safetensors)
            if self._memory:
                stand_in(*_DCP_WRITER, "torch", _write_without_syncing)
            yield

    def readable(self, name: str) -> Path | io.BytesIO | None:
        """Give a file of the folder, without its tensors if it is held, or None if it is absent."""
        if name in self.held:
            self.held[name].without_tensors().write_to(file := io.BytesIO())
            file.seek(0)
            return file
        return self.folder / name if (self.folder / name).exists() else None

    def start_scan(self, state: Mapping[str, Any]) -> Callable[[], dict[str, int]]:
        """Look for weights that are not finite, and return what finishes that on any thread.

        Only the weights of which there is no copy are read now.
        """
        copied: list[tuple[Weight, Tensor]] = []
        live = []
        for weight in weights_in(state)[0]:
            mine = tensors.local(weight.tensor)
            copy = self._copies.get(_place(mine)) if mine.is_contiguous() else None
            if copy is None:
                live.append(weight)
            else:
                copied.append((weight, copy))
        dtypes = [_dtype_name(weight.tensor) for weight, _ in copied]
        scans = [scan_weights(live)]

        def finish() -> dict[str, int]:
            for (weight, copy), dtype in zip(copied, dtypes, strict=True):
                if (level := divergence.level(copy.numpy().data, dtype)) > weight.harmless:
                    scans.append({weight.name: level})
            return divergence.worst(scans)

        return finish

    def forget(self) -> None:
        """Let go of the copies, whose memory the next save will use."""
        self.held, self._copies = {}, {}

    def _name_of(self, target: object) -> str | None:
        """Give a file's path within the folder, or None if it is not this save's to divert."""
        if threading.get_ident() != self._thread or not isinstance(target, str | os.PathLike):
            return None
        path = Path(os.path.abspath(target))  # noqa: PTH100 (resolving would ask the file system)
        return str(path.relative_to(self.folder)) if path.is_relative_to(self.folder) else None

    def _open_archive(self, stock: Callable[..., Any], target: Any) -> Any:
        name = self._name_of(target)
        if name and self._memory:
            return self._recording(name)
        self._note_written(name)
        return stock(target)

    @contextmanager
    def _recording(self, name: str) -> Iterator["_Recorder"]:
        with ExitStack() as stack:
            yield (recorder := _Recorder(stack))
        self._hold(name, HeldFile("torch", recorder.pieces))

    def _save_safetensors(
        self, stock: Callable[..., None], tensors: Any, filename: Any, metadata: Any = None
    ) -> None:
        name = self._name_of(filename)
        if name and self._memory and metadata == {"format": "pt"} and (file := _lay_out(tensors)):
            self._hold(name, file)
        else:
            self._note_written(name)
            stock(tensors, filename, metadata=metadata)

    def _hold(self, name: str, file: HeldFile) -> None:
        assert self._memory
        sources = file.tensors
        copies = self._memory.copy(sources)
        if copies is None:
            self.unheld_bytes += sum(source.nbytes for source in sources)
            self._note_written(name)
            file.write(self.folder / name, sync=False)
            return
        self._copies.update(zip(map(_place, sources), copies, strict=True))
        self.written.discard(name)
        self.held[name] = file.with_tensors(copies)

    def _note_written(self, name: str | None) -> None:
        if name:
            self.held.pop(name, None)
            self.written.add(name)


class _Recorder:
    """Takes the place of PyTorch's archive writer, and keeps the records that it is given."""

    def __init__(self, stack: ExitStack) -> None:
        self.pieces: list[FilePiece] = []
        self._stack = stack

    def write_record(self, name: str, data: Any, size: int) -> None:
        # The first record is the pickle. After it, none of the script's own code runs.
        if not self.pieces and torch.cuda.is_initialized():
            self._stack.enter_context(_storages_left_on_gpus())
        if isinstance(data, str | bytes):
            data = data.encode() if isinstance(data, str) else data
        elif size:
            data = torch.empty(0, dtype=torch.uint8, device=data.device).set_(data)
        else:
            data = b""
        self.pieces.append(FilePiece(name, data))


@contextmanager
def _storages_left_on_gpus() -> Iterator[None]:
    """Keep `torch.save` from making a slow, unpinned copy of each storage on this thread."""
    stock: Any = torch.UntypedStorage.cpu
    thread = threading.get_ident()

    def cpu(storage: torch.UntypedStorage) -> Any:
        return storage if storage.is_cuda and threading.get_ident() == thread else stock(storage)

    with patch.object(torch.UntypedStorage, "cpu", cpu):
        yield


def _write_without_syncing(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Let DCP write its shards to the page cache only. The commit syncs them."""
    if "use_fsync" in kwargs:
        kwargs["use_fsync"] = False
    stock(*args, **kwargs)


def _lay_out(named: Any) -> HeldFile | None:
    """Describe a safetensors file, or return None to leave anything unusual to the library."""
    if not (isinstance(named, dict) and named and all(map(_is_ordinary, named.values()))):
        return None
    addresses = [tensor.data_ptr() for tensor in named.values() if tensor.nbytes]
    entries = [
        shards.ShardEntry(name, _dtype_name(tensor), tensor.element_size(), tuple(tensor.shape))
        for name, tensor in named.items()
    ]
    if len(set(addresses)) < len(addresses) or not all(entry.is_native for entry in entries):
        return None
    shard = shards.lay_out(entries)
    pieces = [FilePiece("", shard.header)]
    for entry, _ in shard.places:
        if entry.bytes:
            pieces.append(FilePiece(entry.key, tensors.as_bytes(named[entry.key].detach())))
    return HeldFile("safetensors", pieces)


def _is_ordinary(tensor: Any) -> bool:
    if type(tensor) not in (Tensor, torch.nn.Parameter) or not tensors.is_plain(tensor):
        return False
    return tensors.is_flat(tensor) or bool(tensor.is_cuda and tensor.is_contiguous())


def _dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _place(tensor: Tensor) -> _Place:
    return tensor.device, tensor.data_ptr(), tensor.nbytes


@cache
def can_divert() -> bool:
    """Try the private hook into `torch.save`, which another release of PyTorch may have moved."""
    saved = {"values": torch.arange(4.0), "empty": torch.zeros(0), "step": 3}
    diversion = Diversion(Path(os.devnull), HostMemory(1))
    try:
        # No file can be made under this name, so a save that is not diverted fails.
        with diversion.active():
            serialization.save(saved, diversion.folder / "trial.pt")
        diversion.held["trial.pt"].write_to(file := io.BytesIO())
        file.seek(0)
        loaded = torch.load(file, weights_only=True)
        return repr(loaded) == repr(saved)
    except Exception:
        return False
