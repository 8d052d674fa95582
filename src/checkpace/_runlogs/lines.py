"""The lines of a training log that matter, each with its kind and its time."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from checkpace._core import patterns
from checkpace._core.endings import Ending
from checkpace._core.errors import InputError
from checkpace._core.exits import without_colours
from checkpace._core.findings import Finding
from checkpace._runlogs import frameworks
from checkpace._runlogs.events import Event
from checkpace._runlogs.stamps import Stamps

_ENDS = {
    "traceback": re.compile(r"Traceback \(most recent call last\)"),
    "cancelled": re.compile(
        r"\*\*\* (?P<what>JOB|STEP) (?P<job>[0-9]+)\S* ON \S+ (?:CANCELLED|FAILED).{0,60}? AT \S+"
        r"(?: DUE TO (?P<why>[A-Z ]+))?"
    ),
}
_REASONS: dict[str, Ending] = {"NODE FAILURE": "hardware", "PREEMPTION": "preemption"}
_LONGEST = 4000
_FLAGS = {"step": "--progress", "saved": "--saved"}


@dataclass(slots=True)
class Line:
    kind: str
    """A pattern's name, `other` for a line that has only a time, or `file` before each file."""
    number: int
    stamp: str | None
    step: int | None = None
    match: re.Match[str] | None = None
    time_s: float | None = None

    def __getitem__(self, group: str) -> str | None:
        return self.match[group] if self.match and group in self.match.re.groupindex else None

    @property
    def text(self) -> str:
        return self.match.string if self.match else ""

    def since(self, earlier: "Line") -> float:
        return (self.time_s or 0) - (earlier.time_s or 0)

    def ending(self) -> Iterator[Event]:
        """What Python and Slurm write into any log."""
        if self.kind == "traceback":
            yield Event("traceback", None)
        elif self.kind == "cancelled":
            yield Event("fact", None, value=("job_id", self["job"]))
            # A step is cancelled whenever one of its tasks dies.
            if (why := (self["why"] or "").strip()) or self["what"] == "JOB":
                yield Event("end", None, value=_REASONS.get(why, "stopped"))


def texts(blocks: Iterable[bytes]) -> Iterator[str]:
    for block in blocks:
        for line in without_colours(block.decode(errors="replace")).split("\n")[:-1]:
            yield line[:_LONGEST]


def preset_of(block: bytes) -> str | None:
    """The first whose line for a step is there."""
    lines = list(texts([block]))
    for name, preset in frameworks.PRESETS.items():
        if any(map(preset.step.search, lines)):
            return name
    return None


def scan(
    lines: Iterable[str],
    kinds: Mapping[str, re.Pattern[str]],
    stamps: Stamps,
    name: str,
    *,
    others: bool,
) -> list[Line]:
    """`others` keeps the lines that have a time and match nothing."""
    found: list[Line] = []
    wanted = [*kinds.items(), *_ENDS.items()]
    for number, text in enumerate(lines, 1):
        before = len(found)
        for kind, pattern in wanted:
            if match := pattern.search(text):
                try:
                    step = patterns.step_of(match, _FLAGS.get(kind, kind))
                except InputError as error:
                    raise InputError(f"{name}, line {number}: {error}") from None
                stamp = match["time"] if "time" in pattern.groupindex else stamps.find(text)
                found.append(Line(kind, number, None if kind in _ENDS else stamp, step, match))
                if kind == "step" and not others:
                    break
        if others and len(found) == before and (stamp := stamps.find(text)):
            found.append(Line("other", number, stamp))
    return found


def is_cut(step: float | None, before: float | None) -> bool:
    """A number that has lost a digit is a tenth of what it was."""
    return step is not None and before is not None and 4 * step < before


def torn(name: str, why: str = "") -> Finding:
    return Finding(
        code="torn_line",
        message=f"The last line of {name} seems cut short, as a kill or a write in progress leaves "
        f"it, and was left out.{why and f' Otherwise, mend {why}'}",
    )
