"""Make one story of attempts whose record has gaps, or whose clock stepped back."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from checkpace._core.errors import InputError
from checkpace._core.findings import Finding
from checkpace._core.vocabulary import MINUTE
from checkpace._core.wording import counted, format_duration, format_timestamp
from checkpace._runlogs import windows
from checkpace._runlogs.timeline import RunAttempt, Timeline

JITTER_S = 1.0
"""Threads and machines can disagree about the time by this much, with no clock stepping back."""
_LEAST_SILENCE_S = 5 * MINUTE
_LATEST_S = 1e11
_MOST_STEPS = 1e18


def mend(timeline: Timeline) -> Timeline:
    _check_range(timeline)
    attempts = timeline.attempts = list(_in_causal_order(timeline.attempts))
    stepped = [each for each in attempts if _steady_clock(each, timeline.resolution_s)]
    if stepped:
        timeline.findings.append(clock_finding(stepped[0].start_s, len(stepped)))
    _find_paces(attempts)
    if timeline.source != "ledger":
        for attempt in attempts:
            clean = any(each.added_s is not None for each in attempt.saves)
            clean |= len(attempt.times) > 2 * len(attempt.saves) + 1
            windows.estimate_costs(attempt, attempt.step_s if clean else 0)
        _infer_durability(attempts)
    _find_restored_steps(attempts)
    timeline.findings += _check_continuity(timeline)
    _settle_the_last(timeline)
    return timeline


def clock_finding(time_s: float, count: int) -> Finding:
    return Finding(
        code="clock_stepped_back",
        message=f"The clock stepped back in or before {counted(count, 'attempt')}, the first from "
        f"{format_timestamp(time_s)}. Across each such step, training is timed by its steps, and a "
        "wait counts as no time. Keep the nodes' clocks in step, and log in UTC.",
    )


def _check_range(timeline: Timeline) -> None:
    for number, attempt in enumerate(timeline.attempts, 1):
        times = np.append(attempt.times, (attempt.start_s, attempt.end_s, attempt.ready_s or 0))
        steps = max(np.abs(attempt.steps).max(initial=0), abs(attempt.restored or 0))
        if times.min() < -_LEAST_SILENCE_S or times.max() > _LATEST_S or steps > _MOST_STEPS:
            raise InputError(
                f"{timeline.name}: attempt {number} has a time or a step that cannot be true. "
                "Remove that line."
            )


def _in_causal_order(attempts: list[RunAttempt]) -> Iterator[RunAttempt]:
    """By time, except that an attempt follows the one that wrote the checkpoint it restored."""
    unwritten = {save.step for each in attempts for save in each.saves}
    waiting: defaultdict[float, list[RunAttempt]] = defaultdict(list)
    for attempt in attempts:
        own = {save.step for save in attempt.saves}
        if attempt.restored and attempt.restored in unwritten and attempt.restored not in own:
            waiting[attempt.restored].append(attempt)
            continue
        ready = [attempt]
        for each in ready:
            yield each
            for save in each.saves:
                unwritten.discard(save.step)
                ready += waiting.pop(save.step, ())
    yield from (each for rest in waiting.values() for each in rest)


def _steady_clock(attempt: RunAttempt, resolution_s: float) -> bool:
    """Whether it had stepped back."""
    times = np.concatenate([(attempt.start_s,), attempt.times, (attempt.end_s,)])
    lengths = np.diff(times)
    if lengths.min() >= 0:
        return False
    stepped = lengths < -JITTER_S - resolution_s
    if stepped.any():
        steps = np.concatenate([(0,), np.diff(attempt.steps), (0,)])[: len(lengths)]
        sound = (lengths > 0) & (steps > 0)
        pace_s = np.median(lengths[sound] / steps[sound]) if sound.any() else 0
        times[1:] += np.where(stepped, steps * pace_s - lengths, 0).cumsum()
    times = np.maximum.accumulate(times)
    attempt.clock_lost_s = float(times[-1]) - attempt.end_s
    attempt.times, attempt.end_s = times[1:-1], float(times[-1])
    return bool(stepped.any())


def _find_paces(attempts: list[RunAttempt]) -> None:
    """An attempt too short to show its own takes its neighbour's."""
    for attempt in attempts:
        attempt.step_s = windows.usual_pace(attempt)
    for order in (attempts, attempts[::-1]):
        for before, attempt in pairwise(order):
            attempt.step_s = attempt.step_s or before.step_s
            attempt.stride = attempt.stride or before.stride


