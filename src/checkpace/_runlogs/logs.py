"""Read a run from its logs or its tables of events."""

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
from checkpace._runlogs import (
    event_rows,
    event_tables,
    lines,
    log_files,
    megatron,
    strays,
    text_logs,
)
from checkpace._runlogs.events import assemble
from checkpace._runlogs.lines import Line
from checkpace._runlogs.stamps import Stamps
from checkpace._runlogs.timeline import Timeline
from checkpace._tables.streams import open_stream
from checkpace._tables.times import Clock

_JOB_IN_NAME = re.compile(r"slurm-([0-9]+)\.|[-_.]([0-9]{4,10})\.(?:out|log|err)")


def read_logs(paths: Sequence[str], inputs: RunInputs, progress: Progress | None) -> Timeline:
    files, rows, clocks = [], [], []
    preset, findings = inputs.progress, []
    for path in paths:
        with open_stream(path, progress) as stream:
            if not stream.head.strip():
                continue
            if not inputs.progress and (table := event_tables.opened(stream, inputs.column)):
                clocks.append(Clock(inputs.date_format))
                found, mended = event_tables.read(stream, *table, clocks[-1])
                rows.append(found)
                findings += mended
                continue
            blocks = stream.blocks()
            preset, head = (preset, []) if preset else log_files.sniff(blocks)
            written_s = time.time() if path == "-" else Path(path).stat().st_mtime
            stamps = Stamps(stream.name, inputs.date_format, written_s)
            text = lines.texts(chain(head, blocks))
            if preset and (file := log_files.read(stream, text, preset, inputs.saved, stamps)):
                files.append(file)
                clocks.append(stamps.clock)
                findings += [lines.torn(stream.name)] * file.is_torn
            else:
                findings.append(_without_steps(stream.name))
    name = "stdin" if paths[0] == "-" else paths[0]
    if bool(rows) == bool(files):
        raise _no_run(paths, inputs, mixed=bool(rows))
    timeline = _of_rows(name, rows) if rows else _of_files(name, files, preset == "megatron")
    timeline.findings += findings
    if not any(each.has_zone for each in clocks):
        timeline.now_s += time.localtime().tm_gmtoff
    return timeline


def _of_files(name: str, files: list[log_files.File], is_megatrons: bool) -> Timeline:
    files.sort(key=lambda each: each.first_s)
    _refuse_overlap([(each.name, each.first_s, each.last_s) for each in files])
    joined = [line for each in files for line in (Line("file", 0, None), *each.lines)]
    whole = all((each.time_s or 0) % 1 == 0 for each in joined)
    timeline = Timeline(name, "megatron" if is_megatrons else "log", [], time.time())
    timeline.resolution_s = float(whole)
    if is_megatrons:
        reader = megatron.Megatron()
        timeline.attempts = assemble(reader.events(joined))
        timeline.findings += [megatron.REBUILT] * reader.rebuilt
    else:
        timeline.hints_at_background = any(each.kind == "background" for each in joined)
        if odd := strays.find(joined, max(text_logs.spacing(joined) / 2, timeline.resolution_s)):
            timeline.findings.append(strays.finding(joined, odd))
            joined = [each for at, each in enumerate(joined) if at not in odd]
        timeline.attempts = assemble(text_logs.events(joined, timeline.resolution_s))
    starts = [each.first_s for each in files]
    for attempt in timeline.attempts:
        file = files[max(bisect_right(starts, attempt.end_s) - 1, 0)]
        if job := _JOB_IN_NAME.search(Path(file.name).name):
            attempt.job_id = attempt.job_id or job[1] or job[2]
    return timeline


def _of_rows(name: str, tables: list[list[event_rows.Row]]) -> Timeline:
    tables.sort(key=lambda rows: rows[0].time_s)
    _refuse_overlap([("a table", rows[0].time_s, rows[-1].time_s) for rows in tables])
    rows = list(chain.from_iterable(tables))
    has_steps = any(row.step is not None for row in rows)
    rows = rows if has_steps else list(event_rows.with_seconds_as_steps(rows))
    attempts = assemble(event_rows.events(rows))
    whole = float(all(row.time_s % 1 == 0 for row in rows))
    return Timeline(name, "events", attempts, time.time(), [], whole, has_steps)


def _refuse_overlap(spans: Sequence[tuple[str, float, float]]) -> None:
    for (name, first_s, last_s), (other, began_s, ended_s) in pairwise(spans):
        if min(last_s, ended_s) - began_s > min(last_s - first_s, ended_s - began_s) / 2:
            raise InputError(
                f"{name} and {other} cover the same time, which would count twice. Give one run, "
                "and one file for each of its attempts: the job's whole output, or one rank's."
            )


def _no_run(paths: Sequence[str], inputs: RunInputs, *, mixed: bool) -> InputError:
    names = listing(paths, 3)
    if mixed:
        return InputError(f"{names}: are both logs and tables of events. Give one kind.")
    if inputs.progress:
        return InputError(f"{names}: no line matches --progress. Mend the pattern.")
    return InputError(
        f"{names}: is not a ledger, Megatron's log, or a table with the columns time and event. "
        r"For another log, give its lines: --progress 'step (?P<step>\d+)' --saved 'saved'. "
        "For other columns: --column time=NAME --column event=NAME. A scheduler's log goes "
        "beside a run's, in --scheduler-log."
    )


def _without_steps(name: str) -> Finding:
    return Finding(
        code="log_without_steps",
        message=f"{name} shows no step, so it was left out. If it is an attempt that died while "
        "starting, its time counts as downtime. Otherwise, mend --progress.",
    )
