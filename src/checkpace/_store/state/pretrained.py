"""Record the configuration of a state's Transformers and PEFT models, which an export needs."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import nn

from checkpace._store.state import modules


def describe_all(path: str, module: nn.Module) -> dict[str, dict[str, Any]]:
    """Describe the outermost such models that a module is or holds, by their paths."""
    if "transformers" not in sys.modules:
        return {}
    found, described = list(_outermost(module, "")), {}
    for name, model in found:
        plain_name = modules.plain_names(module)(name)
        # A configuration that JSON cannot hold must not fail a save. An export will ask for it.
        with suppress(TypeError, ValueError):
            described[f"{path}.{plain_name}".removesuffix(".")] = _describe(model)
    return described


def _outermost(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    if _is_a(module, "PeftModel") or _is_a(module, "PreTrainedModel"):
        yield name, module
        return
    for child_name, child in module.named_children():
        yield from _outermost(child, f"{name}.{child_name}".removeprefix("."))


def _is_a(module: nn.Module, class_name: str) -> bool:
    """Go by the name, since asking the library for its class would import it."""
    return any(kind.__name__ == class_name for kind in type(module).__mro__)


def _describe(model: Any) -> dict[str, Any]:
    base = model.get_base_model() if _is_a(model, "PeftModel") else model
    description: dict[str, Any] = {}
    if _is_a(base, "PreTrainedModel"):
        description["class"] = type(base).__name__.removeprefix("FSDP")
        description["config"] = base.config.to_json_string(use_diff=False)
        description["name"] = base.name_or_path
        if base.can_generate() and (generation := getattr(base, "generation_config", None)):
            description["generation_config"] = generation.to_json_string()
    if adapters := getattr(model, "peft_config", None):
        description["adapters"] = {
            name: json.dumps(config.to_dict(), default=sorted, indent=2)
            for name, config in adapters.items()
        }
        plain_name = modules.plain_names(model)
        description["trained"] = [
            plain_name(name) for name, weight in model.named_parameters() if weight.requires_grad
        ]
    return description
