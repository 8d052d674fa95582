"""A plan's costs from a document that measured them."""

from contextlib import suppress
from typing import Any

import msgspec

from checkpace._api.costs.of_bench import of_bench
from checkpace._api.costs.of_receipt import of_receipt
from checkpace._core.documents.bench import Bench
from checkpace._core.documents.drill import Receipt
from checkpace._core.errors import InputError
from checkpace._core.findings import Finding

_CHOICES = ("costs", "engine", "storage")


class _Head(msgspec.Struct):
    kind: str


def with_costs(given: dict[str, Any]) -> tuple[dict[str, Any], list[Finding]]:
    """The inputs, with the document's medians wherever no flag gave a value."""
    path, engine, storage = (given.get(key) for key in _CHOICES)
    if path is None:
        if engine or storage:
            raise InputError("--engine and --storage choose a result in --costs FILE. Add that.")
        return given, []
    text = Bench._read(path)
    if _kind(text) != "drill":
        found, findings = of_bench(Bench._parse(text, path), given)
    elif engine or storage:
        raise InputError(f"{path} is a drill's receipt, with one result. Drop --engine, --storage.")
    else:
        found, findings = of_receipt(Receipt._parse(text, path), given)
    return found | {key: value for key, value in given.items() if key not in _CHOICES}, findings


def _kind(text: str) -> str | None:
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(text, type=_Head).kind
    return None
