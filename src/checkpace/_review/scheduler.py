"""Join a run with its scheduler's log, which knows the causes and the time in the queue."""

from collections import defaultdict
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from checkpace._core.documents.logs import LogInputs
from checkpace._core.endings import AttemptEnd, Ending
from checkpace._core.errors import InputError
from checkpace._core.findings import Finding
from checkpace._core.vocabulary import DAY, HOUR, MINUTE, Progress
from checkpace._core.wording import counted, listing
from checkpace._runlogs.timeline import RunAttempt, Timeline
from checkpace._schedulers.read import read_history

_SLACK_S = 2.0
"""The two clocks may differ by this much, apart from their time zones."""
_LONGEST_START_UP_S = 30 * MINUTE
_FARTHEST_ZONE_S = 14 * HOUR
_ZONES = sorted(np.arange(-_FARTHEST_ZONE_S, _FARTHEST_ZONE_S + 1, 15 * MINUTE).tolist(), key=abs)
_ATTEMPTS_TO_FIND_ZONE = 20
_LONGEST_WAIT_S = 14 * DAY
"""A row this far before the run's first attempt, or after its last, is not taken as the run's."""
_ENDINGS: dict[int, Ending] = {
    AttemptEnd.HARDWARE: "hardware",
    AttemptEnd.PREEMPTION: "preemption",
    AttemptEnd.CRASH: "crash",
    AttemptEnd.RUNNING: "running",
}


class _Match(NamedTuple):
    """Says in which allocation an attempt ran, if the scheduler's clock is `zone_s` ahead."""

    row: int
    zone_s: float
    misfit_s: float


class _Allocations:
    """Holds the rows of the scheduler's log, in order of their start."""

    def __init__(self, frame: pl.DataFrame, ids_by_hash: dict[int, str]) -> None:
        frame = frame.drop_nulls(["start", "end"]).sort("start")
        self.start, self.end = frame["start"].to_numpy(), frame["end"].to_numpy()
        self.gpus = frame["gpus"].fill_null(0).to_numpy()
        self._ended = frame["ended"].to_numpy()
        self.ids = [ids_by_hash[job] for job in frame["job"]] if ids_by_hash else []
        rows_by_id = defaultdict(list)
        for row, job_id in enumerate(self.ids):
            rows_by_id[job_id].append(row)
        self._rows_by_id = {job_id: np.array(rows) for job_id, rows in rows_by_id.items()}

    def ending(self, row: int) -> Ending:
        return _ENDINGS.get(int(self._ended[row]), "stopped")

    def match(self, attempt: RunAttempt, zone_s: float) -> _Match | None:
        """Find the allocation in which an attempt started: by its job's id, or else by time."""
        start_s, end_s = attempt.start_s + zone_s, attempt.raw_end_s + zone_s
        if self.ids:
            rows = self._rows_by_id.get(attempt.job_id or "", np.empty(0, int))
        else:
            bounds = self.start.searchsorted([start_s - _LONGEST_START_UP_S, start_s + _SLACK_S])
            rows = np.arange(*bounds)
        rows = rows[(self.start[rows] <= start_s + _SLACK_S) & (start_s < self.end[rows] + 1)]
        if not self.ids:
            outlasts_s = self.end[rows] - end_s
            rows = rows[(outlasts_s > -MINUTE) & (outlasts_s < HOUR + min(attempt.quiet_s, DAY))]
        if not len(rows):
            return None
        misfit = abs(start_s - self.start[rows]) + abs(self.end[rows] - end_s)
        return _Match(int(rows[misfit.argmin()]), zone_s, float(misfit.min()))

    def overlap_near(self, from_s: float, until_s: float) -> bool:
        """Tell whether any two allocations overlap in this period, in whichever time zone."""
        near = (self.end > from_s - _FARTHEST_ZONE_S) & (self.start < until_s + _FARTHEST_ZONE_S)
        latest_end = np.maximum.accumulate(self.end[near])
        return bool((self.start[near][1:] < latest_end[:-1] - MINUTE).any())


