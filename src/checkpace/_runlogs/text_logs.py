"""Any timestamped log, through a pattern for its steps and one for its saves."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from statistics import median

from checkpace._runlogs.events import Event
from checkpace._runlogs.frameworks import torchtitan
from checkpace._runlogs.lines import Line
from checkpace._runlogs.strays import RELAUNCH_SIGNS

HINTS = {
    "resuming": re.compile(
        r"(?i)\b(?:(?:resum|restor)(?:ed|ing)\b.{0,40}?\b(?:from|at|step|checkpoint)"
        r"|load(?:ed|ing) (?:the |from )?checkpoint)\b"
    ),
    "background": re.compile(
        r"(?i)\b(?:async(?:hronous(?:ly)?)?|background)[ _-](?:checkpoint|sav|upload)"
        r"(?!\w*\W{0,80}(?:false|none|disabled|off|no|0)\b)"
        r"|(?:checkpoint|\bsav|upload)\w* .{0,80}?"
        r"(?:\b(?:asynchronously|in the background|queued|staged)\b|\(async\))"
    ),
    "saving": re.compile(r"(?i)\b(?:sav|writ|stag)ing (?:a |the |full |model ){0,2}checkpoint\b"),
    "finished": re.compile(r"(?:^|[-:|\]] )Training (?:is )?(?:completed?|finished)\b"),
}
_BEGUN = re.compile(r"(?i)\b(?:schedul|start|queu|stag|launch|submit|initiat|dispatch)\w*|saving")
_DONE = re.compile(r"(?i)\b(?:finish|complete|durable|finaliz|commit|success|done)")
_WRITTEN = re.compile(r"(?i)\b(?:saved|wrote|written|took)\b")
_STAGED = re.compile(r"(?i)\bstag(?:ed|ing)(?: |$)")
_ASYNCHRONOUS = re.compile(r"(?i)async|background")
_ECHOES = 3


def spacing(lines: Sequence[Line]) -> float:
    """The usual seconds from one step's line to the next."""
    steps = [each for each in lines if each.kind == "step"]
    gaps = [b.since(a) for a, b in pairwise(steps) if (b.step or 0) > (a.step or 0)]
    return median(gaps or [0])


def events(lines: Sequence[Line], resolution_s: float) -> Iterator[Event]:
    """A relaunch shows as a step that goes back, or as a line about resuming."""
    spacing_s = spacing(lines)
    _pair_background_saves(lines)
    recent: deque[Line] = deque(maxlen=_ECHOES)
    between: list[Line] = []
    for line in lines:
        if line.kind != "step":
            between.append(line)
            continue
        # Several ranks may print each step.
        echo_s = max(spacing_s / 2, resolution_s)
        if any(e.step == line.step and line.since(e) <= echo_s for e in recent):
            continue
        last = recent[-1] if recent else None
        if last is None or _relaunched(last, between, line, spacing_s):
            cut = _cut(last, between, line) if last else 0
            yield from _others(between[:cut])
            opening = [each.time_s for each in between[cut:] if each.time_s is not None]
            yield Event("launch", opening[0] if opening else None)
            between = [each for each in between[cut:] if each.kind == "saved"]
            recent.clear()
        yield from _others(between)
        yield Event("step", line.time_s, line.step)
        recent.append(line)
        between = []
    yield from _others(between)


def _pair_background_saves(lines: Sequence[Line]) -> None:
    """A save's end that names no step is of the one last sent to the background, unless it is
    torchtitan's last, which never is."""
    sent, last, trained = None, None, False
    for line in lines:
        if line.kind == "step":
            if last and (line.step or 0) < (last.step or 0):
                sent = None
            last, trained = line, True
        elif line.kind in RELAUNCH_SIGNS:
            sent = last = None
        elif line.kind == "background" and last and not _DONE.search(line.text):
            sent, trained = line, False
        elif line.kind == "saved":
            if last and torchtitan.is_last_save(line.text):
                line.step = line.step or last.step
            if sent and trained and line.step is None:
                sent.kind = "sent"
            sent = None


def _relaunched(last: Line, between: Sequence[Line], line: Line, spacing_s: float) -> bool:
    if (line.step or 0) <= (last.step or 0):
        return True
    told = any(each.kind in RELAUNCH_SIGNS for each in between)
    return told and line.since(last) > 1.5 * spacing_s


def _cut(last: Line, between: Sequence[Line], line: Line) -> int:
    """How many of the lines between two attempts are the old one's: up to the longest silence."""
    kinds = [each.kind for each in between]
    if "file" in kinds:
        return kinds.index("file")
    most = kinds.index("resuming") if "resuming" in kinds else len(kinds)
    ends = (at + 1 for at, kind in enumerate(kinds[:most]) if kind not in ("other", "background"))
    least = max(ends, default=0)
    timed = [
        (at, each) for at, each in enumerate([last, *between, line]) if each.time_s is not None
    ]
    silences = [
        (after.since(before), at - 1)
        for (_, before), (at, after) in pairwise(timed)
        if least <= at - 1 <= most
    ]
    return max(silences)[1] if silences else most


def _others(lines: Iterable[Line]) -> Iterator[Event]:
    """Of the lines between two steps."""
    began = None
    for line in lines:
        if line.kind == "saving" and line.time_s is not None:
            began = began or line
        elif line.kind == "sent":
            yield Event("resumed", line.time_s)
        elif line.kind == "finished":
            yield Event("end", line.time_s, value="finished")
        elif line.kind == "saved":
            yield from _save(line, began)
        else:
            yield from line.ending()


def _save(line: Line, began: Line | None) -> Iterator[Event]:
    text, time_s = line.text, line.time_s
    is_done = _DONE.search(text)
    sent = (_ASYNCHRONOUS.search(text) and _BEGUN.search(text)) or "background" in text
    if _STAGED.search(text) or (sent and not is_done):
        yield Event("resumed", time_s, line.step)
    elif is_done or _WRITTEN.search(text) or (line.step is not None and not _BEGUN.search(text)):
        yield Event("saved", time_s, line.step)
    else:
        # It may be printed as the save begins, so its time says nothing of the end.
        yield Event("saved", None, line.step)
        return
    if began and began.number != line.number and time_s is not None:
        yield Event("blocked", None, value=max(line.since(began), 0))
