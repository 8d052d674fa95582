"""How a process ended and what it printed last, for a message."""

import re
from pathlib import Path


def ending(status: int) -> str:
    if status == -9:
        return "was killed, perhaps for lack of memory"
    return f"ended with status {status}" if status >= 0 else f"was ended by signal {-status}"


def final_lines(log: Path, count: int = 8) -> tuple[str, ...]:
    """Without colours, or the marks under a traceback's lines."""
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - 2**16, 0))
        lines = without_colours(file.read().decode(errors="replace")).splitlines()
    return tuple(line.strip()[:300] for line in lines if line.strip(" \t^~"))[-count:]


def last_lines(log: Path, count: int = 8) -> str:
    """For a message, on one line."""
    shown = final_lines(log, count)
    return f"Its last output: {' | '.join(shown)}" if shown else "It printed nothing."


def without_colours(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text)
