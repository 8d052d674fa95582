"""A document's inputs, in words and units."""

import shlex
from collections.abc import Iterator
from typing import Any

from checkpace._core.documents.base import Record
from checkpace._core.wording import (
    format_bytes,
    format_exact_duration,
    format_number,
    format_timestamp,
    listing,
)
from checkpace._report.common import tolerance

_SHARES = ("notice_share", "load_risk", "threshold", "share")
_MOST_LISTED = 50


def given(inputs: Record) -> list[tuple[str, str]]:
    """Those that are not the default. The method gives the defaults that matter."""
    return list(_entries(inputs.model_dump(exclude_defaults=True, exclude_none=True)))


def _entries(values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if value is not False and value not in ((), {}):
            name = key.removesuffix("_s").removesuffix("_per").removesuffix("_bytes")
            yield name.replace("_", " "), _text(key, value)


def _text(key: str, value: Any) -> str:
    if key == "command":
        return shlex.join(value)
    if key == "where":
        return ", ".join(
            f"{e['column']} {'=' if e.get('equal', True) else '!='} {e['value']}" for e in value
        )
    if isinstance(value, tuple):
        return listing((_text(key, each) for each in value), _MOST_LISTED)
    if isinstance(value, dict):
        own = key in ("costs", "restore_tiers")
        pairs = _entries(value) if own else value.items()
        return "; ".join(f"{name}: {each}" for name, each in pairs)
    if isinstance(value, bool | str):
        return "yes" if value is True else str(value)
    return _number(key, value)


def _number(key: str, value: float) -> str:
    if key in ("since_s", "until_s"):
        return format_timestamp(value)
    if key.endswith(("bytes", "bytes_per_s")):
        return format_bytes(value) + "/s" * key.endswith("_s")
    if key.endswith("_s"):
        return format_exact_duration(value)
    if key == "tolerance":
        return tolerance(value)
    if key in _SHARES:
        return f"{format_number(value * 100)}%"
    return f"{value:,}" if isinstance(value, int) else f"{value:,.6g}"
