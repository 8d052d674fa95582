"""Write and read the plain data that a sampler or a stream carries from one epoch to the next.

That may be buckets of indices, an order that is built from the last one, or tokens left over.
"""

import base64
from collections import defaultdict, deque
from typing import Any

import msgspec
import numpy as np
import torch

_SCALARS = {type(None), bool, int, float, str, bytes}
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "deque": deque, "set": set}
_CONTAINER_COST = 20
"""A container takes about as long to write as this many numbers do."""


def encode(value: Any, most_items: int) -> str | None:
    """Write a value as text. Return None if it is too large, or holds objects of other kinds."""
    left = most_items

    def spend(items: int) -> None:
        nonlocal left
        left -= items + _CONTAINER_COST
        if left < 0:
            raise OverflowError

    def node_of(item: Any) -> Any:
        kind = type(item)
        if kind in _SCALARS:
            return item
        if kind in _SEQUENCES.values():
            spend(len(item))
            if set(map(type, item)) <= _SCALARS:
                return [kind.__name__, list(item)]
            return [kind.__name__, [node_of(inner) for inner in item]]
        if kind in (dict, defaultdict):
            return ["dict", node_of(list(item)), node_of(list(item.values()))]
        if kind in (np.ndarray, torch.Tensor) or isinstance(item, np.generic):
            spend(item.nbytes // 8)
            array = item.numpy() if kind is torch.Tensor else item
            if array.dtype.kind in "biufSU":
                return [kind.__name__, array.dtype.str, array.shape, array.tobytes()]
        raise TypeError

    try:
        return base64.b64encode(msgspec.msgpack.encode(node_of(value))).decode()
    except (OverflowError, TypeError, RuntimeError, UnicodeError):
        return None


def decode(text: str, present: Any) -> Any:
    """Read a value. If it fits in `present`, which other objects may hold too, it is put there."""
    value = _value_of(msgspec.msgpack.decode(base64.b64decode(text)))
    if isinstance(present, list | deque) and type(value) is type(present):
        present.clear()
        present.extend(value)
    elif isinstance(present, dict) and isinstance(value, dict):
        present.clear()
        present.update(value)
    else:
        return value
    return present


def _value_of(node: Any) -> Any:
    if not isinstance(node, list):
        return node
    kind, *parts = node
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](map(_value_of, parts[0]))
    if kind == "dict":
        return dict(zip(_value_of(parts[0]), _value_of(parts[1]), strict=True))
    dtype, shape, memory = parts
    array = np.frombuffer(memory, dtype).reshape(shape).copy()
    if kind == "Tensor":
        return torch.from_numpy(array)
    return array if kind == "ndarray" else array[()]
