"""One file of a training log: whose wording it has, and its lines on one clock."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from checkpace._core.errors import InputError, quote
from checkpace._runlogs import lines, text_logs
from checkpace._runlogs.frameworks import PRESETS, megatron, plain, torchtitan
from checkpace._runlogs.lines import Line
from checkpace._runlogs.stamps import Stamps, shape
from checkpace._tables.streams import Stream

_SNIFFED_BYTES = 64 * 2**20


class File(NamedTuple):
    name: str
    lines: list[Line]
    first_s: float
    last_s: float
    is_torn: bool


def sniff(blocks: Iterator[bytes]) -> tuple[str | None, list[bytes]]:
    """The preset that fits, and the blocks that it took to tell."""
    head: list[bytes] = []
    for block in blocks:
        head.append(block)
        if preset := lines.preset_of(block):
            return preset, head
        if sum(map(len, head)) > _SNIFFED_BYTES:
            break
    return None, head


def read(
    stream: Stream, text: Iterator[str], preset: str, saved: str | None, stamps: Stamps
) -> File | None:
    kinds = _patterns(preset, saved)
    found = lines.scan(text, kinds, stamps, stream.name, others=preset != "megatron")
    is_torn = stream.ends_open and _drop_if_cut(found)
    if preset == "plain":
        found = [each for each in found if not _only_about_a_step(each)]
    if not any(each.kind in ("step", "initialized") for each in found):
        return None
    if preset != "megatron":
        found = _on_one_clock(found, stream.name)
    seconds = stamps.seconds([each.stamp for each in found], [each.number for each in found])
    for line, time_s in zip(found, seconds, strict=True):
        line.time_s = time_s
    if not (times := [each for each in seconds if each is not None]):
        raise InputError(f"{stream.name}: no line has a date and a time. Give the whole log.")
    return File(stream.name, found, times[0], times[-1], is_torn)


def _patterns(preset: str, saved: str | None) -> dict[str, re.Pattern[str]]:
    """Return a pattern for each kind of line. `preset` is a name, or a pattern for a step."""
    if preset == "megatron":
        kinds = dict(megatron.LINES)
    elif preset in PRESETS:
        kinds = {"step": PRESETS[preset].step, **text_logs.HINTS}
    else:
        kinds = {"step": re.compile(preset), **text_logs.HINTS}
    if saved:
        kinds["saved"] = re.compile(saved)
    elif preset == "torchtitan":
        kinds["saved"] = torchtitan.SAVED_OR_STAGED
    return kinds


def _drop_if_cut(found: list[Line]) -> bool:
    """A last line with no line end may be whole, unless its step or its time is missing digits."""
    steps = [each for each in found if each.kind == "step"]
    for at in range(len(found) - 1, max(len(found) - 4, 0), -1):
        line = found[at]
        before = next((each for each in steps[:-3:-1] if each.number < line.number), None)
        if not before or line.number != found[-1].number:
            break
        lacks_time = line.kind == "step" and shape(line.stamp or "") != shape(before.stamp or "")
        if lacks_time or (line.match and lines.is_cut(line.step, before.step)):
            found[:] = [each for each in found if each.number != line.number]
            return True
    return False


def _only_about_a_step(line: Line) -> bool:
    return line.kind == "step" and line.match is not None and plain.only_mentions_a_step(line.match)


def _on_one_clock(found: list[Line], name: str) -> list[Line]:
    found = [each for each in found if each.kind != "step" or each.step is not None]
    shapes = set()
    for line in (each for each in found if each.kind == "step"):
        if not line.stamp:
            raise InputError(
                f"{name}, line {line.number}: has no date and time that checkpace finds: "
                f"{quote(line.text, 100)}. Name them in --progress as (?P<time>...), with "
                "--date-format. If the log has none, pipe it through: ts '%F %T'"
            )
        shapes.add(shape(line.stamp))
    for line in found:
        if line.stamp and line.kind != "saved" and shape(line.stamp) not in shapes:
            line.stamp = None
    return [each for each in found if each.stamp or each.kind != "other"]