def join(timeline: Timeline, inputs: LogInputs, progress: Progress | None) -> None:
    """Correct the timeline's attempts by the scheduler's log, and add those that it lacks."""
    attempts = timeline.attempts
    allocations = _read_allocations(timeline, inputs, progress)
    matches, zone_s = _match_attempts(attempts, allocations, listing(inputs.logs))
    # Several attempts share a row where torchrun restarted them within one allocation.
    rows = [match.row if match else None for match in matches]
    for index, (attempt, match) in enumerate(zip(attempts, matches, strict=True)):
        if match:
            attempt.queued = index == 0 or rows[index - 1] != match.row
            is_last = index == len(rows) - 1 or rows[index + 1] != match.row
            _correct_attempt(attempt, allocations, match, is_last_in_allocation=is_last)
    if unmatched := matches.count(None):
        timeline.findings.append(
            Finding(
                code="not_in_scheduler_log",
                message=f"{unmatched:,} of {counted(len(attempts), 'attempt')} match no row of the "
                "scheduler's log, so their causes and queue times are the run's own guesses. "
                "Export the whole period, with sacct -D.",
            )
        )
    _add_unrecorded(timeline, allocations, {match.row for match in matches if match}, zone_s)
    if not attempts[-1].cause and timeline.attempts[-1] is attempts[-1]:
        # What the job did after training is not the run's.
        attempts[-1].held_s = 0
    for attempt, later in pairwise(timeline.attempts):
        attempt.held_s = min(attempt.held_s, max(later.start_s - attempt.raw_end_s, 0))


def _read_allocations(
    timeline: Timeline, inputs: LogInputs, progress: Progress | None
) -> _Allocations:
    """Read the rows of this run's jobs, or every row if ids cannot tell which those are."""
    job_ids = {attempt.job_id for attempt in timeline.attempts} - {None}
    names = pl.Series(list(job_ids), dtype=pl.String)
    # The table of attempts holds a hash of each id.
    ids_by_hash = dict(zip(names.hash(), names, strict=True))
    history = read_history(inputs, progress, for_rates=False)
    timeline.findings += [finding for finding in history.findings if finding.code == "treat_unused"]
    frame = history.attempts
    if history.fleet or frame["start"].null_count() == len(frame):
        raise InputError(f"{listing(inputs.logs)}: has no jobs with start times. Export Start.")
    if not job_ids or "job" not in frame:
        return _Allocations(frame, {})
    is_own = pl.col("job").is_in(names.hash().implode())
    own = frame.filter(is_own)
    if own.is_empty() and "id" not in inputs.column:
        # An array's task knows itself by its raw id.
        by_raw_id = inputs.model_copy(update={"column": inputs.column | {"id": "JobIDRaw"}})
        with suppress(InputError):
            own = read_history(by_raw_id, progress, for_rates=False).attempts.filter(is_own)
    if own.is_empty() and timeline.source != "ledger":
        # The id came from the name of a log, and that number may not be a job's at all.
        return _Allocations(frame, {})
    return _Allocations(own, ids_by_hash)


def _match_attempts(
    attempts: list[RunAttempt], allocations: _Allocations, log_name: str
) -> tuple[list[_Match | None], float]:
    """Match each attempt, and return the time zone too. Refuse a log that may be another run's."""
    ids = listing(dict.fromkeys(attempt.job_id for attempt in attempts if attempt.job_id), 3)
    # On a busy cluster, some other job fits any attempt's times.
    if not allocations.ids and allocations.overlap_near(attempts[0].start_s, attempts[-1].end_s):
        lack = f"none with this run's id ({ids})" if ids else "this run's record names no job id"
        raise InputError(
            f"{log_name}: holds several jobs at a time, and {lack}. Export this run's "
            "jobs alone, with sacct -D -j ID,... or --name NAME."
        )
    zone_s = _find_zone(attempts, allocations)
    # Summer time moves a local clock in mid-run.
    zones = (zone_s, zone_s - HOUR, zone_s + HOUR) if allocations.ids else (zone_s,)
    matches = [_best_match(attempt, allocations, zones) for attempt in attempts]
    # With no ids, a few can match by chance.
    if not any(matches) or (not allocations.ids and 2 * matches.count(None) > len(matches)):
        raise InputError(
            f"{log_name}: holds {'few' if any(matches) else 'none'} of this run's "
            f"attempts{f' (job {ids})' if ids else ', by their times'}. Export the run's whole "
            "period, with sacct -D and the columns JobID, Start and End."
        )
    return matches, zone_s


