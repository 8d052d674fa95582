"""Modules under the names that they have without DDP, torch.compile and other wrappers."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from checkpace._store.per_rank import PerRank
from checkpace._store.state import containers, leaves, tensors

Path = tuple[Any, ...]
DEEPEST = 64
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def plain_names(module: nn.Module) -> Callable[[str], str]:
    """So that a checkpoint moves between a wrapped model and a bare one."""
    replicated = (nn.parallel.DistributedDataParallel, nn.DataParallel)
    inner = {
        (*_words(name), "module")
        for name, each in module.named_modules(remove_duplicate=False)
        if isinstance(each, replicated)
    }

    def plain(key: str) -> str:
        words = _words(key)
        return ".".join(word for at, word in enumerate(words, 1) if words[:at] not in inner)

    return plain


def _words(key: str) -> tuple[str, ...]:
    return tuple(word for word in key.split(".") if word not in _WRAPPERS) if key else ()


def reshapes_itself(module: nn.Module, key: str) -> bool:
    """Whether the entry's own module has a say in loading it, as a quantization observer has."""
    with suppress(AttributeError):
        return not _has_stock_loading(module.get_submodule(key.rpartition(".")[0]))
    return False


def modules_in(state: Mapping[str, Any]) -> list[nn.Module]:
    return [module for _, module in _modules(state, (), set())]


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
        if each._load_state_dict_post_hooks or not _has_stock_loading(each):
            return False
        held: list[Any] = [*each._parameters.values(), *each._buffers.values()]
        own.update(tensor.data_ptr() for tensor in held if _is_plain(tensor))
    return all(_is_plain(value) and value.data_ptr() in own for value in state.values())


def _has_stock_loading(module: nn.Module) -> bool:
    methods = (type(module).load_state_dict, type(module)._load_from_state_dict)
    return not module._load_state_dict_pre_hooks and all(
        method.__module__.startswith("torch.nn.modules.") for method in methods
    )


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and tensors.is_dense(value)
