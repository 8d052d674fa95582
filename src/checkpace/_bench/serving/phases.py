"""Split a cold start at the moments when lines appear in the server's output."""

import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

LAST = "first answer"
_POLL_S = 0.01
_LONGEST_LINE = 2**16


@contextmanager
def watching(log: Path, patterns: Mapping[str, str]) -> Iterator[dict[str, float]]:
    """Fills in when each pattern first matched, on the monotonic clock."""
    seen: dict[str, float] = {}
    stop = threading.Event()

    def follow() -> None:
        with log.open(encoding="utf-8", errors="replace") as file:
            rest, last = "", False
            while not last and len(seen) < len(patterns):
                last = stop.wait(_POLL_S)
                # An unfinished line is tried too, and again when there is more of it.
                lines, now = (rest + file.read()).split("\n"), time.monotonic()
                rest = lines[-1][-_LONGEST_LINE:]
                for line in lines:
                    for name, pattern in patterns.items():
                        if name not in seen and re.search(pattern, line[:_LONGEST_LINE]):
                            seen[name] = now

    log.touch()
    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield seen
    finally:
        stop.set()
        thread.join()


def split(seen: Mapping[str, float], began: float, answered: float) -> dict[str, float]:
    """Each phase ends at its line, and together they are the whole cold start."""
    if not seen:
        return {}
    ends = {name: min(seen[name], answered) for name in sorted(seen, key=seen.__getitem__)}
    ends[LAST] = answered
    starts = [began, *ends.values()]
    return {name: end - start for (name, end), start in zip(ends.items(), starts, strict=False)}
