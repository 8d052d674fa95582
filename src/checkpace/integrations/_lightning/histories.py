"""Leave out the lists that a script only appends to, such as one of every step's loss.

Training cannot depend on them, and they would make each checkpoint larger than the last.
"""

import dis
import functools
import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from types import CodeType
from typing import Any

from checkpace.integrations._lightning.patches import is_lightnings


@contextmanager
def hidden(owners: Iterable[Any]) -> Iterator[None]:
    """Take those lists off these objects until the block ends."""
    owners = [owner for owner in owners if hasattr(owner, "__dict__")]
    uses = [_uses_in(type(owner)) for owner in owners]  # type: ignore[arg-type]
    appended = set[str]().union(*(names for names, _ in uses))
    read = set[str]().union(*(names for _, names in uses))
    taken = [
        (owner, name, vars(owner).pop(name))
        for owner in owners
        for name in appended - read
        if type(vars(owner).get(name)) is list
    ]
    try:
        yield
    finally:
        for owner, name, value in taken:
            vars(owner)[name] = value


@functools.cache
def _uses_in(kind: type) -> tuple[set[str], set[str]]:
    """Name the attributes that a class's own methods append to, and those that they read."""
    appended: set[str] = set()
    read: set[str] = set()
    for code in _code_of(kind):
        for this, following in pairwise(dis.get_instructions(code)):
            if this.opname == "LOAD_ATTR" and following.argval in ("append", "extend"):
                appended.add(this.argval)
            elif this.opname in ("LOAD_ATTR", "LOAD_CONST") and isinstance(this.argval, str):
                # A constant may be a name for `getattr`.
                read.add(this.argval)
    return appended, read


def _code_of(kind: type) -> Iterator[CodeType]:
    bases = [base for base in kind.__mro__ if not base.__module__.startswith("torch.")]
    members = [found for base in bases if not is_lightnings(base) for found in vars(base).values()]
    functions = [found.fget if isinstance(found, property) else found for found in members]
    routines = [inspect.unwrap(found) for found in functions if inspect.isroutine(found)]
    waiting = [found.__code__ for found in routines if inspect.isfunction(found)]
    while waiting:
        code = waiting.pop()
        yield code
        waiting += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
