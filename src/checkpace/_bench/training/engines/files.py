"""Libraries that write named tensors from one process.

Rank 0 writes what is replicated and each rank its own shards, so nothing is gathered or written
twice. What is not a tensor goes beside them with torch.save.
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

_SHARED, _OWN = "shared", "rank"
_MARK = "\0tensor "
_NUMPY: list[Any] = [
    np.ndarray,
    np.dtype,
    np.empty(0).__reduce__()[0],
    np.float64(0).__reduce__()[0],
    *(type(np.dtype(code)) for code in "?bhilBHILefd"),
]


class Files(ABC):
    def __init__(self) -> None:
        self._rank = dist.get_rank() if dist.is_initialized() else 0

    @abstractmethod
    def write(self, named: dict[str, Tensor], path: Path) -> None: ...

    @abstractmethod
    def read(self, path: Path) -> Mapping[str, Tensor]: ...

    def save(self, state: dict[str, Any], folder: str) -> Callable[[], None] | None:
        files: dict[str, dict[str, Tensor]] = {_SHARED: {}, _OWN: {}}
        marks: dict[object, str] = {}

        def marked(own: bool, leaf: Any) -> Any:
            if not tensors.is_dense(leaf):
                return leaf
            if (identity := tensors.identity(leaf)) not in marks:
                file = _OWN if own or isinstance(leaf, DTensor) else _SHARED
                files[file][key := str(len(files[file]))] = tensors.local(leaf).detach()
                marks[identity] = f"{_MARK}{file} {key} {isinstance(leaf, DTensor):d}"
            return marks[identity]

        rest = {
            name: pytree.tree_map(partial(marked, isinstance(part, PerRank)), trees.plain(part))
            for name, part in state.items()
        }
        torch.save(rest, Path(folder, f"rest-{self._rank}"))
        for file, named in files.items():
            if named and (file == _OWN or self._rank == 0):
                self.write(named, self._path(folder, file))
        return None

    def load(self, state: dict[str, Any], folder: str) -> None:
        present = {name: dict(trees.leaves(trees.plain(part))) for name, part in state.items()}
        # Only classes that the running state already holds, so the file runs no code of its own.
        kinds = {type(leaf) for part in present.values() for leaf in part.values()}
        with torch.serialization.safe_globals([*kinds - {Tensor, DTensor}, *_NUMPY]):
            rest = torch.load(Path(folder, f"rest-{self._rank}"), weights_only=True)
        read = cache(lambda file: self.read(self._path(folder, file)))

        def filled(part: Any, present: dict[str, Any], path: Any, leaf: Any) -> Any:
            if not (isinstance(leaf, str) and leaf.startswith(_MARK)):
                return leaf
            file, key, sharded = leaf.removeprefix(_MARK).split()
            if isinstance(like := present.get(pytree.keystr(path)), Tensor):
                return _like(read(file)[key], like)
            new = self.owned(read(file)[key])
            # Only an optimizer makes shards as it goes, and they are like its parameters.
            return _like(new, optimizers.parameters(part)[path[1].key]) if int(sharded) else new

        for name, tree in rest.items():
            fill = partial(filled, state[name], present[name])
            state[name] = trees.put(state[name], pytree.tree_map_with_path(fill, tree))

    def owned(self, tensor: Tensor) -> Tensor:
        """For a tensor that the state will keep."""
        return tensor

    def _path(self, folder: str, file: str) -> Path:
        return Path(folder, file if file == _SHARED else f"{file}-{self._rank}")


def _like(tensor: Tensor, like: Any) -> Tensor:
    if not isinstance(like, DTensor):
        return tensor
    return DTensor.from_local(
        tensor, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


class _Mapped(Files):
    def owned(self, tensor: Tensor) -> Tensor:
        # Left mapped, it would keep the file on the disk. A copy to a GPU is made in any case.
        return tensor if torch.cuda.is_initialized() else tensor.clone()


class TorchSave(_Mapped):
    def write(self, named: dict[str, Tensor], path: Path) -> None:
        torch.save(named, path)

    def read(self, path: Path) -> Mapping[str, Tensor]:
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=True))


class Safetensors(_Mapped):
    def __init__(self) -> None:
        super().__init__()
        import safetensors.torch

        self._library = safetensors.torch

    def write(self, named: dict[str, Tensor], path: Path) -> None:
        self._library.save_file({key: each.contiguous() for key, each in named.items()}, path)

    def read(self, path: Path) -> Mapping[str, Tensor]:
        return self._library.load_file(path)


class Tensorizer(Files):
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


class Orbax(Files):
    """Each rank is a JAX program of its own, on the CPU."""

    def __init__(self) -> None:
        super().__init__()
        # JAX would otherwise take most of each GPU's memory.
        os.environ["JAX_PLATFORMS"] = "cpu"
        from orbax.checkpoint import StandardCheckpointer

        # One each, as a checkpointer's second save would wait for its first.
        self._savers = {file: StandardCheckpointer() for file in (_SHARED, _OWN)}

    def save(self, state: dict[str, Any], folder: str) -> Callable[[], None]:
        super().save(state, folder)
        return self._wait

    def write(self, named: dict[str, Tensor], path: Path) -> None:
        # NumPy has no bfloat16, so each goes as integers, under a name that holds its dtype.
        arrays = {
            f"{key}-{str(each.dtype).removeprefix('torch.')}": tensors.bits(each).cpu().numpy()
            for key, each in named.items()
        }
        self._savers[path.name.partition("-")[0]].save(path, arrays)

    def read(self, path: Path) -> Mapping[str, Tensor]:
        arrays = self._savers[_SHARED].restore(path)
        names = (name.partition("-") for name in arrays)
        return {
            key: torch.as_tensor(array).view(getattr(torch, dtype))
            for (key, _, dtype), array in zip(names, arrays.values(), strict=True)
        }

    def _wait(self) -> None:
        for saver in self._savers.values():
            saver.wait_until_finished()
