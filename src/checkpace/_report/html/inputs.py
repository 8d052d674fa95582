"""Writes the inputs that a document was made with, in words and units."""

import shlex
from typing import Any

from checkpace._core.documents.base import Record
from checkpace._core.options import options_of
from checkpace._core.wording import (
    format_bytes,
    format_exact_duration,
    listing,
)

_MOST_LISTED = 50


def given(inputs: Record) -> list[tuple[str, str]]:
    """List the inputs that are not the default. The method gives the defaults that matter."""
    options = options_of(type(inputs))
    rows = []
    for key, value in inputs.model_dump(exclude_defaults=True, exclude_none=True).items():
        if key in options:
            rows.append((_label(key), options[key].type.show(getattr(inputs, key))))
        else:
            rows.append((_label(key), _text(key, value)))
    return rows


def _label(key: str) -> str:
    return key.removesuffix("_s").removesuffix("_per").removesuffix("_bytes").replace("_", " ")


def _text(key: str, value: Any) -> str:
    """Word an input that is not an option: an argument, or the account of `--costs`."""
    if key == "command":
        return shlex.join(value)
    if isinstance(value, tuple):
        return listing(value, _MOST_LISTED)
    if isinstance(value, dict):
        parts = [
            f"{_label(name)}: {_text(name, part)}" for name, part in value.items() if part != ()
        ]
        return "; ".join(parts)
    if isinstance(value, str):
        return value
    if key == "bytes":
        return format_bytes(value)
    if key.endswith("_s"):
        return format_exact_duration(value)
    return f"{value:,}" if isinstance(value, int) else f"{value:,.6g}"
