"""The models that a record holds, found with no running state to match them against."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from checkpace._checkpoints.layout import Damaged
from checkpace._store.manifest import Record
from checkpace._store.names import record_file

Model = list[tuple[str, str | None]]
"""Each entry's name, and the key that it is stored under if it is a dense tensor."""


class _Node(Struct, rename={"tag": "$"}):
    tag: str
    key: str = ""
    value: Any = None
    keys: list[Any] | None = None
    items: list[Any] = []


def models_in(record: Record, rank: int) -> dict[str, Model]:
    """Each module, and each mapping of names to tensors, by its path in that rank's state."""

    def stored(node: _Node) -> str | None:
        return record.renamed.get(node.key, node.key) if node.tag == "tensor" else None

    try:
        return {
            path: [(name, stored(entry)) for name, entry in entries]
            for part, node in record.state.items()
            for path, entries in _models(_node(node), part)
        }
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise Damaged(f"{record_file(rank)} is not valid: {error}") from None


def _models(node: _Node, path: str) -> Iterator[tuple[str, list[tuple[str, _Node]]]]:
    if node.tag == "module":
        yield path, _children(_node(node.value))
    elif node.tag in ("object", "per_rank"):
        yield from _models(_node(node.value), path)
    elif node.keys:
        children = _children(node)
        if all(child.tag == "tensor" for _, child in children):
            yield path, children
        for name, child in children:
            yield from _models(child, f"{path}.{name}")


def _node(node: Any) -> _Node:
    if isinstance(node, list):
        return _Node("list", keys=list(range(len(node))), items=node)
    return msgspec.convert(node, _Node) if isinstance(node, dict) else _Node("scalar")


def _children(node: _Node) -> list[tuple[str, _Node]]:
    if node.keys is None or len(node.keys) != len(node.items):
        raise ValueError("a mapping lacks a key for each item")
    return list(zip(map(str, node.keys), map(_node, node.items), strict=True))
