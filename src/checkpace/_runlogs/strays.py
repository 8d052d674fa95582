"""Lines that look like a step of training, and are not."""

from collections import defaultdict
from collections.abc import Sequence

from checkpace._core.findings import Finding
from checkpace._core.wording import counted
from checkpace._runlogs.lines import Line

RELAUNCH_SIGNS = ("resuming", "cancelled", "file")


def find(lines: Sequence[Line], echo_s: float) -> set[int]:
    """Where a validation counts its own steps, or gives the last one again. Each would otherwise
    be a relaunch, and one from a low step makes all the work before it rework."""
    strays: set[int] = set()
    known: set[int] = set()
    echoes = defaultdict(list)
    kept: list[tuple[int, int]] = []
    """Places and steps, since the last sign of a relaunch."""
    turn = None
    """How many of those came before the step went back."""
    for at, line in enumerate(lines):
        if line.kind in RELAUNCH_SIGNS:
            kept, turn = [], None
        if line.kind != "step" or (step := line.step) is None:
            continue
        if turn is not None and _leaps_back(kept, turn, step):
            strays.update(place for place, _ in kept[turn:])
            known.update(each for _, each in kept[turn:])
            del kept[turn:]
            turn = None
        if kept and step == kept[-1][1]:
            if line.since(lines[kept[-1][0]]) <= echo_s:
                echoes[kept[-1][0]].append(at)
                continue
            if _only_repeats(lines, kept):
                strays.add(at)
                continue
        if len(kept) > 1 and step < kept[-1][1]:
            if step in known:
                strays.add(at)
                continue
            if turn is None or kept[-1][1] >= kept[turn - 1][1] or step < kept[turn][1]:
                turn = len(kept)
        kept.append((at, step))
    return strays.union(*(echoes[at] for at in strays))


def _leaps_back(kept: Sequence[tuple[int, int]], turn: int, step: int) -> bool:
    """Rework passes through every step on its way to where the run was."""
    reached = kept[turn - 1][1]
    stride = reached - kept[turn - 2][1]
    return reached < step <= reached + 2 * stride and step - kept[-1][1] > 2 * stride


def _only_repeats(lines: Sequence[Line], kept: Sequence[tuple[int, int]]) -> bool:
    """A relaunch that repeats just one line has resumed from a save just before it."""
    if len(kept) < 3 or not kept[-3][1] < kept[-2][1] < kept[-1][1]:
        return False
    return all(lines[at].kind != "saved" for at in range(kept[-2][0], kept[-1][0]))


def finding(lines: Sequence[Line], strays: set[int]) -> Finding:
    return Finding(
        code="steps_left_out",
        message=f"{counted(len(strays), 'line')} gave a step out of turn, as a validation does, "
        f"and went uncounted. The first is line {lines[min(strays)].number:,} of its file. To be "
        "sure, give a --progress that matches training alone.",
    )