def _find_zone(attempts: list[RunAttempt], allocations: _Allocations) -> float:
    """Return how far the scheduler's clock is ahead of the run's. Either may be in local time."""
    sample = attempts[:: len(attempts) // _ATTEMPTS_TO_FIND_ZONE + 1]

    def misfit(zone_s: float) -> tuple[int, float]:
        matches = [match for attempt in sample if (match := allocations.match(attempt, zone_s))]
        return -len(matches), round(sum(match.misfit_s for match in matches))

    return float(min(_ZONES, key=misfit))


def _best_match(
    attempt: RunAttempt, allocations: _Allocations, zones: tuple[float, ...]
) -> _Match | None:
    """Match an attempt in the first of these zones, unless another fits far better."""
    matches = [match for zone_s in zones if (match := allocations.match(attempt, zone_s))]
    if matches and matches[0].zone_s == zones[0]:
        # A long allocation holds the attempt in any zone, so a slightly better fit proves nothing.
        usual = matches[0]
        return next((match for match in matches if match.misfit_s < usual.misfit_s / 10), usual)
    return next((match for match in matches if match.misfit_s < _LONGEST_START_UP_S), None)


def _correct_attempt(
    attempt: RunAttempt, allocations: _Allocations, match: _Match, *, is_last_in_allocation: bool
) -> None:
    """Take an attempt's GPUs, start and end from the scheduler, where that knows better."""
    row = match.row
    attempt.gpus = attempt.gpus or int(allocations.gpus[row]) or None
    if attempt.queued:
        attempt.start_s = min(attempt.start_s, float(allocations.start[row]) - match.zone_s)
        attempt.launch_seen = True
    ending = allocations.ending(row)
    if not is_last_in_allocation or ending == "running":
        return
    attempt.held_s = max(float(allocations.end[row]) - match.zone_s - attempt.raw_end_s, 0)
    if ending in ("hardware", "preemption"):
        scheduler_knows_better = attempt.ended != "finished"
    elif ending == "crash":
        # A stop for a notice exits with 75, which Slurm calls FAILED.
        scheduler_knows_better = not attempt.said_end
    else:
        scheduler_knows_better = attempt.ended in ("silent", "signal", "running")
    if scheduler_knows_better:
        attempt.ended = ending


def _add_unrecorded(
    timeline: Timeline, allocations: _Allocations, matched_rows: set[int], zone_s: float
) -> None:
    """Add the jobs' other attempts, which died before they wrote anything or whose file is lost."""
    attempts = timeline.attempts
    starts = np.maximum.accumulate([attempt.start_s for attempt in attempts])
    added_before = defaultdict(list)
    for row in sorted(set(range(len(allocations.ids))) - matched_rows):
        start_s = float(allocations.start[row]) - zone_s
        end_s = float(allocations.end[row]) - zone_s
        index = int(starts.searchsorted(start_s))
        gap_from_s = attempts[index - 1].raw_end_s if index else starts[0] - _LONGEST_WAIT_S
        gap_until_s = starts[index] if index < len(starts) else gap_from_s + _LONGEST_WAIT_S
        if gap_from_s - _SLACK_S <= start_s and end_s <= gap_until_s + _SLACK_S:
            added = RunAttempt(start_s, end_s, allocations.ending(row), recorded=False)
            added.job_id, added.gpus = allocations.ids[row], int(allocations.gpus[row])
            added_before[index].append(added)
    timeline.attempts = []
    for index, attempt in enumerate(attempts):
        if added_before[index]:
            attempt.after_missing = False
        timeline.attempts += [*added_before[index], attempt]
    timeline.attempts += added_before[len(attempts)]
