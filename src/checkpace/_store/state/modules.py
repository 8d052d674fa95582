"""Modules under the names that they have without DDP or torch.compile."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from checkpace._store.per_rank import PerRank
from checkpace._store.state import containers, leaves, tensors

Path = tuple[Any, ...]
DEEPEST = 64


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def plain_names(module: nn.Module) -> Callable[[str], str]:
    """So that a checkpoint moves between a wrapped model and a bare one."""
    inner = set()
    for name, each in module.named_modules(remove_duplicate=False):
        if isinstance(each, nn.parallel.DistributedDataParallel | nn.DataParallel):
            inner.add(f"{name}.module".lstrip("."))
        elif "_orig_mod" in each._modules:
            inner.add(f"{name}._orig_mod".lstrip("."))

    def plain(key: str) -> str:
        words = key.split(".")
        return ".".join(w for i, w in enumerate(words) if ".".join(words[: i + 1]) not in inner)

    return plain if inner else str


def parameter_names(state: Mapping[str, Any]) -> dict[int, str]:
    """The path of each parameter, by its id. An optimizer's state is stored under these."""
    names: dict[int, str] = {}
    for path, module in _modules(state, (), set()):
        plain = plain_names(module)
        for name, parameter in module.named_parameters():
            names.setdefault(id(parameter), dotted((*path, plain(name))))
    return names


def _modules(value: Any, path: Path, seen: set[int]) -> Iterator[tuple[Path, nn.Module]]:
    if isinstance(value, nn.Module):
        yield path, value
    elif isinstance(value, PerRank):
        yield from _modules(value.value, path, seen)
    elif len(path) < DEEPEST and id(value) not in seen and (pieces := containers.split(value)):
        seen.add(id(value))
        if not all(map(leaves.is_leaf, pieces.items)):
            for key, item in pieces.by_key().items():
                yield from _modules(item, (*path, key), seen)


def load(module: nn.Module, before: Mapping[str, Any], restored: Mapping[str, Any]) -> None:
    """`before` is the module's state_dict, into whose tensors the checkpoint was read."""
    if all(restored[key] is before[key] for key in before) and _loads_plainly(module, before):
        return
    state = OrderedDict(restored)
    state.__dict__.update(getattr(before, "__dict__", {}))
    module.load_state_dict(state)


def _loads_plainly(module: nn.Module, state: Mapping[str, Any]) -> bool:
    """Whether load_state_dict would do nothing. Its time is quadratic in a module's children."""
    own: set[int] = set()
    for each in module.modules():
        kind = type(each)
        methods = (kind.load_state_dict, kind._load_from_state_dict)
        if each._load_state_dict_pre_hooks or each._load_state_dict_post_hooks:
            return False
        if not all(method.__module__.startswith("torch.nn.modules.") for method in methods):
            return False
        held: list[Any] = [*each._parameters.values(), *each._buffers.values()]
        own.update(tensor.data_ptr() for tensor in held if _is_plain(tensor))
    return all(_is_plain(value) and value.data_ptr() in own for value in state.values())


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and tensors.is_dense(value)
