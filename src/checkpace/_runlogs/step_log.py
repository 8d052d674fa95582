"""Turn any timestamped log into events, from its lines for steps and its lines for saves."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from checkpace._core.findings import Finding
from checkpace._core.wording import counted
from checkpace._runlogs.events import Event
from checkpace._runlogs.frameworks import torchtitan
from checkpace._runlogs.lines import Line

_RELAUNCH_KINDS = ("resuming", "cancelled", "file")
_STEPS_REMEMBERED = 3

# These tell from a save's line whether it has begun or ended.
_BEGUN = re.compile(r"(?i)\b(?:schedul|start|queu|stag|launch|submit|initiat|dispatch)\w*|saving")
_DONE = re.compile(r"(?i)\b(?:finish|complete|durable|finaliz|commit|success|done)")
_WRITTEN = re.compile(r"(?i)\b(?:saved|wrote|written|took)\b")
_STAGED = re.compile(r"(?i)\bstag(?:ed|ing)(?: |$)")
_ASYNCHRONOUS = re.compile(r"(?i)async|background")


class _StepLine(NamedTuple):
    position: int
    step: int


def drop_false_steps(lines: list[Line], resolution_s: float) -> tuple[list[Line], list[Finding]]:
    """Leave out the lines that look like a step of training and are not, with a finding."""
    false = _find_false_steps(lines, _duplicate_window_s(_usual_spacing_s(lines), resolution_s))
    if not false:
        return lines, []
    finding = Finding(
        code="steps_left_out",
        message=f"{counted(len(false), 'line')} gave a step out of turn, as a validation does, "
        f"and went uncounted. The first is line {lines[min(false)].number:,} of its file. To be "
        "sure, give a --progress that matches training alone.",
    )
    return [line for position, line in enumerate(lines) if position not in false], [finding]


def to_events(lines: Sequence[Line], resolution_s: float) -> Iterator[Event]:
    """Yield a log's events. A relaunch shows as a step that goes back, or a line about resuming."""
    spacing_s = _usual_spacing_s(lines)
    duplicate_s = _duplicate_window_s(spacing_s, resolution_s)
    _mark_background_saves(lines)
    recent: deque[Line] = deque(maxlen=_STEPS_REMEMBERED)
    between: list[Line] = []
    for line in lines:
        if line.kind != "step":
            between.append(line)
            continue
        if any(seen.step == line.step and line.since(seen) <= duplicate_s for seen in recent):
            continue
        last = recent[-1] if recent else None
        if last is None or _is_relaunch(last, between, line, spacing_s):
            split = _end_of_attempt(last, between, line) if last else 0
            yield from _events_between_steps(between[:split])
            opening = between[split:]
            times = [other.time_s for other in opening if other.time_s is not None]
            yield Event("launch", times[0] if times else None)
            between = [other for other in opening if other.kind == "saved"]
            recent.clear()
        yield from _events_between_steps(between)
        yield Event("step", line.time_s, line.step)
        recent.append(line)
        between = []
    yield from _events_between_steps(between)


def _usual_spacing_s(lines: Sequence[Line]) -> float:
    """Return the median time from one step's line to the next."""
    steps = [line for line in lines if line.kind == "step"]
    gaps = [b.since(a) for a, b in pairwise(steps) if (b.step or 0) > (a.step or 0)]
    return median(gaps or [0])


def _duplicate_window_s(spacing_s: float, resolution_s: float) -> float:
    """Return the time within which a repeat of a step's line is taken for another rank's."""
    return max(spacing_s / 2, resolution_s)


def _find_false_steps(lines: Sequence[Line], duplicate_s: float) -> set[int]:
    """Find the positions where a validation counts its own steps, or gives the last step again.

    Each would otherwise be taken for a relaunch, and a relaunch from a low step would make rework
    of all the training before it.
    """
    false_positions: set[int] = set()
    validation_steps: set[int] = set()
    duplicates = defaultdict(list)
    # These are the steps taken for real since the last sign of a relaunch. If the count has gone
    # back, `went_back` is the index in this list at which it did.
    kept: list[_StepLine] = []
    went_back: int | None = None
    for position, line in enumerate(lines):
        if line.kind in _RELAUNCH_KINDS:
            kept, went_back = [], None
        if line.kind != "step" or (step := line.step) is None:
            continue
        if went_back is not None and _jumps_to_where_it_was(kept, went_back, step):
            false_positions.update(false.position for false in kept[went_back:])
            validation_steps.update(false.step for false in kept[went_back:])
            del kept[went_back:]
            went_back = None
        if kept and step == kept[-1].step:
            if line.since(lines[kept[-1].position]) <= duplicate_s:
                duplicates[kept[-1].position].append(position)
                continue
            if _cannot_have_resumed_here(lines, kept):
                false_positions.add(position)
                continue
        if len(kept) > 1 and step < kept[-1].step:
            if step in validation_steps:
                false_positions.add(position)
                continue
            if (
                went_back is None
                or kept[-1].step >= kept[went_back - 1].step
                or step < kept[went_back].step
            ):
                went_back = len(kept)
        kept.append(_StepLine(position, step))
    return false_positions.union(*(duplicates[position] for position in false_positions))


