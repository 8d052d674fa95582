"""Split a cold start into phases, at the moments when given lines appear in the server's output."""

import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from checkpace._core.documents.serve import LAST_PHASE

_POLL_S = 0.01
_MAX_LINE_LENGTH = 2**16


@contextmanager
def watching(log: Path, patterns: Mapping[str, str]) -> Iterator[dict[str, float]]:
    """Follow a log on a thread, and fill a dict with the monotonic time of each first match."""
    matched_at: dict[str, float] = {}
    stop = threading.Event()

    def note_matches(line: str, now: float) -> None:
        for name, pattern in patterns.items():
            if name not in matched_at and re.search(pattern, line[:_MAX_LINE_LENGTH]):
                matched_at[name] = now

    def follow() -> None:
        with log.open(encoding="utf-8", errors="replace") as file:
            unfinished, stopping = "", False
            while not stopping and len(matched_at) < len(patterns):
                stopping = stop.wait(_POLL_S)
                lines = (unfinished + file.read()).split("\n")
                now = time.monotonic()
                # An unfinished line is tried now, and again when there is more of it.
                unfinished = lines[-1][-_MAX_LINE_LENGTH:]
                for line in lines:
                    note_matches(line, now)

    log.touch()
    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield matched_at
    finally:
        stop.set()
        thread.join()


def durations(matched_at: Mapping[str, float], began: float, answered: float) -> dict[str, float]:
    """Return how long each phase took. Each ends at its line, and they sum to the cold start."""
    if not matched_at:
        return {}
    phases_s, start = {}, began
    for name in sorted(matched_at, key=matched_at.__getitem__):
        end = min(matched_at[name], answered)
        phases_s[name] = end - start
        start = end
    phases_s[LAST_PHASE] = answered - start
    return phases_s
