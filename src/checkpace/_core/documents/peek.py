"""Tell a document's kind, without the cost of checking all of it or of importing every schema."""

from contextlib import suppress

import msgspec


class Head(msgspec.Struct):
    kind: str | None = None


def head(text: str) -> Head | None:
    """Read the `kind` of a JSON object. Return None unless the text is exactly one such object."""
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(text, type=Head)
    return None


def kind_of(text: str) -> str | None:
    return (head(text) or Head()).kind