def _jumps_to_where_it_was(kept: Sequence[_StepLine], went_back: int, step: int) -> bool:
    """Tell whether the count skips ahead to where it left off. Rework passes every step."""
    reached = kept[went_back - 1].step
    stride = reached - kept[went_back - 2].step
    return reached < step <= reached + 2 * stride and step - kept[-1].step > 2 * stride


def _cannot_have_resumed_here(lines: Sequence[Line], kept: Sequence[_StepLine]) -> bool:
    """Tell whether the last step had no save just before it, which a relaunch there would need."""
    if len(kept) < 3 or not kept[-3].step < kept[-2].step < kept[-1].step:
        return False
    return all(lines[at].kind != "saved" for at in range(kept[-2].position, kept[-1].position))


def _mark_background_saves(lines: Sequence[Line]) -> None:
    """Give the kind `sent` to each line after which a save went on in the background.

    That shows when training goes on, and then a save ends that names no step. The exception is
    torchtitan's last save, which is never in the background.
    """
    candidate, last_step, has_trained = None, None, False
    for line in lines:
        if line.kind == "step":
            if last_step and (line.step or 0) < (last_step.step or 0):
                candidate = None
            last_step, has_trained = line, True
        elif line.kind in _RELAUNCH_KINDS:
            candidate = last_step = None
        elif line.kind == "background" and last_step and not _DONE.search(line.text):
            candidate, has_trained = line, False
        elif line.kind == "saved":
            if last_step and torchtitan.is_last_save(line.text):
                line.step = line.step or last_step.step
            if candidate and has_trained and line.step is None:
                candidate.kind = "sent"
            candidate = None


def _is_relaunch(last: Line, between: Sequence[Line], line: Line, spacing_s: float) -> bool:
    """Tell whether a new attempt began between two steps' lines."""
    if (line.step or 0) <= (last.step or 0):
        return True
    has_sign = any(other.kind in _RELAUNCH_KINDS for other in between)
    return has_sign and line.since(last) > 1.5 * spacing_s


def _end_of_attempt(last: Line, between: Sequence[Line], first: Line) -> int:
    """Count the lines between two attempts' steps that belong to the earlier attempt.

    They are those before the longest silence, within the bounds that their kinds set.
    """
    kinds = [line.kind for line in between]
    if "file" in kinds:
        return kinds.index("file")
    most = kinds.index("resuming") if "resuming" in kinds else len(kinds)
    least = 0
    for count, kind in enumerate(kinds[:most], 1):
        if kind not in ("other", "background"):
            least = count
    # Each line is paired with the number of lines of `between` that come before it.
    numbered = enumerate([last, *between, first], -1)
    timed = [(count, line) for count, line in numbered if line.time_s is not None]
    silences = [
        (after.since(before), count)
        for (_, before), (count, after) in pairwise(timed)
        if least <= count <= most
    ]
    return max(silences)[1] if silences else most


def _events_between_steps(lines: Iterable[Line]) -> Iterator[Event]:
    saving = None
    for line in lines:
        if line.kind == "saving" and line.time_s is not None:
            saving = saving or line
        elif line.kind == "sent":
            yield Event("resumed", line.time_s)
        elif line.kind == "finished":
            yield Event("end", line.time_s, value="finished")
        elif line.kind == "saved":
            yield from _save_events(line, saving)
        else:
            yield from line.end_events()


def _save_events(line: Line, saving: Line | None) -> Iterator[Event]:
    """Read a line that `--saved` matches. `saving` is the line that announced the save, if any."""
    text, time_s = line.text, line.time_s
    is_done, has_begun = _DONE.search(text), _BEGUN.search(text)
    is_sent = (_ASYNCHRONOUS.search(text) and has_begun) or "background" in text
    if _STAGED.search(text) or (is_sent and not is_done):
        yield Event("resumed", time_s, line.step)
    elif is_done or _WRITTEN.search(text) or (line.step is not None and not has_begun):
        yield Event("saved", time_s, line.step)
    else:
        # The line may be printed as the save begins, so its time says nothing of the end.
        yield Event("saved", None, line.step)
        return
    if saving and saving.number != line.number and time_s is not None:
        yield Event("blocked", None, value=max(line.since(saving), 0))
