"""Keep the gradients that an optimizer has not used yet, as when a loop accumulates by hand.

Gradients that a step has used are not kept. They would add a third to every checkpoint of a loop
that calls zero_grad at the start of its step, and so would only throw them away.
"""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from checkpace._store.state import optimizers, tensors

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


def by_key(path: str, optimizer: Optimizer) -> dict[str, Tensor]:
    """Give an optimizer's parameters, by the keys that their gradients are kept under."""
    parameters = enumerate(optimizers.parameters(optimizer))
    return {f"{path}.gradient{number}": parameter for number, parameter in parameters}


def unused(path: str, thing: Any) -> dict[str, Tensor]:
    """Give a watched optimizer's gradients by key, if any were added since its last step."""
    if thing not in _USED or (first := _first(thing)) is None:
        return {}
    if (used := _USED[thing]) and used[0]() is first and used[1] == first._version:
        return {}
    found = {
        key: parameter.grad
        for key, parameter in by_key(path, thing).items()
        if parameter.grad is not None and tensors.is_plain(parameter.grad)
    }
    # zero_grad(set_to_none=False) leaves zeros.
    return found if any(tensors.local(gradient).any() for gradient in found.values()) else {}


def restore(
    path: str, optimizer: Optimizer, keys: Sequence[str], table: Mapping[str, Tensor]
) -> None:
    """Give the parameters copies of their saved gradients."""
    parameters = by_key(path, optimizer)
    for key in parameters.keys() & keys:
        parameters[key].grad = table[key].to(parameters[key].device, copy=True)
