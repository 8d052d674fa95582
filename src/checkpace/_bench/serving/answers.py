"""Whether a server says the same after its restore, apart from ids and times."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import msgspec
from xxhash import xxh3_64_hexdigest

_CHANGING = ("request_id", "created", "created_at", "timestamp", "e2e_latency", "timings")
_DEEPEST = 20

Fields = dict[str, str]
"""A digest of each field, by its path."""


def fields(answer: bytes, ignored: Collection[str]) -> Fields:
    """Of JSON, or of a stream with some on each line. Anything else is one field."""
    if (tree := _decoded(answer)) is answer and b"{" in answer:
        tree = [_decoded(line.removeprefix(b"data:")) for line in answer.splitlines() if line]
    return dict(_leaves(tree, "answer", {*_CHANGING, *ignored}, _DEEPEST))


def _decoded(text: bytes) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return text


def _leaves(tree: Any, path: str, ignored: set[str], depth: int) -> Iterator[tuple[str, str]]:
    if isinstance(tree, dict) and depth:
        # Deeper down, a number by that name may be the answer itself, such as a class.
        is_label = isinstance(tree.get("id"), str) or "." not in path
        for key in tree.keys() - ignored - ({"id"} if is_label else set()):
            yield from _leaves(tree[key], f"{path}.{key}", ignored, depth - 1)
    elif isinstance(tree, list) and depth and any(isinstance(each, dict) for each in tree):
        for at, each in enumerate(tree):
            yield from _leaves(each, f"{path}[{at}]", ignored, depth - 1)
    else:
        yield path, xxh3_64_hexdigest(msgspec.json.encode(tree))


def differing(answers: Sequence[Fields]) -> set[str]:
    return {path for each in answers for path, _ in each.items() ^ answers[0].items()}
