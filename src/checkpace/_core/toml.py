"""Parse TOML that a user wrote, in bounded time and memory."""

import re
import tomllib
from typing import Any

# tomllib takes quadratic time and memory on a key of many parts.
_DEEP_KEY = re.compile(
    r"""(?m)(?:^|[\[{,])(?:[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*\.){50}"""
)


def loads(text: str) -> dict[str, Any]:
    """Parse `text`. Raise RecursionError if it nests too deeply, and else ValueError if bad."""
    if _DEEP_KEY.search(text):
        raise RecursionError("a key has over 50 parts")
    return tomllib.loads(text)
