"""Objects of the user's own that hold modules or optimizers, and pass on their state."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from checkpace._store.per_rank import PerRank
from checkpace._store.state import tensors

_DEEPEST = 4
_WIDEST = 1000
_DATA = (torch.utils.data.DataLoader, torch.utils.data.Dataset, torch.utils.data.Sampler)


def held_by(value: Any, depth: int = 0) -> Iterator[nn.Module | Optimizer]:
    if isinstance(value, nn.Module | Optimizer):
        yield value
    if depth < _DEEPEST and not isinstance(value, nn.Module | Tensor | type | type(torch)):
        inside = (
            getattr(value, "__dict__", {}) if not isinstance(value, dict | list | tuple) else value
        )
        if len(inside) <= _WIDEST:
            for each in inside.values() if isinstance(inside, Mapping) else inside:
                yield from held_by(each, depth + 1)


def tensors_of(part: nn.Module | Optimizer) -> list[Tensor]:
    """The memory that its load_state_dict fills or replaces."""
    if isinstance(part, nn.Module):
        found = [*part.parameters(), *part.buffers()]
    else:
        states = getattr(part, "state", {}).values()
        found = [each for state in states if isinstance(state, dict) for each in state.values()]
    return [each for each in found if tensors.is_dense(each) and not nn.parameter.is_lazy(each)]


def is_stateful(value: object) -> bool:
    # A dict with attribute access may make up, or even add, whatever it is asked for.
    asked = type(value) if isinstance(value, Mapping) else value
    methods = (getattr(asked, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))


def is_loader(value: object) -> bool:
    """A position in a stream of data, which differs by rank or depends on their number."""
    if isinstance(value, _DATA):
        return True
    iterable = hasattr(type(value), "__iter__") and not isinstance(value, Mapping)
    return iterable and next(held_by(value), None) is None


def adapted(owner: Any) -> Any:
    names = (kind.__name__ for kind in type(owner).__mro__)
    return _Zero(owner) if "ZeroRedundancyOptimizer" in names else owner


@dataclass
class _Zero:
    """Its own state_dict must first gather every rank's state on one."""

    zero: Any

    def state_dict(self) -> dict[str, Any]:
        # The outer groups are the ones that a scheduler sets.
        groups = [{k: v for k, v in g.items() if k != "params"} for g in self.zero.param_groups]
        return {"shard": PerRank(self.zero.optim), "groups": groups}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for group, saved in zip(self.zero.param_groups, state["groups"], strict=True):
            group.update(saved)
