"""Read a run from the files of its training log, or from its tables of events."""

import re
import time
from bisect import bisect_right
from collections.abc import Sequence
from itertools import chain, pairwise
from pathlib import Path

from checkpace._core.documents.review import RunInputs
from checkpace._core.errors import InputError
from checkpace._core.findings import Finding
from checkpace._core.vocabulary import Progress
from checkpace._core.wording import listing
from checkpace._runlogs import event_tables, lines, step_log
from checkpace._runlogs.event_tables import EventRow
from checkpace._runlogs.events import assemble, torn_line_finding
from checkpace._runlogs.lines import Line, LogFile
from checkpace._runlogs.megatron_log import TIMES_REBUILT, MegatronLog
from checkpace._runlogs.timeline import Timeline
from checkpace._runlogs.timestamps import TimestampReader
from checkpace._tables.streams import Stream, open_stream
from checkpace._tables.times import TimeParser

_JOB_ID_IN_NAME = re.compile(r"slurm-([0-9]+)\.|[-_.]([0-9]{4,10})\.(?:out|log|err)")


def read_logs(paths: Sequence[str], inputs: RunInputs, progress: Progress | None) -> Timeline:
    """Read the files, which must all be logs or all be tables, as one run."""
    run = _RunFiles(inputs)
    has_content = False
    for path in paths:
        with open_stream(path, progress) as stream:
            if stream.head.strip():
                has_content = True
                run.read(stream, path)
    if not has_content:
        raise InputError(
            f"{listing(paths, 3)}: is empty. Try again once the job has written to it."
        )
    if run.logs and run.tables:
        raise InputError(f"{listing(paths, 3)}: are both logs and tables of events. Give one kind.")
    name = "stdin" if paths[0] == "-" else paths[0]
    if run.tables:
        timeline = _timeline_of_tables(name, run.tables)
    elif run.logs:
        timeline = _timeline_of_logs(name, run.logs, run.progress == "megatron")
    else:
        raise _no_run_error(paths, inputs)
    timeline.findings += run.findings
    if not run.has_zone:
        # Times with no zone were read as UTC, but are on this machine's clock.
        timeline.now_s += time.localtime().tm_gmtoff
    return timeline


class _RunFiles:
    """The files of a run that have been read so far, each by itself."""

    def __init__(self, inputs: RunInputs) -> None:
        self._inputs = inputs
        self.progress = inputs.progress
        """What `--progress` gives, or else the framework that the first log was recognised as."""
        self.logs: list[LogFile] = []
        self.tables: list[list[EventRow]] = []
        self.findings: list[Finding] = []
        self.has_zone = False

    def read(self, stream: Stream, path: str) -> None:
        inputs = self._inputs
        table = None if inputs.progress else event_tables.open_table(stream, inputs.column)
        if table is None:
            self._read_log(stream, time.time() if path == "-" else Path(path).stat().st_mtime)
            return
        times = TimeParser(inputs.date_format)
        rows, findings = event_tables.read_rows(stream, table, inputs.column, times)
        self.tables.append(rows)
        self.findings += findings
        self.has_zone |= times.has_zone

    def _read_log(self, stream: Stream, written_s: float) -> None:
        blocks = stream.blocks()
        if not self.progress:
            self.progress, taken = lines.search_for_framework(blocks)
            blocks = chain(taken, blocks)
        timestamps = TimestampReader(stream.name, self._inputs.date_format, written_s)
        log = None
        if self.progress:
            log = lines.read_file(stream, blocks, self.progress, self._inputs.saved, timestamps)
        if log is None:
            self.findings.append(_without_steps_finding(stream.name))
            return
        self.logs.append(log)
        self.has_zone |= timestamps.has_zone
        if log.is_torn:
            self.findings.append(torn_line_finding(stream.name))


def _timeline_of_logs(name: str, logs: list[LogFile], is_megatron: bool) -> Timeline:
    logs.sort(key=lambda log: log.first_s)
    _refuse_overlap([(log.name, log.first_s, log.last_s) for log in logs])
    joined = []
    for log in logs:
        joined += [Line("file", 0, None), *log.lines]
    timeline = Timeline(name, "megatron" if is_megatron else "log", [], time.time())
    timeline.resolution_s = _resolution_s([line.time_s or 0 for line in joined])
    if is_megatron:
        reader = MegatronLog()
        timeline.attempts = assemble(reader.to_events(joined))
        if reader.has_rebuilt_times:
            timeline.findings.append(TIMES_REBUILT)
    else:
        timeline.hints_at_background = any(line.kind == "background" for line in joined)
        joined, timeline.findings = step_log.drop_false_steps(joined, timeline.resolution_s)
        timeline.attempts = assemble(step_log.to_events(joined, timeline.resolution_s))

    starts = [log.first_s for log in logs]
    for attempt in timeline.attempts:
        log = logs[max(bisect_right(starts, attempt.end_s) - 1, 0)]
        if job := _JOB_ID_IN_NAME.search(Path(log.name).name):
            attempt.job_id = attempt.job_id or job[1] or job[2]
    return timeline


def _timeline_of_tables(name: str, tables: list[list[EventRow]]) -> Timeline:
    tables.sort(key=lambda rows: rows[0].time_s)
    _refuse_overlap([("a table", rows[0].time_s, rows[-1].time_s) for rows in tables])
    rows = list(chain.from_iterable(tables))
    has_steps = any(row.step is not None for row in rows)
    if not has_steps:
        rows = list(event_tables.with_seconds_as_steps(rows))
    return Timeline(
        name,
        "events",
        assemble(event_tables.to_events(rows)),
        time.time(),
        resolution_s=_resolution_s([row.time_s for row in rows]),
        has_steps=has_steps,
    )


def _resolution_s(times: list[float]) -> float:
    return 1.0 if all(time_s % 1 == 0 for time_s in times) else 0.0


def _refuse_overlap(files: Sequence[tuple[str, float, float]]) -> None:
    """Refuse two files, given by name and first and last time, that share most of their time."""
    for (name, first_s, last_s), (next_name, next_first_s, next_last_s) in pairwise(files):
        shared_s = min(last_s, next_last_s) - next_first_s
        if shared_s > min(last_s - first_s, next_last_s - next_first_s) / 2:
            raise InputError(
                f"{name} and {next_name} cover the same time, which would count twice. Give one "
                "run, and one file for each of its attempts: the job's whole output, or one rank's."
            )


def _no_run_error(paths: Sequence[str], inputs: RunInputs) -> InputError:
    names = listing(paths, 3)
    if inputs.progress:
        return InputError(f"{names}: no line matches --progress. Mend the pattern.")
    return InputError(
        f"{names}: is not a ledger, Megatron's log, or a table with the columns time and event. "
        r"For another log, give its lines: --progress 'step (?P<step>\d+)' --saved 'saved'. "
        "For other columns: --column time=NAME --column event=NAME. A scheduler's log goes "
        "beside a run's, in --scheduler-log."
    )


def _without_steps_finding(name: str) -> Finding:
    return Finding(
        code="log_without_steps",
        message=f"{name} shows no step, so it was left out. If it is an attempt that died while "
        "starting, its time counts as downtime. Otherwise, mend --progress.",
    )
