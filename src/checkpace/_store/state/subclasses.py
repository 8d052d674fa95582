"""Save a tensor subclass, such as torchao's, as the plain tensors that it wraps.

PyTorch's protocol for this is `__tensor_flatten__` and `__tensor_unflatten__`. As with every class
that a checkpoint names, one that the program has not loaded is never imported.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from checkpace._store.state import containers, plain, tensors
from checkpace._store.state.containers import Contents
from checkpace._store.state.leaves import UnsupportedValue, dtype_name


def split(value: Any) -> Contents | None:
    """Take a subclass apart, or this rank's shard of one. Return None for any other value."""
    if not isinstance(value, Tensor) or not _can_be_flattened(type(tensors.local(value))):
        return None
    shard: Any = tensors.local(value)
    names, context = shard.__tensor_flatten__()
    header = containers.class_header("subclass", type(shard))
    header |= {"shape": [*shard.shape], "stride": [*shard.stride()]}
    header["dtype"] = dtype_name(shard.dtype)
    if isinstance(value, DTensor):
        header["placements"] = str(value.placements)
    if value.requires_grad and value.is_leaf:
        header["grad"] = "parameter" if isinstance(value, nn.Parameter) else "tensor"
    # Without its context, it can still be restored into one that the script has made.
    with suppress(UnsupportedValue):
        header["context"] = plain.encode(context, "", plain.refuse_tensor)
    return Contents(header, [getattr(shard, name) for name in names], list(names))


def _can_be_flattened(kind: type) -> bool:
    return hasattr(kind, "__tensor_flatten__") and hasattr(kind, "__tensor_unflatten__")


def is_like(contents: Contents | None, node: Mapping[str, Any]) -> bool:
    """Tell whether a subclass needs only its inner tensors filled to become the saved one."""
    if contents is None or contents.keys != node["keys"]:
        return False
    compared = ("class", "shape", "dtype", "context", "placements")
    return all(contents.header.get(key) == node.get(key) for key in compared)


class Rebuilder:
    """Makes a new subclass from its inner tensors. Whatever would prevent that is raised now."""

    def __init__(self, node: Mapping[str, Any], current: Any, parameter: Tensor | None) -> None:
        self._node = node
        self._kind: Any = type(tensors.local(current)) if isinstance(current, Tensor) else Tensor
        if self._kind.__qualname__ != node["class"]:
            self._kind = containers.find_loaded_class(node["module"], node["class"])
        if not (self._kind and issubclass(self._kind, Tensor) and _can_be_flattened(self._kind)):
            raise UnsupportedValue(
                f"is a {node['module']}.{node['class']}, which is not loaded (import it)"
            )
        if "context" not in node:
            raise UnsupportedValue(f"is a {node['class']}, and needs one like it in its place")
        self._context = plain.decode(node["context"], None, lambda *_: None, in_place=False)
        self._like = current if isinstance(current, DTensor) else parameter
        if (
            "placements" in node
            and str(getattr(self._like, "placements", "")) != node["placements"]
        ):
            raise UnsupportedValue(f"was sharded as {node['placements']}, and is not so now")

    def build(self, inner: Mapping[str, Tensor]) -> Tensor:
        node, like = self._node, self._like
        tensor: Tensor = self._kind.__tensor_unflatten__(
            dict(inner), self._context, torch.Size(node["shape"]), tuple(node["stride"])
        )
        if "placements" in node and isinstance(like, DTensor):
            tensor = DTensor.from_local(
                tensor, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
            )
        if node.get("grad") == "parameter":
            return nn.Parameter(tensor)
        return tensor.requires_grad_() if "grad" in node else tensor
