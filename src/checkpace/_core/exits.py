"""Tell how a process ended and what it printed last, for a message."""

import re
import signal
from pathlib import Path


def describe_exit(status: int) -> str:
    """Put a return code into words that follow the process's name."""
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    if status < 0:
        return f"was ended by signal {-status}"
    return f"ended with status {status}"


def final_lines(log: Path, count: int = 8) -> tuple[str, ...]:
    """Read a log's last lines, without colours or the marks under a traceback's lines."""
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - 2**16, 0))
        lines = without_colours(file.read().decode(errors="replace")).splitlines()
    return tuple(line.strip()[:300] for line in lines if line.strip(" \t^~"))[-count:]


def last_lines(log: Path, count: int = 8) -> str:
    """Quote a log's last lines in one sentence."""
    shown = final_lines(log, count)
    return f"Its last output: {' | '.join(shown)}" if shown else "It printed nothing."


def without_colours(text: str) -> str:
    """Remove a terminal's escape sequences."""
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text)
