"""Exit after a notice in a way that no scheduler takes for success."""

import os
from contextlib import suppress
from pathlib import Path

RESTART_STATUS = 75
"""EX_TEMPFAIL."""


def leave_marker(source: str) -> None:
    """torchrun hides its workers' status, so a launch script looks for this file instead."""
    if path := os.environ.get("CHECKPACE_STOP_MARKER"):
        with suppress(OSError):
            Path(path).write_text(f"{source}\n")
