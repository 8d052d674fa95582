"""Give each second of a run to one part, so that the parts add up to the whole."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import get_args

import numpy as np

from checkpace._core.documents.review import Loss
from checkpace._core.findings import Finding
from checkpace._core.wording import counted, format_duration, format_timestamp
from checkpace._runlogs import windows
from checkpace._runlogs.repair import JITTER_S, clock_finding
from checkpace._runlogs.timeline import Floats, RunAttempt, Timeline

LOSSES: tuple[Loss, ...] = get_args(Loss)
_PAUSE_SHARE, _PAUSE_STEPS = 0.5, 4
"""A window holds a pause if it outlasts its steps by both."""
_PACE_NOISE = 1.05


@dataclass
class Spent:
    """One attempt's seconds, with the wait before it."""

    attempt: RunAttempt
    kept: float
    """The last of its steps that the run still builds on."""
    start_s: float
    productive_s: float = 0
    losses_s: dict[Loss, float] = field(default_factory=lambda: dict.fromkeys(LOSSES, 0.0))
    wait_s: float = 0
    queue_s: float = 0
    unsaved_s: float = 0
    """Its work since its last durable save."""
    unseen_s: float = 0
    """The part of that which follows its last known step."""
    intervals_s: Floats = field(default_factory=lambda: np.empty(0))

    @property
    def wall_s(self) -> float:
        return self.productive_s + sum(self.losses_s.values())


def account(timeline: Timeline) -> tuple[list[Spent], list[Finding]]:
    attempts = timeline.attempts
    spent: list[Spent] = []
    stepped: list[RunAttempt] = []
    overlaps: list[RunAttempt] = []
    for attempt, kept in zip(attempts, _kept_steps(attempts), strict=True):
        free_s = spent[-1].attempt.raw_end_s + spent[-1].attempt.held_s if spent else -math.inf
        one = _spend(attempt, kept, free_s, timeline.resolution_s)
        if spent and (gap_s := one.start_s - free_s) >= 0:
            one.wait_s = gap_s
            one.losses_s["unaccounted" if attempt.after_missing else "downtime"] += gap_s
            one.queue_s = gap_s * (attempt.queued and not attempt.after_missing)
        elif spent:
            counted_once = _overlap(spent[-1], one, -gap_s)
            if -gap_s > JITTER_S + timeline.resolution_s:
                (overlaps if counted_once else stepped).append(attempt)
        spent.append(one)
    findings = list(_discarded(spent))
    if stepped and all(each.code != "clock_stepped_back" for each in timeline.findings):
        findings.append(clock_finding(stepped[0].start_s, len(stepped)))
    if overlaps:
        findings.append(
            Finding(
                code="attempts_overlap",
                message=f"{counted(len(overlaps), 'attempt')} began before the last had ended, the "
                f"first at {format_timestamp(overlaps[0].start_s)}. That time counts once. Either "
                "the old job outlived its relaunch, or a clock stepped back: check both.",
            )
        )
    return spent, findings


def _kept_steps(attempts: list[RunAttempt]) -> list[float]:
    """Work lasts up to the earliest step from which any later attempt trained on."""
    kept, bound, followed = [], math.inf, False
    for attempt in reversed(attempts):
        own = bound
        if not followed and attempt.cause:
            own = min(own, _durable_step(attempt))
        kept.append(own)
        if len(attempt.steps):
            bound, followed = min(bound, attempt.restored or 0), True
        followed &= attempt.recorded and not attempt.after_missing
    return kept[::-1]


def _durable_step(attempt: RunAttempt) -> float:
    return save.step if (save := attempt.durable) else attempt.restored or 0


