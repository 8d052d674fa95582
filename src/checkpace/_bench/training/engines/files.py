"""Save and load with the libraries that write a file of named tensors from one process.

Rank 0 writes the replicated tensors, and each rank its own shards, so that nothing is gathered or
written twice. The rest of the state is its *skeleton*, in which a marker stands for each tensor.
Each rank writes its skeleton with torch.save.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from checkpace._bench.training import trees
from checkpace._store.per_rank import PerRank
from checkpace._store.state import optimizers, tensors

_SHARED_FILE, _RANK_FILE = "shared", "rank"
_MARKER = "\0tensor "
"""This begins a marker. The file, the tensor's key in it, and 1 for a shard or else 0 follow."""
_NUMPY_GLOBALS: list[Any] = [
    np.ndarray,
    np.dtype,
    np.empty(0).__reduce__()[0],
    np.float64(0).__reduce__()[0],
    *(type(np.dtype(code)) for code in "?bhilBHILefd"),
]
"""These are what torch.load must be allowed in order to read NumPy's arrays and scalars."""


class TensorFileEngine(ABC):
    """Splits a state into tensors and a skeleton. A subclass writes and reads the tensors."""

    maps_files = False
    """Whether `read` gives tensors that are still mapped from their file."""

    def __init__(self) -> None:
        self._rank = dist.get_rank() if dist.is_initialized() else 0

    @abstractmethod
    def write(self, named: dict[str, Tensor], path: Path) -> None: ...

    @abstractmethod
    def read(self, path: Path) -> Mapping[str, Tensor]: ...

    def save(self, state: dict[str, Any], folder: str) -> Callable[[], None] | None:
        skeleton, files = _split(state)
        torch.save(skeleton, self._skeleton_path(folder))
        for file, named in files.items():
            if named and (file == _RANK_FILE or self._rank == 0):
                self.write(named, self._path(folder, file))
        return None

    def load(self, state: dict[str, Any], folder: str) -> None:
        present = {name: dict(trees.leaves(trees.to_tree(part))) for name, part in state.items()}
        # Only classes that the running state holds are allowed, so the file runs no other code.
        classes = {type(leaf) for leaves in present.values() for leaf in leaves.values()}
        with torch.serialization.safe_globals([*(classes - {Tensor, DTensor}), *_NUMPY_GLOBALS]):
            skeleton = torch.load(self._skeleton_path(folder), weights_only=True)

        @cache
        def read_once(file: str) -> Mapping[str, Tensor]:
            return self.read(self._path(folder, file))

        def replace_marker(name: str, path: Any, leaf: Any) -> Any:
            if not (isinstance(leaf, str) and leaf.startswith(_MARKER)):
                return leaf
            file, key, is_shard = leaf.removeprefix(_MARKER).split()
            tensor = read_once(file)[key]
            target = present[name].get(pytree.keystr(path))
            if isinstance(target, Tensor):
                return _sharded_like(target, tensor)
            # There is nothing to copy it into, so the state keeps this very tensor. If it stayed
            # mapped, it would keep the file on the disk. A copy to a GPU is made in any case.
            if self.maps_files and not torch.cuda.is_initialized():
                tensor = tensor.clone()
            if is_shard == "0":
                return tensor
            # Only an optimizer makes shards as it goes. Their path is ["state"][parameter][...].
            return _sharded_like(optimizers.parameters(state[name])[path[1].key], tensor)

        for name, marked in skeleton.items():
            tree = pytree.tree_map_with_path(partial(replace_marker, name), marked)
            state[name] = trees.load_tree(state[name], tree)

    def _path(self, folder: str, file: str) -> Path:
        return Path(folder, file if file == _SHARED_FILE else f"{file}-{self._rank}")

    def _skeleton_path(self, folder: str) -> Path:
        return Path(folder, f"rest-{self._rank}")


def _split(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, dict[str, Tensor]]]:
    """Return a state's skeleton, and the tensors for each file. Tied tensors share one marker."""
    files: dict[str, dict[str, Tensor]] = {_SHARED_FILE: {}, _RANK_FILE: {}}
    markers: dict[object, str] = {}

    def replace_tensor(is_per_rank: bool, leaf: Any) -> Any:
        if not tensors.is_dense(leaf):
            return leaf
        identity = tensors.identity(leaf)
        if identity not in markers:
            is_shard = isinstance(leaf, DTensor)
            file = _RANK_FILE if is_per_rank or is_shard else _SHARED_FILE
            key = str(len(files[file]))
            files[file][key] = tensors.local(leaf).detach()
            markers[identity] = f"{_MARKER}{file} {key} {int(is_shard)}"
        return markers[identity]

    skeleton = {}
    for name, part in state.items():
        replace = partial(replace_tensor, isinstance(part, PerRank))
        skeleton[name] = pytree.tree_map(replace, trees.to_tree(part))
    return skeleton, files


