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
_LONGEST_START_UP_S = 30 * MINUTE
_FARTHEST_S = 14 * HOUR
_ZONES = sorted(np.arange(-_FARTHEST_S, _FARTHEST_S + 1, 15 * MINUTE).tolist(), key=abs)
_SAMPLED = 20
_ENDINGS: dict[int, Ending] = {
    AttemptEnd.HARDWARE: "hardware",
    AttemptEnd.PREEMPTION: "preemption",
    AttemptEnd.CRASH: "crash",
    AttemptEnd.RUNNING: "running",
}


class _Rows:
    """Allocations, in order of their start."""

    def __init__(self, frame: pl.DataFrame, ids: dict[int, str]) -> None:
        frame = frame.drop_nulls(["start", "end"]).sort("start")
        self.start, self.end = frame["start"].to_numpy(), frame["end"].to_numpy()
        self.ended, self.gpus = frame["ended"].to_numpy(), frame["gpus"].fill_null(0).to_numpy()
        self.ids = [ids[each] for each in frame["job"]] if ids else []
        by_id = defaultdict(list)
        for row, job_id in enumerate(self.ids):
            by_id[job_id].append(row)
        self._by_id = {job_id: np.array(rows) for job_id, rows in by_id.items()}

    def match(self, attempt: RunAttempt, zone_s: float) -> "_Match | None":
        """The one in which it started."""
        start_s, end_s = attempt.start_s + zone_s, attempt.raw_end_s + zone_s
        if self.ids:
            rows = self._by_id.get(attempt.job_id or "", np.empty(0, int))
        else:
            ends = self.start.searchsorted([start_s - _LONGEST_START_UP_S, start_s + _SLACK_S])
            rows = np.arange(*ends)
        rows = rows[(self.start[rows] <= start_s + _SLACK_S) & (start_s < self.end[rows] + 1)]
        if not self.ids:
            outlasts_s = self.end[rows] - end_s
            rows = rows[(outlasts_s > -MINUTE) & (outlasts_s < HOUR + min(attempt.quiet_s, DAY))]
        if not len(rows):
            return None
        misfit = abs(start_s - self.start[rows]) + abs(self.end[rows] - end_s)
        return _Match(int(rows[misfit.argmin()]), zone_s, float(misfit.min()))

    def run_together(self, from_s: float, until_s: float) -> bool:
        """Whether any two overlap near this time, in whichever zone."""
        near = (self.end > from_s - _FARTHEST_S) & (self.start < until_s + _FARTHEST_S)
        ended = np.maximum.accumulate(self.end[near])
        return bool((self.start[near][1:] < ended[:-1] - MINUTE).any())


class _Match(NamedTuple):
    row: int
    zone_s: float
    misfit_s: float


def join(timeline: Timeline, inputs: LogInputs, progress: Progress | None) -> None:
    attempts = timeline.attempts
    rows = _read(timeline, inputs, progress)
    ids = listing(dict.fromkeys(each.job_id for each in attempts if each.job_id), 3)
    # On a busy cluster, some other job fits any attempt's times.
    if not rows.ids and rows.run_together(attempts[0].start_s, attempts[-1].end_s):
        lack = f"none with this run's id ({ids})" if ids else "this run's record names no job id"
        raise InputError(
            f"{listing(inputs.logs)}: holds several jobs at a time, and {lack}. Export this run's "
            "jobs alone, with sacct -D -j ID,... or --name NAME."
        )
    zone_s = _zone(attempts, rows)
    # Summer time moves a local clock in mid-run.
    zones = (zone_s, zone_s - HOUR, zone_s + HOUR) if rows.ids else (zone_s,)
    matches = [_best(each, rows, zones) for each in attempts]
    # With no ids, a few can match by chance.
    if not any(matches) or (not rows.ids and 2 * matches.count(None) > len(matches)):
        raise InputError(
            f"{listing(inputs.logs)}: holds {'few' if any(matches) else 'none'} of this run's "
            f"attempts{f' (job {ids})' if ids else ', by their times'}. Export the run's whole "
            "period, with sacct -D and the columns JobID, Start and End."
        )
    following = [*matches[1:], None]
    for attempt, match, before, after in zip(
        attempts, matches, [None, *matches], following, strict=False
    ):
        if match:
            attempt.queued = not (before and before.row == match.row)
            _adopt(attempt, rows, match, is_last=not (after and after.row == match.row))
    if unmatched := matches.count(None):
        timeline.findings.append(
            Finding(
                code="not_in_scheduler_log",
                message=f"{unmatched:,} of {counted(len(attempts), 'attempt')} match no row of the "
                "scheduler's log, so their causes and queue times are the run's own guesses. "
                "Export the whole period, with sacct -D.",
            )
        )
    _add_unrecorded(timeline, rows, {each.row for each in matches if each}, zone_s)
    if not attempts[-1].cause and timeline.attempts[-1] is attempts[-1]:
        # What the job did after training is not the run's.
        attempts[-1].held_s = 0
    for one, later in pairwise(timeline.attempts):
        one.held_s = min(one.held_s, max(later.start_s - one.raw_end_s, 0))


