"""Pick out the lines of one training log that matter, each with its kind and its time."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from checkpace._core import patterns
from checkpace._core.endings import Ending
from checkpace._core.errors import InputError, quote
from checkpace._core.exits import without_colours
from checkpace._runlogs.events import Event, is_cut_short
from checkpace._runlogs.frameworks import PRESETS, megatron, plain, torchtitan
from checkpace._runlogs.timestamps import TimestampReader, shape_of
from checkpace._tables.streams import Stream

_END_LINES = {
    "traceback": re.compile(r"Traceback \(most recent call last\)"),
    "cancelled": re.compile(
        r"\*\*\* (?P<what>JOB|STEP) (?P<job>[0-9]+)\S* ON \S+ (?:CANCELLED|FAILED).{0,60}? AT \S+"
        r"(?: DUE TO (?P<why>[A-Z ]+))?"
    ),
}
"""The lines that Python and Slurm write into any log."""
_ENDING_OF_REASON: dict[str, Ending] = {"NODE FAILURE": "hardware", "PREEMPTION": "preemption"}
_HINT_LINES = {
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
"""Wordings that many scripts use, which are looked for in every log but Megatron's."""
_FLAG_OF_KIND = {"step": "--progress", "saved": "--saved"}
_LONGEST_LINE = 4000
_MOST_SEARCHED_BYTES = 64 * 2**20


@dataclass(slots=True)
class Line:
    """One line of a log. A line that matches two patterns is listed twice, once for each."""

    kind: str
    """A pattern's name, `other` for a line that has only a time, or `file` before each file."""
    number: int
    stamp: str | None
    step: int | None = None
    match: re.Match[str] | None = None
    time_s: float | None = None

    @property
    def text(self) -> str:
        return self.match.string if self.match else ""

    def group(self, name: str) -> str | None:
        """Return what a named group matched, or None if its pattern has no such group."""
        return self.match[name] if self.match and name in self.match.re.groupindex else None

    def since(self, earlier: "Line") -> float:
        """Return the seconds from an earlier line to this one."""
        return (self.time_s or 0) - (earlier.time_s or 0)

    def end_events(self) -> Iterator[Event]:
        """Yield what this line tells, if it is a traceback or Slurm's word of a cancellation."""
        if self.kind == "traceback":
            yield Event("traceback", None)
        elif self.kind == "cancelled":
            yield Event("fact", None, value=("job_id", self.group("job")))
            # Slurm cancels a job step whenever one of its tasks dies, so that alone says nothing.
            reason = (self.group("why") or "").strip()
            if reason or self.group("what") == "JOB":
                yield Event("end", None, value=_ENDING_OF_REASON.get(reason, "stopped"))


class LogFile(NamedTuple):
    """The lines of one file that matter, and the first and last of their times."""

    name: str
    lines: list[Line]
    first_s: float
    last_s: float
    is_torn: bool
    """Whether its last line was cut short, and left out."""


def detect_framework(block: bytes) -> str | None:
    """Name the first framework whose line for a step is in this block."""
    texts = list(_decode([block]))
    for name, preset in PRESETS.items():
        if any(map(preset.step.search, texts)):
            return name
    return None


def search_for_framework(blocks: Iterator[bytes]) -> tuple[str | None, list[bytes]]:
    """Read until a framework is recognised. Also return the blocks that this took."""
    taken: list[bytes] = []
    for block in blocks:
        taken.append(block)
        if framework := detect_framework(block):
            return framework, taken
        if sum(map(len, taken)) > _MOST_SEARCHED_BYTES:
            break
    return None, taken


