"""Encode one value as a JSON node and a table of tensors, with no checkpoint around it.

`capture` and `matching` do this for a whole state. This is their small sibling for attributes,
which hold no modules or optimizers, and which the trainers keep in files of their own.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from checkpace._store.state import arrays, containers, leaves, rng, tensors
from checkpace._store.state.holders import is_stateful
from checkpace._store.state.leaves import UnsupportedValue

_MAX_DEPTH = 8
_SAMPLED_ITEMS = 100


def encode(
    value: Any, key: str, add: Callable[[str, Tensor], Any], *, sample: bool = False, depth: int = 0
) -> Any:
    """Return the node of a value, or raise `UnsupportedValue` if it is not plain.

    `add` is given each tensor with a key that begins with `key`, and returns what stands for it in
    the node. With `sample`, a long container is represented by its length and some of its items,
    which is enough to notice a change but not to decode it.
    """
    if leaves.is_leaf(value):
        return leaves.encode(value)
    if depth > _MAX_DEPTH or isinstance(value, nn.Parameter):
        raise UnsupportedValue("is not a plain value")
    if tensors.is_dense(value):
        tensors.check(value)
        return {"$": "tensor", "key": add(key, value), "device": value.device.type}
    if rng.is_generator(value):
        return rng.encode(value)
    contents = None if is_stateful(value) else arrays.split(value) or containers.split(value)
    if contents is None:
        raise UnsupportedValue("is not a plain value")
    node, items, keys = dict(contents.header), contents.items, contents.keys
    if sample and len(items) > 2 * _SAMPLED_ITEMS:
        node["length"] = len(items)
        # Counting from the end keeps the newest item in the sample.
        items, keys = items[:: -(len(items) // _SAMPLED_ITEMS)], None
    node["items"] = [
        encode(item, f"{key}.{number}", add, sample=sample, depth=depth + 1)
        for number, item in enumerate(items)
    ]
    if keys is not None:
        node["keys"] = [encode(name, key, refuse_tensor, depth=depth + 1) for name in keys]
    return node


def adding_to(table: dict[str, Tensor]) -> Callable[[str, Tensor], str]:
    """Make an `add` that puts each tensor in a table, under its key."""

    def add(key: str, tensor: Tensor) -> str:
        table[key] = tensor.detach()
        return key

    return add


def refuse_tensor(key: str, tensor: Tensor) -> None:
    """Stand in for `add` where a value may hold no tensors."""
    raise UnsupportedValue("holds a tensor")


def decode(
    node: Any, current: Any, tensor_for: Callable[[Mapping[str, Any], Any], Any], *, in_place: bool
) -> Any:
    """Make the value of a node. With `in_place`, update and return `current` if it can take it.

    `tensor_for` is given each tensor's node and the value that is in its place now.
    """
    if leaves.is_leaf_node(node):
        return leaves.decode(node)
    if node["$"] == "tensor":
        return tensor_for(node, current)
    if node["$"] == "generator":
        return rng.restore(current if rng.fits(current, node) else rng.new(node), node, None)
    if node["$"] in arrays.TAGS:
        parts = [decode(item, None, tensor_for, in_place=False) for item in node["items"]]
        array = arrays.join(node, parts)
        return arrays.update_in_place(current, array) if in_place else array
    keys = list(range(len(node["items"])))
    if "keys" in node:
        keys = [decode(key, None, tensor_for, in_place=False) for key in node["keys"]]
    contents = containers.split(current)
    present = contents.by_key() if contents else {}
    items = [
        decode(item, present.get(key), tensor_for, in_place=False)
        for key, item in zip(keys, node["items"], strict=True)
    ]
    value = containers.constructor(node, keys, current)(items)
    return containers.update_in_place(current, value) if in_place else value


def nodes_in(node: Any, tag: str) -> Iterator[dict[str, Any]]:
    """Yield the nodes with this tag that a node is or holds."""
    if isinstance(node, dict):
        if node["$"] == tag:
            yield node
        for item in node.get("items", ()):
            yield from nodes_in(item, tag)
