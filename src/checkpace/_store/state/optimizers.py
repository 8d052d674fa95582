"""An optimizer's state under its parameters' names, so that their order does not matter."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from checkpace._core.wording import listing
from checkpace._store.state.leaves import Unsupported

Label = str | int


def parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def is_standard(owner: object, state: Any) -> bool:
    """Some subclasses have a state_dict of their own design, and are treated as any object."""
    return (
        isinstance(owner, torch.optim.Optimizer)
        and isinstance(state, dict)
        and isinstance(state.get("state"), dict)
        and isinstance(groups := state.get("param_groups"), list)
        and [number for group in groups for number in group.get("params", [None])]
        == list(range(len(parameters(owner))))
    )


def labels(optimizer: torch.optim.Optimizer, names: Mapping[int, str]) -> Sequence[Label]:
    """Each parameter's name, or its position if its module is not in the state."""
    found = [names.get(id(each), place) for place, each in enumerate(parameters(optimizer))]
    return found if len(set(found)) == len(found) else range(len(found))


def relabelled(state: dict[str, Any], new: Mapping[Any, Any]) -> dict[str, Any]:
    return state | {
        "state": {new.get(label, label): each for label, each in state["state"].items()},
        "param_groups": [
            group | {"params": [new[label] for label in group["params"]]}
            for group in state["param_groups"]
        ],
    }


def saved_labels(
    optimizer: torch.optim.Optimizer, names: Mapping[int, str], node: Mapping[str, Any]
) -> list[Label]:
    """The label that each of the optimizer's parameters had in the checkpoint."""
    groups = [[label for label, _ in group] for group in node["parameters"]]
    shapes = {label: shape for group in node["parameters"] for label, shape in group}
    then, now = list(shapes), list(labels(optimizer, names))
    named = {label for label in set(then) & set(now) if isinstance(label, str)}
    rest_then, rest_now = ([each for each in side if each not in named] for side in (then, now))
    # What has no name on one side or the other goes by its order.
    pairs = dict(zip(rest_now, rest_then, strict=False))
    if len(then) != len(now) or any(type(a) is type(b) is str for a, b in pairs.items()):
        odd = listing(sorted(each for each in rest_then + rest_now if isinstance(each, str)))
        raise Unsupported(f"and the saved one do not both train {odd or 'as many tensors'}")
    now = [pairs.get(label, label) for label in now]
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if sizes != list(map(len, groups)):
        raise Unsupported(f"has groups of {sizes} parameters, and had {list(map(len, groups))}")
    remaining = iter(now)
    if moved := [
        str(label)
        for group in map(set, groups)
        for label in [next(remaining) for _ in group]
        if label not in group
    ]:
        raise Unsupported(f"had {listing(moved)} in another parameter group")
    if resized := [
        str(label)
        for label, each in zip(now, parameters(optimizer), strict=True)
        if list(each.shape) != shapes[label]
    ]:
        raise Unsupported(f"was saved with other shapes for the parameters {listing(resized)}")
    return now


def load(optimizer: torch.optim.Optimizer, state: dict[str, Any], order: Sequence[Label]) -> None:
    state = relabelled(state, {label: number for number, label in enumerate(order)})
    for group in state["param_groups"]:
        # Sorted, they are in the order of the optimizer's own parameters.
        if "param_names" in group:
            pairs = sorted(zip(group["params"], group["param_names"], strict=True))
            group["param_names"] = [name for _, name in pairs]
        group["params"].sort()
    optimizer.load_state_dict(state)
    # That call casts to each parameter's dtype, which would round float32 state of bfloat16 ones.
    for number, parameter in enumerate(parameters(optimizer)):
        saved, loaded = state["state"].get(number), optimizer.state.get(parameter)
        if isinstance(saved, dict) and isinstance(loaded, dict):
            for key in saved.keys() & loaded.keys():
                was, now = saved[key], loaded[key]
                if isinstance(was, Tensor) and isinstance(now, Tensor) and was.dtype != now.dtype:
                    loaded[key] = was.to(now.device)