def read_file(
    stream: Stream,
    blocks: Iterable[bytes],
    progress: str,
    saved: str | None,
    timestamps: TimestampReader,
) -> LogFile | None:
    """Read one file of a log, or return None if it shows no step.

    `progress` is a framework's name, or else a pattern for a step's line. `saved` is a pattern.
    """
    is_megatron = progress == "megatron"
    kinds = _patterns(progress, saved)
    lines = _scan(_decode(blocks), kinds, timestamps, stream.name, keep_others=not is_megatron)
    is_torn = stream.lacks_final_newline and _last_is_torn(lines)
    if is_torn:
        lines = [line for line in lines if line.number != lines[-1].number]
    if progress == "plain":
        lines = [line for line in lines if not _only_mentions_a_step(line)]
    if not any(line.kind in ("step", "initialized") for line in lines):
        return None
    if not is_megatron:
        lines = _on_the_steps_clock(lines, stream.name)
    seconds = timestamps.parse([line.stamp for line in lines], [line.number for line in lines])
    for line, time_s in zip(lines, seconds, strict=True):
        line.time_s = time_s
    times = [time_s for time_s in seconds if time_s is not None]
    if not times:
        raise InputError(f"{stream.name}: no line has a date and a time. Give the whole log.")
    return LogFile(stream.name, lines, times[0], times[-1], is_torn)


def _decode(blocks: Iterable[bytes]) -> Iterator[str]:
    for block in blocks:
        for text in without_colours(block.decode(errors="replace")).split("\n")[:-1]:
            yield text[:_LONGEST_LINE]


def _patterns(progress: str, saved: str | None) -> dict[str, re.Pattern[str]]:
    """Return a pattern for each kind of line."""
    if progress == "megatron":
        kinds = dict(megatron.LINES)
    elif progress in PRESETS:
        kinds = {"step": PRESETS[progress].step, **_HINT_LINES}
    else:
        kinds = {"step": re.compile(progress), **_HINT_LINES}
    if saved:
        kinds["saved"] = re.compile(saved)
    elif progress == "torchtitan":
        kinds["saved"] = torchtitan.SAVED_OR_STAGED
    return kinds | _END_LINES


def _scan(
    texts: Iterable[str],
    kinds: Mapping[str, re.Pattern[str]],
    timestamps: TimestampReader,
    name: str,
    *,
    keep_others: bool,
) -> list[Line]:
    """List the lines that match a pattern. `keep_others` adds any other line that has a time."""
    lines: list[Line] = []
    for number, text in enumerate(texts, 1):
        has_matched = False
        for kind, pattern in kinds.items():
            match = pattern.search(text)
            if not match:
                continue
            has_matched = True
            try:
                step = patterns.step_of(match, _FLAG_OF_KIND.get(kind, kind))
            except InputError as error:
                raise InputError(f"{name}, line {number}: {error}") from None
            if kind in _END_LINES:
                # Slurm's clock may be in another zone than the script's.
                stamp = None
            else:
                stamp = match["time"] if "time" in pattern.groupindex else timestamps.find(text)
            lines.append(Line(kind, number, stamp, step, match))
            if kind == "step" and not keep_others:
                break
        if keep_others and not has_matched and (stamp := timestamps.find(text)):
            lines.append(Line("other", number, stamp))
    return lines


def _last_is_torn(lines: list[Line]) -> bool:
    """Tell whether a last line with no line end has lost digits of its step or of its time."""
    if not lines:
        return False
    number = lines[-1].number
    earlier_steps = (line for line in reversed(lines) if line.kind == "step")
    before = next((line for line in earlier_steps if line.number < number), None)
    if before is None:
        return False
    for line in lines[-3:]:
        if line.number != number:
            continue
        if line.kind == "step" and shape_of(line.stamp or "") != shape_of(before.stamp or ""):
            return True
        if is_cut_short(line.step, before.step):
            return True
    return False


def _only_mentions_a_step(line: Line) -> bool:
    return line.kind == "step" and line.match is not None and plain.only_mentions_a_step(line.match)


def _on_the_steps_clock(lines: list[Line], name: str) -> list[Line]:
    """Drop the times that are written unlike the steps'. Another logger may keep another zone."""
    lines = [line for line in lines if line.kind != "step" or line.step is not None]
    shapes = set()
    for line in lines:
        if line.kind != "step":
            continue
        if not line.stamp:
            raise InputError(
                f"{name}, line {line.number}: has no date and time that checkpace finds: "
                f"{quote(line.text, 100)}. Name them in --progress as (?P<time>...), with "
                "--date-format. If the log has none, pipe it through: ts '%F %T'"
            )
        shapes.add(shape_of(line.stamp))
    for line in lines:
        if line.stamp and line.kind != "saved" and shape_of(line.stamp) not in shapes:
            line.stamp = None
    return [line for line in lines if line.stamp or line.kind != "other"]