def _spend(attempt: RunAttempt, kept: float, free_s: float, resolution_s: float) -> Spent:
    spent = Spent(attempt, kept, attempt.start_s)
    losses, times = spent.losses_s, attempt.times
    if not len(times):
        losses["restore" if attempt.recorded else "unaccounted"] = attempt.end_s - attempt.start_s
        losses["downtime"] = attempt.held_s
        return spent
    spent.start_s, opening_s = _opening(attempt, free_s, resolution_s)
    losses["restore"] = max(float(times[0]) - opening_s - spent.start_s, 0)

    moments = np.append(times, attempt.end_s)
    blocked, slowed = windows.save_time(attempt, moments)
    losses["save_blocked"], losses["save_slowdown"] = float(blocked[-1]), float(slowed[-1])
    lengths = np.maximum(np.diff(moments - blocked - slowed), 0)
    tail_s, lengths = float(lengths[-1]), lengths[:-1]
    pauses = _pauses(attempt, lengths, resolution_s)
    # A job that crashes has often hung first, and that is the time to detect it.
    hung_s = float(pauses[-1:].sum()) * (attempt.ended == "crash")
    losses["unaccounted"], losses["downtime"] = float(pauses.sum()) - hung_s, hung_s

    work = np.concatenate([(0, opening_s), lengths - pauses]).cumsum()
    steps = np.append(attempt.restored or 0, attempt.steps)
    spent.unseen_s, idle_s = _ending(attempt, tail_s)
    losses["downtime" if attempt.cause else "unaccounted"] += idle_s
    worked_s = float(work[-1]) + spent.unseen_s
    kept_s, saved_s = np.interp([min(kept, steps[-1]), _durable_step(attempt)], steps, work, left=0)
    spent.productive_s = worked_s if kept == math.inf else float(kept_s)
    losses["rework"] = worked_s - spent.productive_s
    spent.unsaved_s = worked_s - float(saved_s)
    timed = [each.step for each in attempt.saves if not windows.is_final(attempt, each)]
    # From the start only if there is nothing better, as a resumed run's first may be short.
    spent.intervals_s = np.diff(np.interp([steps[0]] * (len(timed) == 1) + timed, steps, work))
    return spent


def _opening(attempt: RunAttempt, free_s: float, resolution_s: float) -> tuple[float, float]:
    """When it started, and how long it had trained by its first mark."""
    first_s, start_s = float(attempt.times[0]), attempt.start_s
    steps = float(attempt.steps[0]) - (attempt.restored or 0)
    expected_s = steps * attempt.step_s
    if not attempt.launch_seen and attempt.ready_s is None:
        start_s = min(start_s, max(first_s - expected_s, free_s))
    room_s = first_s - min(max(attempt.ready_s or start_s, start_s), first_s)
    unknown = steps and not attempt.step_s and attempt.ready_s is not None
    # Beyond noise, what the first steps take extra is compilation and warm-up: the restore's.
    fits = steps and room_s <= _PACE_NOISE * expected_s + resolution_s
    return start_s, room_s if unknown or fits else expected_s


def _pauses(attempt: RunAttempt, lengths: Floats, resolution_s: float) -> Floats:
    steps = np.diff(attempt.steps)
    pace_s = windows.local_pace(lengths, steps, attempt.step_s)
    expected = steps * pace_s
    excess = lengths - expected
    allowed = np.maximum(_PAUSE_SHARE * expected, _PAUSE_STEPS * pace_s) + 2 * resolution_s
    pauses = np.where((steps == 0) | ((excess > allowed) & (expected > 0)), excess, 0)
    holes = np.array(attempt.holes, int) - 1
    pauses[holes] = lengths[holes]
    return pauses


def _ending(attempt: RunAttempt, tail_s: float) -> tuple[float, float]:
    """The time after its last mark: that in which it trained on unseen, and the rest."""
    left = attempt.noticed or (attempt.saves and windows.is_final(attempt, attempt.saves[-1]))
    if attempt.ended == "finished" and attempt.quiet_s < math.inf:
        left = True
    most_s = 0 if left else attempt.quiet_s + attempt.step_s
    # Only an attempt that was cut off can have trained on in the scheduler's time.
    open_s = tail_s + attempt.held_s * (attempt.ended != "crash" and not attempt.said_end)
    unseen_s = min(open_s, most_s)
    return unseen_s, tail_s + attempt.held_s - unseen_s


def _overlap(before: Spent, after: Spent, overlap_s: float) -> bool:
    """Take it from time that was lost anyway. If there is too little, a clock stepped back."""
    pools: list[tuple[Spent, Loss]] = [(before, "downtime"), (before, "rework"), (after, "restore")]
    waited_s = before.wait_s * (not before.attempt.after_missing)
    room = [each.losses_s[loss] for each, loss in pools]
    room[0] -= waited_s
    if overlap_s > sum(room):
        return False
    for (each, loss), most_s in zip(pools, room, strict=True):
        each.losses_s[loss] -= (taken_s := min(overlap_s, max(most_s, 0)))
        overlap_s -= taken_s
    return True


def _discarded(spent: list[Spent]) -> Iterator[Finding]:
    passed = [e for e in spent if e.attempt.durable and e.kept + 1 < _durable_step(e.attempt)]
    if passed:
        lost_s = sum(each.losses_s["rework"] - each.unsaved_s for each in passed)
        yield Finding(
            code="went_back",
            message=f"A later attempt began before the newest checkpoint of "
            f"{counted(len(passed), 'attempt')}, which adds {format_duration(max(lost_s, 0))} to "
            "the rework. A checkpoint did not load, someone rolled back, or these are several "
            "runs. Check with: checkpace checkpoints --verify",
        )
