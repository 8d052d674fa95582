"""Keep the masks of weights that were pruned in mid-run.

Pruning splits `weight` into `weight_orig` and `weight_mask`, and a hook multiplies them. A relaunch
builds the model unpruned, and Lightning's `ModelPruning` saves only the product.
"""

from typing import Any

from torch import nn
from torch.nn.utils import prune

from checkpace._store.state.unlisted import Unlisted
from checkpace.integrations._lightning.tensors import Tensors

_PARTS = ("_orig", "_mask")


def capture(model: nn.Module) -> Tensors:
    """Give each pruned weight and its two parts, by their names in the state_dict."""
    return {
        f"{path}.{name}{part}".removeprefix("."): getattr(module, name + part).detach()
        for path, module in model.named_modules()
        for name in _pruned_in(module)
        for part in ("", *_PARTS)
    }


def leave_out(attributes: Unlisted, pruned: Tensors) -> None:
    """Keep the parts from being added as bare tensors, which no hook would multiply."""
    for key in pruned:
        path, _, name = f"model.{key}".rpartition(".")
        attributes["owners"].get(path, {}).get("entries", {}).pop(name, None)


def fit_to(model: nn.Module, state_dict: dict[str, Any], pruned: Tensors) -> None:
    """Change a state_dict so that it loads into a model that is not pruned yet."""
    for key, module, name in _places(model, pruned):
        if name not in _pruned_in(module) and f"{key}_orig" in state_dict:
            state_dict[key] = state_dict.pop(f"{key}_orig")
            del state_dict[f"{key}_mask"]


def restore(model: nn.Module, pruned: Tensors) -> None:
    """Prune again. The optimizers must exist, as this changes the order of the parameters."""
    for key, module, name in _places(model, pruned):
        if name not in _pruned_in(module):
            prune.identity(module, name)  # type: ignore[no-untyped-call]
        for part in ("", *_PARTS):
            getattr(module, name + part).detach().copy_(pruned[key + part])


def _pruned_in(module: nn.Module) -> list[str]:
    hooks = module._forward_pre_hooks.values()
    return [hook._tensor_name for hook in hooks if isinstance(hook, prune.BasePruningMethod)]


def _places(model: nn.Module, pruned: Tensors) -> list[tuple[str, nn.Module, str]]:
    """List each pruned weight's key, with its module and its name there."""
    keys = [key for key in pruned if f"{key}_mask" in pruned]
    parts = [key.rpartition(".") for key in keys]
    return [
        (key, model.get_submodule(path), name)
        for key, (path, _, name) in zip(keys, parts, strict=True)
    ]
