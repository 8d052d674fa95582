"""Recognise objects that have a state_dict, and find the modules and optimizers inside them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from checkpace._store.per_rank import PerRank
from checkpace._store.state import tensors

_MAX_SEARCH_DEPTH = 4
_MAX_SEARCH_WIDTH = 1000
_DATA_CLASSES = (torch.utils.data.DataLoader, torch.utils.data.Dataset, torch.utils.data.Sampler)


def held_by(value: Any, depth: int = 0) -> Iterator[nn.Module | Optimizer]:
    """Yield the modules and optimizers that a value is or holds, searching a few levels deep."""
    if isinstance(value, nn.Module | Optimizer):
        yield value
    if depth >= _MAX_SEARCH_DEPTH or isinstance(value, nn.Module | Tensor | type | ModuleType):
        return
    members = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", {})
    if len(members) > _MAX_SEARCH_WIDTH:
        return
    if isinstance(members, Mapping):
        members = members.values()
    for member in members:
        yield from held_by(member, depth + 1)


def tensors_of(part: nn.Module | Optimizer) -> list[Tensor]:
    """List the tensors that a module's or an optimizer's load_state_dict fills or replaces."""
    if isinstance(part, nn.Module):
        found = [*part.parameters(), *part.buffers()]
    else:
        states = getattr(part, "state", {}).values()
        found = [value for state in states if isinstance(state, dict) for value in state.values()]
    return [value for value in found if tensors.is_dense(value) and not nn.parameter.is_lazy(value)]


def is_stateful(value: object) -> bool:
    """Tell whether a value has both state_dict and load_state_dict."""
    # A dict with attribute access may make up, or even add, whatever it is asked for.
    asked = type(value) if isinstance(value, Mapping) else value
    methods = (getattr(asked, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))


def is_loader(value: object) -> bool:
    """Tell whether an object's state is a position in the data, which is kept for each rank."""
    if isinstance(value, _DATA_CLASSES):
        return True
    iterable = hasattr(type(value), "__iter__") and not isinstance(value, Mapping)
    return iterable and next(held_by(value), None) is None


def adapted(owner: Any) -> Any:
    """Return the object whose state_dict is saved for `owner`, which is usually `owner` itself."""
    names = (kind.__name__ for kind in type(owner).__mro__)
    return _ZeroShard(owner) if "ZeroRedundancyOptimizer" in names else owner


@dataclass
class _ZeroShard:
    """Stands in for a ZeroRedundancyOptimizer, so that each rank saves its own shard.

    That class's own state_dict would first have to gather every rank's state on one.
    """

    zero: Any

    def state_dict(self) -> dict[str, Any]:
        # The outer groups are the ones that a scheduler sets.
        groups = [
            {name: value for name, value in group.items() if name != "params"}
            for group in self.zero.param_groups
        ]
        return {"shard": PerRank(self.zero.optim), "groups": groups}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for group, saved in zip(self.zero.param_groups, state["groups"], strict=True):
            group.update(saved)
