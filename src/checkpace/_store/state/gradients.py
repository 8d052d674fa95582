"""Keep the gradients that an optimizer has not used yet, as when a loop accumulates by hand.

Gradients that a step has used are not kept. They would add a third to every checkpoint of a loop
that calls zero_grad at the start of its step, and so would only throw them away.
"""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from checkpace._store.state import optimizers, tensors
from checkpace._store.state.attributes import Owner

_USED: Any = WeakIdKeyDictionary()
"""For each watched optimizer, one gradient that its last step used, and that one's version."""


def has_hooks(thing: Any) -> bool:
    """Tell an optimizer from anything else, and from a wrapper that never ran its __init__."""
    return isinstance(thing, Optimizer) and "_optimizer_step_post_hooks" in vars(thing)


def watch(optimizer: Optimizer) -> None:
    """Begin to note an optimizer's steps."""
    if optimizer not in _USED:
        _USED[optimizer] = None
        optimizer.register_step_post_hook(_note_step)


def _note_step(optimizer: Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling() and (gradient := _first(optimizer)) is not None:
        _USED[optimizer] = (weakref.ref(gradient), gradient._version)


def _first(optimizer: Optimizer) -> Tensor | None:
    gradients = (
        parameter.grad for group in optimizer.param_groups for parameter in group["params"]
    )
    return next((gradient for gradient in gradients if gradient is not None), None)


def by_key(path: str, owner: Optimizer | nn.Module) -> dict[str, Tensor]:
    """Give an owner's own parameters, by the keys that their gradients are kept under."""
    if isinstance(owner, nn.Module):
        return {f"{path}.{name}.grad": item for name, item in owner.named_parameters(recurse=False)}
    parameters = enumerate(optimizers.parameters(owner))
    return {f"{path}.gradient{number}": parameter for number, parameter in parameters}


def unused(path: str, optimizer: Optimizer) -> dict[str, Tensor]:
    """Give a watched optimizer's gradients by key, if any were added since its last step."""
    if optimizer not in _USED or (first := _first(optimizer)) is None:
        return {}
    if (used := _USED[optimizer]) and used[0]() is first and used[1] == first._version:
        return {}
    return _gradients_of(by_key(path, optimizer))


def of_no_optimizer(owners: Mapping[str, Owner]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Yield each module's path with the gradients that no optimizer uses, and so none resets.

    They pile up, and count once the gradients are clipped or the parameter joins an optimizer.
    """
    found = [thing for thing, _ in owners.values() if isinstance(thing, Optimizer)]
    if not any(optimizer in _USED for optimizer in found):
        return
    held = {id(parameter) for optimizer in found for parameter in optimizers.parameters(optimizer)}
    for path, (thing, _) in owners.items():
        if isinstance(thing, nn.Module):
            own = thing._parameters.values()
            if any(item is not None and id(item) not in held for item in own):
                others = {
                    k: item for k, item in by_key(path, thing).items() if id(item) not in held
                }
                yield path, _gradients_of(others)


def _gradients_of(parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    found = {
        key: parameter.grad
        for key, parameter in parameters.items()
        if parameter.grad is not None and tensors.is_plain(parameter.grad)
    }
    # zero_grad(set_to_none=False) leaves zeros.
    return found if any(tensors.local(gradient).any() for gradient in found.values()) else {}


def restore(
    path: str, owner: Optimizer | nn.Module, keys: Sequence[str], table: Mapping[str, Tensor]
) -> None:
    """Give the parameters copies of their saved gradients."""
    parameters = by_key(path, owner)
    for key in parameters.keys() & keys:
        parameters[key].grad = table[key].to(parameters[key].device, copy=True)
