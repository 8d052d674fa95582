"""Import a workload or an engine of the user's own, which the command line names."""

import re
import sys
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

from checkpace._core.errors import InputError


def is_own(name: str) -> bool:
    """Tell whether a name has the form `module:name` or `path/file.py:name`."""
    return bool(re.fullmatch(r".+:[\w.]+", name))


def resolve(name: str, flag: str) -> Any:
    """Import the object that `name` refers to. A module is sought in the working folder first."""
    module, _, attribute = name.rpartition(":")
    folder = Path.cwd()
    if module == "__main__":
        raise InputError(f"{flag} {name}: a new process imports it, so give its file's name.")
    if module.endswith(".py"):
        folder, module = Path(module).resolve().parent, Path(module).stem
    sys.path.insert(0, str(folder))
    try:
        return attrgetter(attribute)(import_module(module))
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{flag} {name} cannot be imported ({type(error).__name__}: {error}). Name it as "
            "module:name or path/file.py:name, in a file that does no work when it is imported."
        ) from None