def _infer_durability(attempts: list[RunAttempt]) -> None:
    """For a log that never tells of an asynchronous save's end."""
    if not any(s.asynchronous and s.is_durable for each in attempts for s in each.saves):
        for save in (save for each in attempts for save in each.saves[:-1]):
            save.superseded = save.asynchronous


def _find_restored_steps(attempts: list[RunAttempt]) -> None:
    """Where none is stated: a saved step that the first logged one can follow."""
    saved: list[float] = []
    durable = 0.0
    for attempt in attempts:
        if len(attempt.steps):
            first = float(attempt.steps[0])
            if attempt.restored is None:
                earliest = max(first - attempt.stride, 0) if attempt.stride else min(durable, first)
                near = saved[: bisect_right(saved, first - (attempt.stride > 0))][-1:]
                attempt.restored = max([earliest, *near])
            attempt.restored = min(attempt.restored, first)
            del saved[bisect_right(saved, attempt.restored) :]
        kept = [each.step for each in attempt.saves if each.is_durable]
        saved += kept
        durable = kept[-1] if kept else durable


def _check_continuity(timeline: Timeline) -> Iterator[Finding]:
    attempts = timeline.attempts
    first = attempts[0]
    known = {0, first.restored or 0}
    # A ledger notes each save before it begins, and a log may not.
    strict = timeline.source == "ledger" and any(each.saves for each in attempts)
    reached, reacher = first.last_step or 0, first
    for before, attempt in pairwise(attempts):
        known.update(each.step for each in before.saves)
        step = attempt.restored or 0
        if strict:
            attempt.after_missing = known.isdisjoint((step - 1, step, step + 1))
        elif step > reached + 1 and step not in known:
            attempt.after_missing = not _ran_on(reacher, step, attempt.start_s)
        counts = (before.restart_count, attempt.restart_count)
        if before.job_id == attempt.job_id and counts[0] is not None and counts[1] is not None:
            attempt.after_missing |= counts[1] > counts[0] + 1
        known.add(step)
        if len(attempt.steps):
            reached, reacher = attempt.last_step or 0, attempt
    if (first.restored or 0) > first.stride and timeline.has_steps:
        yield Finding(
            code="starts_midway",
            message=f"The first attempt here resumes from step {first.restored:,.0f}. What led up "
            "to that is in no total. To cover the whole run, give its earlier records too.",
        )


def missing_finding(attempts: list[RunAttempt]) -> Iterator[Finding]:
    gaps = [(a.raw_end_s, b.start_s) for a, b in pairwise(attempts) if b.after_missing]
    gaps += [(each.start_s, each.end_s) for each in attempts if not each.recorded]
    if gaps:
        time_s = sum(max(until_s - from_s, 0) for from_s, until_s in gaps)
        yield Finding(
            code="attempt_missing",
            message=f"An attempt, or the end of one, left no record in {counted(len(gaps), 'gap')}"
            f", the first from {format_timestamp(min(gaps)[0])}. That {format_duration(time_s)} is "
            "unaccounted, so the goodput is a lower bound, and only the scheduler's log can count "
            "its interruptions. Give every attempt's record.",
        )


def _ran_on(attempt: RunAttempt, step: float, until_s: float) -> bool:
    """Whether it can have reached this step after its last line. If so, that is added to it."""
    if not len(attempt.steps):
        return False
    steps = step - attempt.steps[-1]
    needed_s = steps * attempt.step_s
    reached_s = float(attempt.times[-1] + needed_s)
    unseen = steps <= attempt.stride or 0 < needed_s <= attempt.quiet_s + attempt.step_s
    if unseen:
        reached_s = max(min(reached_s, until_s), float(attempt.times[-1]))
        attempt.times = np.append(attempt.times, reached_s)
        attempt.steps = np.append(attempt.steps, step)
        attempt.end_s = max(attempt.end_s, reached_s)
    return bool(unseen)


def _settle_the_last(timeline: Timeline) -> None:
    """A ledger that falls silent was killed. A log may only have been copied while it ran."""
    last = timeline.attempts[-1]
    if last.ended != ("silent" if timeline.source == "ledger" else "running"):
        return
    recent = timeline.attempts[-20:]
    spacing_s = last.quiet_s if last.quiet_s < np.inf else np.diff(last.times).max(initial=0)
    waits_s = [spacing_s, last.step_s]
    waits_s += [each.times[0] - each.start_s for each in recent if len(each.times)]
    waits_s += [save.durable_s or 0 for each in recent for save in each.saves[-5:]]
    is_live = timeline.now_s - last.raw_end_s < max(_LEAST_SILENCE_S, 3 * max(waits_s))
    last.ended = "running" if is_live else "silent" if timeline.source == "ledger" else "stopped"