def _read(timeline: Timeline, inputs: LogInputs, progress: Progress | None) -> _Rows:
    names = pl.Series(list({each.job_id for each in timeline.attempts} - {None}), dtype=pl.String)
    ids = dict(zip(names.hash(), names, strict=True))
    history = read_history(inputs, progress, for_rates=False)
    timeline.findings += [each for each in history.findings if each.code == "treat_unused"]
    frame = history.attempts
    if history.fleet or frame["start"].null_count() == len(frame):
        raise InputError(f"{listing(inputs.logs)}: has no jobs with start times. Export Start.")
    if not ids or "job" not in frame:
        return _Rows(frame, {})
    own = frame.filter(pl.col("job").is_in(names.hash().implode()))
    if own.is_empty() and "id" not in inputs.column:
        # An array's task knows itself by its raw id.
        raw = inputs.model_copy(update={"column": inputs.column | {"id": "JobIDRaw"}})
        with suppress(InputError):
            own = read_history(raw, progress, for_rates=False).attempts
            own = own.filter(pl.col("job").is_in(names.hash().implode()))
    # A log's name may hold a number that is no job's.
    return _Rows(own, ids) if len(own) or timeline.source == "ledger" else _Rows(frame, {})


def _zone(attempts: list[RunAttempt], rows: _Rows) -> float:
    """The scheduler's clock less the run's. Either may be local time, with no zone."""
    some = attempts[:: len(attempts) // _SAMPLED + 1]

    def misfit(zone_s: float) -> tuple[int, float]:
        found = [match for each in some if (match := rows.match(each, zone_s))]
        return -len(found), round(sum(each.misfit_s for each in found))

    return float(min(_ZONES, key=misfit))


def _best(attempt: RunAttempt, rows: _Rows, zones: tuple[float, ...]) -> _Match | None:
    found = [match for zone_s in zones if (match := rows.match(attempt, zone_s))]
    if found and found[0].zone_s == zones[0]:
        # Another zone must fit far better, as a long allocation holds the attempt in any.
        return next((each for each in found if each.misfit_s < found[0].misfit_s / 10), found[0])
    return next((each for each in found if each.misfit_s < _LONGEST_START_UP_S), None)


def _adopt(attempt: RunAttempt, rows: _Rows, match: _Match, *, is_last: bool) -> None:
    row = match.row
    attempt.gpus = attempt.gpus or int(rows.gpus[row]) or None
    if attempt.queued:
        attempt.start_s = min(attempt.start_s, float(rows.start[row]) - match.zone_s)
        attempt.launch_seen = True
    told = _ENDINGS.get(int(rows.ended[row]), "stopped")
    if not is_last or told == "running":
        return
    attempt.held_s = max(float(rows.end[row]) - match.zone_s - attempt.raw_end_s, 0)
    if told in ("hardware", "preemption"):
        wins = attempt.ended != "finished"
    elif told == "crash":
        # A stop for a notice exits with 75, which Slurm calls FAILED.
        wins = not attempt.said_end
    else:
        wins = attempt.ended in ("silent", "signal", "running")
    attempt.ended = told if wins else attempt.ended


def _add_unrecorded(timeline: Timeline, rows: _Rows, used: set[int], zone_s: float) -> None:
    """Other runs of the same jobs, which died before they wrote anything or whose file is lost."""
    attempts = timeline.attempts
    starts = np.maximum.accumulate([each.start_s for each in attempts])
    added = defaultdict(list)
    for row in sorted(set(range(len(rows.ids))) - used):
        start_s, end_s = float(rows.start[row]) - zone_s, float(rows.end[row]) - zone_s
        place = int(starts.searchsorted(start_s))
        after_s = attempts[place - 1].raw_end_s if place else starts[0] - 14 * DAY
        before_s = starts[place] if place < len(starts) else after_s + 14 * DAY
        if after_s - _SLACK_S <= start_s and end_s <= before_s + _SLACK_S:
            ended = _ENDINGS.get(int(rows.ended[row]), "stopped")
            added[place].append(RunAttempt(start_s, end_s, ended, recorded=False))
            added[place][-1].job_id, added[place][-1].gpus = rows.ids[row], int(rows.gpus[row])
    timeline.attempts = []
    for place, attempt in enumerate(attempts):
        attempt.after_missing &= not added[place]
        timeline.attempts += [*added[place], attempt]
    timeline.attempts += added[len(attempts)]
