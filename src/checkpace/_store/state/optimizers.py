"""Store an optimizer's state under its parameters' names, so that their order does not matter."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from checkpace._core.wording import listing
from checkpace._store.state.leaves import UnsupportedValue

Label = str | int
"""A parameter's path in the state, or its position if its module is not in the state."""


def parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """List an optimizer's parameters, in the order in which its state_dict numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def shape_of(parameter: Tensor) -> list[int] | None:
    """Return a parameter's shape, or None for a lazy one, which has none yet."""
    return None if torch.nn.parameter.is_lazy(parameter) else list(parameter.shape)


def is_standard(owner: object, state: Any) -> bool:
    """Tell whether `owner` is an optimizer whose state_dict, `state`, has PyTorch's usual form.

    Some subclasses have a form of their own, and are saved like any other object.
    """
    if not (isinstance(owner, torch.optim.Optimizer) and isinstance(state, dict)):
        return False
    groups = state.get("param_groups")
    if not (isinstance(state.get("state"), dict) and isinstance(groups, list)):
        return False
    numbers = [number for group in groups for number in group.get("params", [None])]
    return numbers == list(range(len(parameters(owner))))


def labels(optimizer: torch.optim.Optimizer, names: Mapping[int, str]) -> Sequence[Label]:
    """Label each parameter. If two would get the same label, all go by position."""
    found = [
        names.get(id(parameter), place) for place, parameter in enumerate(parameters(optimizer))
    ]
    return found if len(set(found)) == len(found) else range(len(found))


def relabelled(state: dict[str, Any], new: Mapping[Any, Any]) -> dict[str, Any]:
    """Return an optimizer's state_dict with each parameter's label replaced as `new` says."""
    return state | {
        "state": {new.get(label, label): entry for label, entry in state["state"].items()},
        "param_groups": [
            group | {"params": [new[label] for label in group["params"]]}
            for group in state["param_groups"]
        ],
    }


def saved_labels(
    optimizer: torch.optim.Optimizer, names: Mapping[int, str], node: Mapping[str, Any]
) -> list[Label]:
    """Return the label that each of the optimizer's parameters had in the checkpoint.

    Raise `UnsupportedValue` if the parameters, their groups or their shapes have changed.
    """
    groups = [[label for label, _ in group] for group in node["parameters"]]
    shapes = {label: shape for group in node["parameters"] for label, shape in group}
    matched = _match_labels(list(shapes), labels(optimizer, names))
    _check_groups(optimizer, matched, groups)
    resized = [
        str(label)
        for label, parameter in zip(matched, parameters(optimizer), strict=True)
        if None not in (shape_of(parameter), shapes[label]) and shape_of(parameter) != shapes[label]
    ]
    if resized:
        raise UnsupportedValue(f"was saved with other shapes for the parameters {listing(resized)}")
    return matched


def _match_labels(saved: Sequence[Label], current: Sequence[Label]) -> list[Label]:
    """Give each current label its saved one: by name where both have it, and else by order."""
    common = {label for label in set(saved) & set(current) if isinstance(label, str)}
    only_saved = [label for label in saved if label not in common]
    only_current = [label for label in current if label not in common]
    by_order = dict(zip(only_current, only_saved, strict=False))
    names_differ = any(isinstance(a, str) and isinstance(b, str) for a, b in by_order.items())
    if len(saved) != len(current) or names_differ:
        odd = listing(sorted(name for name in only_saved + only_current if isinstance(name, str)))
        raise UnsupportedValue(f"and the saved one do not both train {odd or 'as many tensors'}")
    return [by_order.get(label, label) for label in current]


def _check_groups(
    optimizer: torch.optim.Optimizer, matched: Sequence[Label], saved_groups: list[list[Label]]
) -> None:
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    saved_sizes = [len(group) for group in saved_groups]
    if sizes != saved_sizes:
        raise UnsupportedValue(f"has groups of {sizes} parameters, and had {saved_sizes}")
    remaining = iter(matched)
    moved = []
    for group in map(set, saved_groups):
        moved += [str(label) for label in islice(remaining, len(group)) if label not in group]
    if moved:
        raise UnsupportedValue(f"had {listing(moved)} in another parameter group")


def load(optimizer: torch.optim.Optimizer, state: dict[str, Any], order: Sequence[Label]) -> None:
    """Load a labelled state_dict. `order` has the label of each of the optimizer's parameters."""
    state = relabelled(state, {label: number for number, label in enumerate(order)})
    for group in state["param_groups"]:
        # Sorting the numbers puts them in the order of the optimizer's own parameters.
        if "param_names" in group:
            pairs = sorted(zip(group["params"], group["param_names"], strict=True))
            group["param_names"] = [name for _, name in pairs]
        group["params"].sort()
    optimizer.load_state_dict(state)
    _undo_casts(optimizer, state)


def _undo_casts(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """Put back the tensors that load_state_dict cast to their parameter's dtype.

    The cast would round the float32 moments of a bfloat16 parameter.
    """
    for number, parameter in enumerate(parameters(optimizer)):
        saved, loaded = state["state"].get(number), optimizer.state.get(parameter)
        if isinstance(saved, dict) and isinstance(loaded, dict):
            for key in saved.keys() & loaded.keys():
                was, now = saved[key], loaded[key]
                if isinstance(was, Tensor) and isinstance(now, Tensor) and was.dtype != now.dtype:
                    loaded[key] = was.to(now.device)
