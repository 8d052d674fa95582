"""Walk a state, and part it into tagged JSON and tensors. The state is not changed."""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from checkpace._core.errors import InputError, quote
from checkpace._store.per_rank import PerRank
from checkpace._store.state import arrays, containers, leaves, modules, optimizers, rng, tensors
from checkpace._store.state.holders import adapted, is_loader, is_stateful
from checkpace._store.state.leaves import Unsupported
from checkpace._store.state.modules import DEEPEST, Path, dotted

_SIMPLE = {int, float, str, bool, type(None)}
_CODE = (type, functools.partial)
_SAVEABLE = (
    "Save tensors, arrays, plain values, containers of these, or objects with state_dict and "
    "load_state_dict"
)


def check_state(state: object) -> None:
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise InputError(
            "The state must be a dict of named parts, with text for its keys, like "
            "{'model': model, 'optimizer': optimizer}."
        )


class Capture:
    def __init__(self, state: Mapping[str, Any]) -> None:
        check_state(state)
        self.tensors: dict[str, Tensor] = {}
        self.parts: dict[str, str] = {}
        """The part of the state that each tensor came from."""
        self.personal: set[str] = set()
        """The keys of tensors that are kept for each rank."""
        self.generators: dict[str, Any] = {}
        self._keys: dict[Hashable, str] = {}
        self._names = modules.parameter_names(state)
        self._owners = 0
        self._per_rank = 0
        self.state = {name: self._node(value, (name,)) for name, value in state.items()}
        self.rng = {
            name: self._generator(each, ("", name)) for name, each in rng.of_the_process().items()
        }

    def _node(self, value: Any, path: Path) -> Any:
        try:
            if leaves.is_leaf(value):
                return leaves.encode(value)
            if len(path) + self._owners + self._per_rank > DEEPEST:
                raise Unsupported(f"holds itself, or is nested over {DEEPEST} deep. Flatten it")
            if tensors.is_dense(value):
                return self._tensor(value, path)
            return self._other(value, path)
        except Unsupported as error:
            raise InputError(f"The state's {quote(dotted(path), 120)} {error}.") from None

    def _other(self, value: Any, path: Path) -> Any:
        if isinstance(value, PerRank):
            return self._for_each_rank(lambda: self._node(value.value, path))
        if rng.is_generator(value):
            return self._generator(value, path)
        if is_stateful(value):
            if is_loader(value):
                return self._for_each_rank(lambda: self._stateful(value, path))
            return self._stateful(adapted(value), path)
        if pieces := arrays.split(value) or containers.split(value):
            return self._container(pieces, path)
        if self._owners and (inspect.isroutine(value) or isinstance(value, _CODE)):
            # Schedulers keep functions among their numbers. The restoring program has its own.
            return {"$": "code"}
        if isinstance(value, torch.utils.data.DataLoader):
            raise Unsupported("is a DataLoader, which has no state. Use a StatefulDataLoader")
        raise Unsupported(
            f"is of type {type(value).__name__}, which only pickle could save. {_SAVEABLE}"
        )

    def _container(self, pieces: containers.Pieces, path: Path) -> Any:
        keys = range(len(pieces.items)) if pieces.keys is None else pieces.keys
        items = [
            leaves.encode(item) if type(item) in _SIMPLE else self._node(item, (*path, key))
            for key, item in zip(keys, pieces.items, strict=True)
        ]
        if pieces.facts["$"] == "list":
            return items
        if pieces.keys is None:
            return pieces.facts | {"items": items}
        return pieces.facts | {"keys": [self._key(key, path) for key in keys], "items": items}

    def _key(self, key: Any, path: Path) -> Any:
        if leaves.is_leaf(key):
            return leaves.encode(key)
        if not (pieces := containers.split(key)):
            raise Unsupported(f"has a {type(key).__name__} for a key. Use text or numbers")
        for item in pieces.items:
            self._key(item, path)
        return self._container(pieces, path)

    def _tensor(self, tensor: Tensor, path: Path) -> dict[str, Any]:
        tensors.check(tensor)
        # A DTensor already says which rank has what.
        personal = bool(self._per_rank) and not isinstance(tensor, DTensor)
        identity = (tensors.identity(tensor), personal)
        if identity not in self._keys:
            # "@" marks one rank's version of a tensor, and safetensors reserves one name.
            key = dotted(path).encode(errors="replace").decode().replace("@", "_")
            while key in self.tensors or key == "__metadata__":
                key += f"~{len(self.tensors)}"
            self._keys[identity], self.tensors[key], self.parts[key] = key, tensor, path[0]
            if personal:
                self.personal.add(key)
        node: dict[str, Any] = {"$": "tensor", "key": self._keys[identity]}
        if isinstance(tensor, DTensor):
            node["placements"] = str(tensor.placements)
        if not tensor.is_cpu:
            node["device"] = tensor.device.type
        if tensor.requires_grad and tensor.is_leaf:
            node["grad"] = "parameter" if isinstance(tensor, nn.Parameter) else "tensor"
        return node

    def _generator(self, generator: Any, path: Path) -> dict[str, Any]:
        self.generators[dotted(path)] = node = rng.encode(generator)
        return node

    def _for_each_rank(self, encode: Callable[[], Any]) -> dict[str, Any]:
        self._per_rank += 1
        node = {"$": "per_rank", "value": encode()}
        self._per_rank -= 1
        return node

    def _stateful(self, owner: Any, path: Path) -> dict[str, Any]:
        try:
            state = owner.state_dict()
        except Exception as error:
            raise InputError(
                f"The state's {quote(dotted(path), 120)} failed in state_dict(): {error!r}"
            ) from error
        node: dict[str, Any] = {"$": "object", "class": type(owner).__name__}
        if isinstance(owner, nn.Module):
            plain = modules.plain_names(owner)
            node, state = {"$": "module"}, {plain(key): item for key, item in state.items()}
        elif optimizers.is_standard(owner, state):
            labels, parameters = optimizers.labels(owner, self._names), optimizers.parameters(owner)
            node |= {"$": "optimizer", "settings": sorted(owner.defaults)}
            node["parameters"] = [
                [[labels[number], list(parameters[number].shape)] for number in group["params"]]
                for group in state["param_groups"]
            ]
            state = optimizers.relabelled(state, dict(enumerate(labels)))
        self._owners += 1
        node["value"] = self._node(state, path)
        self._owners -= 1
        return node
