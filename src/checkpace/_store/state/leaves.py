"""Encode and decode the values that hold no others: numbers, text, dates and the like."""

import base64
import math
import re
from collections.abc import Callable, Iterable
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PosixPath, PurePosixPath
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import torch

_SURROGATE = re.compile(r"[\ud800-\udfff]")


class UnsupportedValue(Exception):
    """A value cannot be saved or restored.

    The message has no subject, because whoever catches it puts the value's path in front.
    """


class _Codec(NamedTuple):
    """Says how one type is tagged, and converts it to JSON and back."""

    tag: str
    write: Callable[[Any], Any]
    read: Callable[[Any], Any]


def _to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    """Return the dtype that `dtype_name` gave this name."""
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedValue(f"has the dtype {name!r}, which PyTorch {torch.__version__} lacks")
    return dtype


def numpy_description(dtype: np.dtype[Any]) -> str:
    """Return the text that names a NumPy dtype, and refuse one that is not plain bytes."""
    if dtype.hasobject or dtype.kind in "VT":
        raise UnsupportedValue(f"has the NumPy dtype {dtype}. Use arrays of numbers or of text")
    return dtype.str


def _numpy_scalar(pair: list[str]) -> Any:
    # With the dtype of objects, a file's bytes would be taken for a pointer.
    return np.ndarray((), numpy_description(np.dtype(pair[0])), base64.b64decode(pair[1]))[()]


_CODECS: dict[type, _Codec] = {
    # JSON has no NaN or infinity, other readers round large integers, and UTF-8 has no surrogates.
    float: _Codec("float", repr, float),
    int: _Codec("int", hex, lambda text: int(text, 16)),
    str: _Codec(
        "str",
        lambda text: _to_base64(text.encode(errors="surrogatepass")),
        lambda data: base64.b64decode(data).decode(errors="surrogatepass"),
    ),
    bytes: _Codec("bytes", _to_base64, base64.b64decode),
    bytearray: _Codec("bytearray", _to_base64, lambda data: bytearray(base64.b64decode(data))),
    complex: _Codec("complex", repr, complex),
    range: _Codec("range", lambda r: [r.start, r.stop, r.step], lambda ends: range(*ends)),
    Decimal: _Codec("decimal", str, Decimal),
    # It is read from two numbers only, because parsing the text "1e999999999" would take hours.
    Fraction: _Codec(
        "fraction", lambda f: [f.numerator, f.denominator], lambda f: Fraction(f[0], f[1])
    ),
    UUID: _Codec("uuid", str, UUID),
    PosixPath: _Codec("path", lambda path: encode(str(path)), lambda text: Path(decode(text))),
    PurePosixPath: _Codec("pure_path", str, PurePosixPath),
    datetime: _Codec("datetime", datetime.isoformat, datetime.fromisoformat),
    date: _Codec("date", date.isoformat, date.fromisoformat),
    timedelta: _Codec(
        "timedelta", lambda t: [t.days, t.seconds, t.microseconds], lambda t: timedelta(*t)
    ),
    torch.dtype: _Codec("dtype", dtype_name, dtype_named),
    torch.device: _Codec("device", str, torch.device),
    torch.Size: _Codec("size", list, torch.Size),
    np.generic: _Codec(
        "numpy_scalar",
        lambda scalar: [numpy_description(scalar.dtype), _to_base64(np.array(scalar).tobytes())],
        _numpy_scalar,
    ),
}
_READERS = {codec.tag: codec.read for codec in _CODECS.values()}
_LEAF_TYPES = {*_CODECS, bool, type(None)}


def is_leaf(value: object) -> bool:
    """Tell whether `encode` accepts this value."""
    return type(value) in _LEAF_TYPES or isinstance(value, np.generic)


def all_are_leaves(kinds: Iterable[type]) -> bool:
    """Tell whether the values of these types are all leaves."""
    return all(kind in _LEAF_TYPES or issubclass(kind, np.generic) for kind in kinds)


def is_leaf_node(node: object) -> bool:
    """Tell whether `decode` accepts this node."""
    return node["$"] in _READERS if isinstance(node, dict) else not isinstance(node, list)


def encode(value: Any) -> Any:
    """Return the value itself if JSON holds it exactly, and otherwise a tagged node."""
    kind = type(value)
    if (
        value is None
        or kind is bool
        or (kind is str and (value.isascii() or not _SURROGATE.search(value)))
        or (kind is int and abs(value) <= 2**53)
        or (kind is float and math.isfinite(value))
    ):
        return value
    codec = _CODECS[kind if kind in _CODECS else np.generic]
    return {"$": codec.tag, "value": codec.write(value)}


def decode(node: Any) -> Any:
    """Return the value that `encode` made this node from."""
    return _READERS[node["$"]](node["value"]) if isinstance(node, dict) else node
