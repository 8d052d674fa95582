"""A workload or an engine of the user's own, named on the command line."""

import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

from checkpace._core.errors import InputError


def is_own(name: str) -> bool:
    return bool(re.fullmatch(r".+:[\w.]+", name))


def resolve(name: str, flag: str) -> Any:
    """`module:name`, looked for in the working folder first, or `path/file.py:name`."""
    module, _, attribute = name.rpartition(":")
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = Path(module).resolve().parent, Path(module).stem
    sys.path.insert(0, str(folder))
    try:
        return pkgutil.resolve_name(f"{module}:{attribute}")
    except Exception as error:
        raise InputError(
            f"{flag} {name} cannot be imported ({type(error).__name__}: {error}). Name it as "
            "module:name or path/file.py:name."
        ) from None
