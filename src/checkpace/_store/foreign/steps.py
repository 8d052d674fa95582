"""Find the step that a foreign checkpoint was saved at."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from checkpace._core.errors import InputError
from checkpace._store.foreign.files import ShardedEntry

_STEP_KEY = re.compile(
    r"((global|train|training|current|cur|completed|last|num|n)_)?"
    r"(steps?|iter|iters|iterations?|updates?)(_(num|count))?"
)
_STEP_IN_NAME = re.compile(r"(?:step|iter|iteration|update)s?[-_=]?([0-9]+)", re.IGNORECASE)
_NUMBER_IN_NAME = re.compile(r"(?:checkpoint|ckpt|model)?[-_]?([0-9]+)", re.IGNORECASE)
_NOT_SEARCHED = re.compile(r"args|conf|cfg|hparams|hyper|opt|sched|scaler|data|loader|callback|ema")
"""In a configuration, `steps` is how many were planned. Other parts count their own."""


def find_step(path: Path, contents: Any, optimizers: Sequence[Mapping[str, Any]]) -> int:
    """Take the step from the file, from its name, or from its optimizers' count of updates."""
    counts = [_number(s.get("step")) for saved in optimizers for s in saved["state"].values()]
    updates = max((count for count in counts if count is not None), default=None)
    stated = dict(_step_entries(contents, ""))
    if not stated and (match := _STEP_IN_NAME.search(path.name)):
        stated = {"its name": int(match[1])}
    if updates is not None and any(step in (updates, updates - 1) for step in stated.values()):
        # A loop that counts from 0 saves the number of the step that it has just taken.
        return updates
    if len(set(stated.values())) == 1:
        return next(iter(stated.values()))
    if not stated and updates is not None:
        return updates
    match = _NUMBER_IN_NAME.fullmatch(path.name.partition(".")[0])
    if not stated and match and not (isinstance(contents, Mapping) and "epoch" in contents):
        return int(match[1])
    seen = " and ".join(f"{step:,} in {where}" for where, step in stated.items())
    raise InputError(
        f"{path} {f'gives its step as {seen}' if stated else 'does not say what its step is'}. "
        "Pass start_step=N, the number of optimizer updates that it has had."
    )


def _step_entries(contents: Any, prefix: str) -> Iterator[tuple[str, int]]:
    for key, value in contents.items() if isinstance(contents, Mapping) else ():
        if _STEP_KEY.fullmatch(str(key).lower()) and (step := _number(value)) is not None:
            yield f"{prefix}{key}", step
        elif prefix.count(".") < 2 and not _NOT_SEARCHED.search(str(key).lower()):
            yield from _step_entries(value, f"{prefix}{key}.")


def _number(value: Any) -> int | None:
    if isinstance(value, Tensor | ShardedEntry) and value.shape.numel() == 1:
        value = (value.read() if isinstance(value, ShardedEntry) else value).item()
    if type(value) in (int, float) and value >= 0 and float(value).is_integer():
        return int(value)
    return None
