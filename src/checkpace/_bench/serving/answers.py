"""Tell whether a server gives the same answer after its restore, apart from ids and times."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import msgspec
from xxhash import xxh3_64_hexdigest

_ALWAYS_IGNORED = ("request_id", "created", "created_at", "timestamp", "e2e_latency", "timings")
_MAX_DEPTH = 20

Fields = dict[str, str]
"""The digest of each field in an answer, by a path such as "answer.choices[0].text"."""


def fields(answer: bytes, ignored: Collection[str]) -> Fields:
    """Split an answer into fields, and leave out those whose keys are ignored.

    The answer may be JSON, or a stream with JSON on each line. Anything else is a single field.
    """
    tree = _decode_if_json(answer)
    if isinstance(tree, bytes) and b"{" in answer:
        lines = [line.removeprefix(b"data:") for line in answer.splitlines() if line]
        tree = [_decode_if_json(line) for line in lines]
    return dict(_leaves(tree, "answer", {*_ALWAYS_IGNORED, *ignored}, _MAX_DEPTH))


def differing(answers: Sequence[Fields]) -> set[str]:
    """Return the paths of the fields that are not the same in all of the answers."""
    return {path for answer in answers for path, _ in answer.items() ^ answers[0].items()}


def _decode_if_json(text: bytes) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return text


def _leaves(tree: Any, path: str, ignored: set[str], depth: int) -> Iterator[tuple[str, str]]:
    """Yield the path and the digest of each field. A list of plain values is one field."""
    if depth and isinstance(tree, dict):
        keys = tree.keys() - ignored
        # Below the top level, a numeric id may be the answer itself, such as a predicted class.
        if isinstance(tree.get("id"), str) or "." not in path:
            keys.discard("id")
        for key in keys:
            yield from _leaves(tree[key], f"{path}.{key}", ignored, depth - 1)
    elif depth and isinstance(tree, list) and any(isinstance(item, dict) for item in tree):
        for index, item in enumerate(tree):
            yield from _leaves(item, f"{path}[{index}]", ignored, depth - 1)
    else:
        yield path, xxh3_64_hexdigest(msgspec.json.encode(tree))
