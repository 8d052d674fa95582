"""Whether a server says the same after its restore, apart from ids and times."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import msgspec
from xxhash import xxh3_64_hexdigest

_CHANGING = ("id", "request_id", "created", "created_at", "timestamp", "e2e_latency", "timings")
_DEEPEST = 20

Fields = dict[str, str]
"""A digest of each field, by its path."""


def fields(answer: bytes, ignored: Collection[str]) -> Fields:
    """Of JSON, or of a stream of it. Anything else is one field."""
    events = [line.removeprefix(b"data:") for line in answer.splitlines() if b"{" in line]
    for text in (answer, b"[" + b",".join(events) + b"]"):
        try:
            tree = msgspec.json.decode(text)
        except (ValueError, RecursionError):
            continue
        if tree:
            return dict(_leaves(tree, "answer", {*_CHANGING, *ignored}, _DEEPEST))
    return {"answer": xxh3_64_hexdigest(answer)}


def _leaves(tree: Any, path: str, ignored: set[str], depth: int) -> Iterator[tuple[str, str]]:
    if isinstance(tree, dict) and depth:
        for key in tree.keys() - ignored:
            yield from _leaves(tree[key], f"{path}.{key}", ignored, depth - 1)
    elif isinstance(tree, list) and depth and any(isinstance(each, dict) for each in tree):
        for at, each in enumerate(tree):
            yield from _leaves(each, f"{path}[{at}]", ignored, depth - 1)
    else:
        yield path, xxh3_64_hexdigest(msgspec.json.encode(tree))


def differing(answers: Sequence[Fields]) -> set[str]:
    return {path for each in answers for path, _ in each.items() ^ answers[0].items()}