def _sharded_like(template: Any, shard: Tensor) -> Tensor:
    """Wrap a rank's shard as a DTensor with the layout of `template`, if that is one."""
    if not isinstance(template, DTensor):
        return shard
    return DTensor.from_local(
        shard,
        template.device_mesh,
        template.placements,
        shape=template.shape,
        stride=template.stride(),
    )


class TorchSaveEngine(TensorFileEngine):
    """Writes with torch.save, and maps the file to read it."""

    maps_files = True

    def write(self, named: dict[str, Tensor], path: Path) -> None:
        torch.save(named, path)

    def read(self, path: Path) -> Mapping[str, Tensor]:
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=True))


class SafetensorsEngine(TensorFileEngine):
    """Writes and reads with safetensors. Like the others, it imports that before a clock starts."""

    maps_files = True

    def __init__(self) -> None:
        super().__init__()
        import safetensors.torch

        self._library = safetensors.torch

    def write(self, named: dict[str, Tensor], path: Path) -> None:
        self._library.save_file({key: tensor.contiguous() for key, tensor in named.items()}, path)

    def read(self, path: Path) -> Mapping[str, Tensor]:
        return self._library.load_file(path)


class TensorizerEngine(TensorFileEngine):
    """Writes and reads with CoreWeave's tensorizer."""

    def __init__(self) -> None:
        super().__init__()
        import tensorizer

        self._library = tensorizer

    def write(self, named: dict[str, Tensor], path: Path) -> None:
        serializer = self._library.TensorSerializer(path)
        serializer.write_state_dict(named)
        serializer.close()

    def read(self, path: Path) -> Mapping[str, Tensor]:
        return dict(self._library.TensorDeserializer(path, device="cpu"))


class TorchCheckpointingEngine(TensorFileEngine):
    """Writes with torch-checkpointing, whose ranks commit together and each write all they hold."""

    maps_files = True

    def __init__(self) -> None:
        super().__init__()
        from torch_checkpointing import CheckpointManager

        config: Any = CheckpointManager.Config.with_async_save()
        # The copy must be complete before the next step changes the state.
        config.save.staging_config.use_async_staging = False
        self._manager = config.build()

    def save(self, state: dict[str, Any], folder: str) -> Any:
        skeleton, files = _split(state)
        torch.save(skeleton, self._skeleton_path(folder))
        # It commits by renaming a folder, so that one must not exist yet.
        return self._manager.save(str(Path(folder, "checkpoint")), files)

    def write(self, named: dict[str, Tensor], path: Path) -> None:
        raise NotImplementedError("One call to the manager writes all of a rank's files.")

    def read(self, path: Path) -> Mapping[str, Tensor]:
        file = _SHARED_FILE if path.name == _SHARED_FILE else _RANK_FILE
        return dict(self._manager.load(path.with_name("checkpoint"), into={file: None})[file])


class OrbaxEngine(TensorFileEngine):
    """Writes in the background with Orbax. Each rank is a JAX program of its own, on the CPU."""

    def __init__(self) -> None:
        super().__init__()
        # JAX would otherwise take most of each GPU's memory.
        os.environ["JAX_PLATFORMS"] = "cpu"
        from orbax.checkpoint import StandardCheckpointer

        # Each file has its own, since a checkpointer's second save would wait for its first.
        self._checkpointers = {file: StandardCheckpointer() for file in (_SHARED_FILE, _RANK_FILE)}

    def save(self, state: dict[str, Any], folder: str) -> Callable[[], None]:
        super().save(state, folder)
        return self._wait

    def write(self, named: dict[str, Tensor], path: Path) -> None:
        # NumPy has no bfloat16, so a tensor goes as integers, under a name that holds its dtype.
        arrays = {}
        for key, tensor in named.items():
            dtype = str(tensor.dtype).removeprefix("torch.")
            arrays[f"{key}-{dtype}"] = tensors.bits(tensor).cpu().numpy()
        file = _SHARED_FILE if path.name == _SHARED_FILE else _RANK_FILE
        self._checkpointers[file].save(path, arrays)

    def read(self, path: Path) -> Mapping[str, Tensor]:
        named = {}
        for name, array in self._checkpointers[_SHARED_FILE].restore(path).items():
            key, _, dtype = name.partition("-")
            named[key] = torch.as_tensor(array).view(getattr(torch, dtype))
        return named

    def _wait(self) -> None:
        for checkpointer in self._checkpointers.values():
            checkpointer.wait_until_finished()
