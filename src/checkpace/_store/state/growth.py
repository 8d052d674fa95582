"""Record the parameters, buffers and parameter groups that appear in mid-run, and add them again.

A relaunch builds the state as it was at step 0, so a checkpoint would not fit it. What is added
here is empty, and the load that follows fills it.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from checkpace._store.state import attributes, tensors
from checkpace._store.state.attributes import Owner
from checkpace._store.state.leaves import dtype_name, dtype_named

Undo = Callable[[], object]


class Structure(NamedTuple):
    """What a module or an optimizer was made with."""

    entries: dict[str, torch.Size | None]
    """A module's persistent buffers with their shapes, and its parameters with None."""
    groups: list[int]
    """The size of each of an optimizer's groups."""
    hooks: int
    groups_set_up: int = 0
    """How many groups it had as a Run's loop began, if it is in one."""


def layout_of(thing: Any) -> Structure:
    if isinstance(thing, Optimizer):
        return Structure({}, [len(group["params"]) for group in thing.param_groups], 0)
    entries = {name: _watched_shape(tensor) for name, tensor in _entries(thing).items()}
    return Structure(entries, [], hook_count(thing))


def hook_count(thing: Any) -> int:
    if not isinstance(thing, nn.Module):
        return 0
    return len(thing._forward_hooks) + len(thing._forward_pre_hooks) + len(thing._backward_hooks)


def argument_names(kind: type) -> frozenset[str]:
    """Name the arguments of a class's constructor, which are the script's to choose."""
    return frozenset(inspect.signature(kind.__init__).parameters)  # type: ignore[misc]


def _entries(thing: Any) -> dict[str, Tensor]:
    """Give the tensors that a module itself adds to a state_dict."""
    if not isinstance(thing, nn.Module):
        return {}
    left_out = thing._non_persistent_buffers_set
    named = {**thing._parameters, **thing._buffers}
    return {name: item for name, item in named.items() if item is not None and name not in left_out}


def _watched_shape(tensor: Tensor) -> torch.Size | None:
    # Sharding changes the shape of a parameter, with no change to what is saved.
    if isinstance(tensor, nn.Parameter) or nn.parameter.is_lazy(tensor) or tensor.is_nested:
        return None
    return tensor.shape


def since(launch: Structure, thing: Any, owners: Mapping[str, Owner]) -> dict[str, Any]:
    """Describe what a module or an optimizer has gained since its launch, as JSON."""
    if isinstance(thing, Optimizer):
        return _new_groups(launch, thing, owners)
    entries = {}
    for name, tensor in _entries(thing).items():
        then = launch.entries.get(name)
        if name in launch.entries and (then is None or then == _watched_shape(tensor)):
            continue
        if type(tensor) in (Tensor, nn.Parameter) and tensors.is_dense(tensor):
            entries[name] = {
                "parameter": isinstance(tensor, nn.Parameter),
                "shape": list(tensor.shape),
                "dtype": dtype_name(tensor.dtype),
                "device": tensor.device.type,
            }
    return {"entries": entries} if entries else {}


def _new_groups(
    launch: Structure, optimizer: Optimizer, owners: Mapping[str, Owner]
) -> dict[str, Any]:
    groups = optimizer.param_groups
    if attributes.is_wrapper(type(optimizer)) or layout_of(optimizer).groups == launch.groups:
        return {}
    paths = {id(tensor): path for path, tensor in _trainable(owners).items()}
    sizes = launch.groups + [0] * len(groups)
    return {
        "groups": [
            {
                "had": sizes[number],
                "added": [paths.get(id(tensor)) for tensor in group["params"][sizes[number] :]],
                "set_up": len(launch.groups) <= number < launch.groups_set_up,
            }
            for number, group in enumerate(groups)
        ]
    }


def _trainable(owners: Mapping[str, Owner]) -> dict[str, Tensor]:
    """Give each parameter and each bare tensor of a state, by its path."""
    found = {path: thing for path, (thing, _) in owners.items() if isinstance(thing, Tensor)}
    for path, (thing, _) in owners.items():
        found |= {f"{path}.{name}": tensor for name, tensor in _entries(thing).items()}
    return found


def add_entries(module: nn.Module, entries: Mapping[str, Mapping[str, Any]]) -> list[Undo]:
    """Give a module the parameters and buffers that it had gained, or that had grown."""
    undo: list[Undo] = []
    for name, entry in entries.items():
        current = _entries(module).get(name)
        if isinstance(current, nn.Parameter | DTensor):
            continue
        if current is not None and list(current.shape) == entry["shape"]:
            continue
        device = entry["device"] if torch.accelerator.is_available() else "cpu"
        empty = torch.empty(entry["shape"], dtype=dtype_named(entry["dtype"]), device=device)
        for table in (vars(module), module._parameters, module._buffers):
            undo.append(functools.partial(_put_back, table, name, table.get(name), name in table))
        vars(module).pop(name, None)
        if entry["parameter"]:
            module._parameters[name] = nn.Parameter(empty, empty.is_floating_point())
        else:
            module._buffers[name] = empty
    return undo


def _put_back(table: dict[str, Any], name: str, value: Any, was_there: bool) -> None:
    if was_there:
        table[name] = value
    else:
        table.pop(name, None)


def add_groups(
    optimizer: Optimizer, groups: Sequence[Mapping[str, Any]], owners: Mapping[str, Owner]
) -> list[Undo]:
    """Give an optimizer the parameters that it had gained. A load then sets the groups' options.

    What cannot be added is left out, and the load reports that the optimizer does not fit.
    """
    trainable, undo = _trainable(owners), list[Undo]()
    present = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
    for number, saved in enumerate(groups):
        added = [trainable[path] for path in saved["added"] if path in trainable]
        if len(added) < len(saved["added"]) or not present.isdisjoint(map(id, added)):
            continue
        if number == len(optimizer.param_groups) and not saved["had"]:
            names = {"param_names": saved["added"]} if _has_names(optimizer) else {}
            optimizer.add_param_group({"params": added, **names})
            undo.append(optimizer.param_groups.pop)
        elif number < len(optimizer.param_groups):
            members = optimizer.param_groups[number]["params"]
            undo.append(functools.partial(members.__delitem__, slice(len(members), None)))
            members += added
    return undo


def set_aside(optimizer: Optimizer, first: int) -> Undo:
    """Take out the restored groups from `first` on, which the script is about to add itself.

    The returned function gives those their restored options, and puts the others back.
    """
    aside = optimizer.param_groups[first:]
    del optimizer.param_groups[first:]

    def put_back() -> None:
        for number, group in enumerate(aside, first):
            if number < len(optimizer.param_groups):
                options = {key: value for key, value in group.items() if key != "params"}
                optimizer.param_groups[number].update(options)
            else:
                optimizer.param_groups.append(group)

    return put_back


def _has_names(optimizer: Optimizer) -> bool:
    return any("param_names" in group for group in optimizer.param_groups)


def materialize(lazy: Any, shape: Sequence[int]) -> Undo:
    """Give a lazy parameter or buffer its shape, and return a function that makes it lazy again."""
    kind, data = type(lazy), lazy.data
    lazy.materialize(tuple(shape))

    def undo() -> None:
        lazy.data = data
        lazy.__class__ = kind

    return undo
