"""What a drill tells the script that it launches, through the environment."""

import os
from pathlib import Path

from checkpace._core.errors import InputError

_ON = "CHECKPACE_DRILL"
_FOLDER = "CHECKPACE_DRILL_FOLDER"
_EVERY = "CHECKPACE_DRILL_EVERY"
LEDGER = "ledger"


def variables(folder: Path, every: int | None) -> dict[str, str]:
    """`folder` is one trial's, directly inside the drill's scratch folder."""
    return {_ON: "1", _FOLDER: str(folder), _EVERY: str(every or "")}


def in_drill() -> bool:
    return os.environ.get(_ON) == "1"


def ledger() -> Path | None:
    """It replaces the script's own, which a drill's kills must not enter."""
    folder = os.environ.get(_FOLDER)
    return Path(folder, LEDGER) if folder else None


def every_steps() -> int | None:
    """For a script that would not save within a drill's short run."""
    text = os.environ.get(_EVERY, "")
    return int(text) if text.isdecimal() else None


def keep_to_scratch(url: str) -> None:
    """Before anything is written to a checkpoint location."""
    folder = os.environ.get(_FOLDER)
    if folder and Path(folder).parent.name not in url:
        raise InputError(
            f"{url} is outside the drill's scratch folder, and may hold real checkpoints. Have "
            "the script build this location from the folder that {dir} gives it."
        )
