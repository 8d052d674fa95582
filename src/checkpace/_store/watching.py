"""The tensors of a state that show whether training has diverged.

They are the parameters, the optimizers' state and batch norm's running statistics. Another buffer
may be a mask, and another tensor a metric that is infinite or NaN for good reason, so those count
only in a state with no parameters.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from checkpace._checkpoints import divergence
from checkpace._checkpoints.divergence import Level, Span
from checkpace._store.parts import things_in
from checkpace._store.planning import Share
from checkpace._store.shards import Shard
from checkpace._store.state import holders, modules, optimizers, tensors


class Weight(NamedTuple):
    name: str
    tensor: Tensor
    harmless: Level
    """The worst value that is no sign of divergence. What is not trained may become a mask."""


def weights_in(state: Mapping[str, Any]) -> tuple[list[Weight], bool]:
    """List the tensors to watch, and tell whether they are known to be weights."""
    things = things_in(state)
    found: dict[int, Weight] = {}
    for path, thing in things:
        if isinstance(thing, Tensor) and thing.requires_grad and thing.is_leaf:
            found.setdefault(id(thing), Weight(path, thing, Level.FINITE))
    holding = [(path, held) for path, thing in things for held in holders.held_by(thing)]
    # The modules come first, as they know their parameters' names.
    for path, held in sorted(holding, key=lambda pair: isinstance(pair[1], Optimizer)):
        for weight in _held_weights(path, held, found):
            found.setdefault(id(weight.tensor), weight)
    if are_known := bool(found):
        listed = list(found.values())
    else:
        bare = [(path, thing) for path, thing in things if isinstance(thing, Tensor) and thing.ndim]
        listed = [Weight(path, tensor, Level.MINUS_INFINITY) for path, tensor in _likely(bare)]
    return [weight for weight in listed if _can_be_read(weight.tensor)], are_known


def first_weight(state: Mapping[str, Any]) -> Tensor | None:
    """Find one parameter of a state, or else one tensor, without listing them all."""
    things = [thing for _, thing in things_in(state)]
    parameters = (p for thing in things if isinstance(thing, nn.Module) for p in thing.parameters())
    bare = (thing for thing in things if isinstance(thing, Tensor))
    return next(filter(_can_be_read, chain(parameters, bare)), None)


def _likely(bare: list[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
    """Pick the tensors of a module's and an optimizer's state_dict, or all if there is neither."""
    if not any(path.endswith(".weight") for path, _ in bare):
        return bare
    return [
        (path, tensor)
        for path, tensor in bare
        if path.endswith((".weight", ".bias")) or re.search(r"\.state\.\d+\.", path)
    ]


def _held_weights(
    path: str, held: nn.Module | Optimizer, known: Mapping[int, Weight]
) -> Iterator[Weight]:
    if isinstance(held, nn.Module):
        plain = modules.plain_names(held)
        for name, tensor in held.named_parameters():
            harmless = Level.FINITE if tensor.requires_grad else Level.MINUS_INFINITY
            yield Weight(f"{path}.{plain(name)}", tensor, harmless)
        for name, statistic in held.named_buffers():
            # One NaN stays in them for good, and the model then evaluates to NaN.
            if name.endswith(("running_mean", "running_var")):
                yield Weight(f"{path}.{plain(name)}", statistic, Level.INFINITY)
        return
    for number, parameter in enumerate(optimizers.parameters(held)):
        yield Weight(f"{path}.parameter{number}", parameter, Level.FINITE)
        name, own = known[id(parameter)].name, getattr(held, "state", {}).get(parameter)
        for key, value in own.items() if isinstance(own, dict) else ():
            if isinstance(value, Tensor):
                yield Weight(f"{key} of {name}", value, Level.FINITE)


def _can_be_read(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or not tensors.is_dense(tensor):
        return False
    mine = tensors.local(tensor)
    # A subclass's bytes may not be its values, and a sharded model frees what it is not using.
    is_plain = type(mine).__torch_dispatch__ is Tensor.__torch_dispatch__
    if not is_plain or mine.is_meta or mine.is_nested:
        return False
    return (mine.is_floating_point() or mine.is_complex()) and mine.untyped_storage().size() > 0


def scan_live(state: Mapping[str, Any], *, at_launch: bool = False) -> dict[str, int]:
    """Give the level of each weight on this rank that is not finite, reading it where it lies.

    At launch a frozen mask is listed too, so that it is known if the script later unfreezes it.
    """
    return scan_weights(weights_in(state)[0], at_launch=at_launch)


def scan_weights(weights: Sequence[Weight], *, at_launch: bool = False) -> dict[str, int]:
    """Do as `scan_live` does, for some of a state's weights."""
    by_device: dict[tuple[torch.device, torch.dtype], list[tuple[Weight, Tensor]]] = {}
    found: dict[str, int] = {}
    with torch.no_grad():
        for weight in weights:
            mine = tensors.local(weight.tensor).detach()
            mine = torch.view_as_real(mine.resolve_conj()) if mine.is_complex() else mine
            if mine.numel():
                ends = torch.aminmax(mine if mine.element_size() > 1 else mine.bfloat16())
                by_device.setdefault((mine.device, ends.min.dtype), []).append(
                    (weight, torch.stack(ends))
                )
        for pairs in by_device.values():
            # One wait for each device, and not one for each tensor.
            all_ends = torch.stack([ends for _, ends in pairs]).tolist()
            for (weight, _), (lowest, highest) in zip(pairs, all_ends, strict=True):
                if (level := _level(lowest, highest)) > (0 if at_launch else weight.harmless):
                    found[weight.name] = max(found.get(weight.name, 0), int(level))
    return found


def _level(lowest: float, highest: float) -> Level:
    if math.isnan(lowest) or math.isnan(highest):
        return Level.NAN
    if highest == torch.inf:
        return Level.INFINITY
    return Level.MINUS_INFINITY if lowest == -torch.inf else Level.FINITE


@dataclass(frozen=True)
class Watch:
    """Where the weights lie in a rank's files. It holds for as long as the files' plan does."""

    shards: list[Shard]
    names: dict[str, tuple[str, Level]]
    """Each weight's name and harmless level, by the key that it is stored under."""
    are_known: bool

    @classmethod
    def of(cls, state: Mapping[str, Any], share: Share) -> "Watch":
        weights, are_known = weights_in(state)
        by_identity = {tensors.identity(weight.tensor): weight for weight in weights}
        # Some modules' state_dict gives copies, under the parameters' own names.
        by_name = {weight.name: weight for weight in weights}
        names = {}
        for shard in share.shards:
            for item, _ in shard.places:
                weight = by_identity.get(tensors.identity(share.tensors[item.key]))
                if weight := weight or by_name.get(item.key.partition("@")[0]):
                    names[item.key] = (weight.name, weight.harmless)
        return cls(share.shards, names, are_known)

    def scan(self, files: Sequence[memoryview]) -> dict[str, int]:
        """Do as `scan_live` does, on the copy that was staged for a save."""
        found: dict[str, int] = {}
        for shard, data in zip(self.shards, files, strict=True):
            spans = [
                Span(item.key, item.dtype, start, start + item.bytes)
                for item, start in shard.places
                if item.key in self.names
            ]
            for key, level in divergence.scan(data, spans).items():
                name, harmless = self.names[key]
                if level > harmless:
                    found[name] = max(found.get(name, 0), int(level))
        return found
