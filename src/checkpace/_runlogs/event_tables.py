"""A table with a row for each thing that happened to a run."""

from collections.abc import Iterator, Mapping
from itertools import chain

import polars as pl

from checkpace._core.endings import AttemptEnd, Ending
from checkpace._core.errors import InputError, quote
from checkpace._core.findings import Finding
from checkpace._core.wording import counted
from checkpace._runlogs.event_rows import Row, each_once, in_order
from checkpace._runlogs.events import Kind
from checkpace._runlogs.lines import is_cut, torn
from checkpace._schedulers.formats import open_table
from checkpace._schedulers.states import usual_end
from checkpace._tables import columns, quantities
from checkpace._tables.cells import Cells
from checkpace._tables.header import find_header
from checkpace._tables.streams import Stream
from checkpace._tables.table import LINE, Table
from checkpace._tables.times import Clock

_NAMES = {
    "time": "time timestamp datetime eventtime ts when date",
    "event": "event eventtype eventname type kind what action",
    "step": "step iteration globalstep iter",
    "cause": "cause reason",
    "gpus": "gpus worldsize numgpus ranks",
    "bytes": "bytes sizebytes",
    "format": "format",
    "id": "jobid job",
}
FIELDS = {field: names.split() for field, names in _NAMES.items()}
_SPELLINGS: dict[Kind, str] = {
    "launch": "launch launched start started jobstart restart relaunch attemptstart",
    "restored": "restore restored restoreend restoredone resume resumed loaded trainstart",
    "step": "step progress heartbeat iteration",
    "saving": "saving savestart savestarted savebegin checkpointstart checkpointbegin",
    "resumed": "staged savestaged savereturned unblocked",
    "saved": "saved save saveend savedone durable checkpoint checkpointend checkpointsaved",
    "notice": "notice signal sigterm",
    "end": "end finish exit stop interruption interrupted kill killed",
}
_KINDS = {name: kind for kind, names in _SPELLINGS.items() for name in names.split()}
_ENDINGS: dict[AttemptEnd | None, Ending] = {
    AttemptEnd.HARDWARE: "hardware",
    AttemptEnd.PREEMPTION: "preemption",
    AttemptEnd.CRASH: "crash",
    AttemptEnd.COMPLETED: "finished",
    AttemptEnd.CENSORED: "stopped",
}
# "failure" is too wide to be taken for a crash, which would not count early in an attempt.
_UNEXPLAINED = ("interruption", "interrupted", "kill", "killed", "failure", "fail", "failed")
_FACTS = {"gpus": "gpus", "format": "format", "id": "job_id"}
_WORDS = "launch, restored, step, saving, staged, saved, notice, interruption or end"


def opened(stream: Stream, mapped: Mapping[str, str]) -> tuple[Table, dict[str, str]] | None:
    """The table and each field's column, or None with the stream unread."""
    names = [*mapped.values(), *chain.from_iterable(FIELDS.values())]
    if not stream.head.lstrip().startswith((b"PAR1", b'{"', b"[{", b"[\n", b"[\r")):
        try:
            header = find_header(stream.name, stream.head.replace(b"\r", b"\n") + b"\n", names)
        except InputError:
            return None
        if not _has_events(columns.resolve(header.names, FIELDS, mapped)):
            return None
    table = open_table(stream, names)
    if not _has_events(fields := columns.resolve(table.header, FIELDS, mapped)):
        raise InputError(
            f"{stream.name}: has no columns for the time and the event. Name them with --column "
            f"time=NAME --column event=NAME, or give --progress. {columns.describe(table.header)}"
        )
    return table, fields


def _has_events(fields: Mapping[str, str]) -> bool:
    return {"time", "event"} <= fields.keys()


def read(
    stream: Stream, table: Table, fields: Mapping[str, str], clock: Clock
) -> tuple[list[Row], list[Finding]]:
    rows: list[Row] = []
    findings = []
    try:
        rows.extend(_rows(table, fields, clock))
    except InputError as error:
        if not (stream.ends_open and rows):
            raise
        findings.append(torn(table.name, str(error)))
    if not rows:
        raise InputError(f"{table.name}: has no rows. Check the command that exported it.")
    if stream.ends_open and not findings and _ends_cut(rows):
        rows.pop()
        findings.append(torn(table.name))
    once = list(each_once(rows))
    ordered, is_mixed = in_order(once)
    findings += [_repeated(table.name, len(rows) - len(once))] * (len(once) < len(rows))
    return ordered, findings + [_reordered(table.name)] * is_mixed


def _ends_cut(rows: list[Row]) -> bool:
    last, before = rows[-1], rows[-2:][0]
    if last.time_s < before.time_s or last.kind not in ("step", "saving", "resumed", "saved"):
        return False
    return is_cut(last.step, before.step)


def _repeated(name: str, count: int) -> Finding:
    return Finding(
        code="rows_repeated",
        message=f"{name} repeats an event in {counted(count, 'row')}. Each event counts once.",
    )


def _reordered(name: str) -> Finding:
    return Finding(
        code="rows_reordered",
        message=f"The rows of {name} are not in order of time, and were sorted. If a clock "
        "stepped back instead, correct those times.",
    )


def _rows(table: Table, fields: Mapping[str, str], clock: Clock) -> Iterator[Row]:
    for batch in table.batches(list(fields.values())):
        word = pl.col(fields["event"]).cast(pl.String).str.strip_chars()
        blank = pl.all_horizontal(
            pl.exclude(LINE).cast(pl.String).str.strip_chars().fill_null("") == ""
        )
        batch = batch.filter(~blank & (word != fields["event"]).fill_null(True)).sort(LINE)
        cells = {field: Cells.of(table, batch, name) for field, name in fields.items()}
        values = {field: each.values.cast(pl.String) for field, each in cells.items()}
        values["time"] = clock.read(cells["time"])
        values |= {
            f: quantities.whole_numbers(cells[f]) for f in {"step", "gpus", "bytes"} & {*cells}
        }
        for field in ("time", "event"):
            cells[field].refuse(values[field].is_null(), "every row needs one. Fill it in.")
        for row in pl.DataFrame({**values, LINE: batch[LINE]}).iter_rows(named=True):
            try:
                kind, value = _meaning(row["event"], row.get("cause"))
            except InputError as error:
                raise table.error(row[LINE], str(error)) from None
            if kind == "step" and "step" in row and row["step"] is None:
                raise table.error(row[LINE], "has no step. Fill it in, or drop the row.")
            facts = [(name, row[field]) for field, name in _FACTS.items() if row.get(field)]
            yield Row(kind, row["time"], row.get("step"), value or row.get("bytes"), facts)


def _meaning(event: str, cause: str | None) -> tuple[Kind, Ending | None]:
    word = columns.key(event)
    kind, ending = _KINDS.get(word), _ENDINGS.get(usual_end(word))
    if kind not in (None, "end"):
        return kind, None
    if not (kind or ending):
        raise InputError(f"the event {quote(event)} is not known. Write {_WORDS}, or drop the row.")
    if cause and cause.strip():
        if not (told := _ENDINGS.get(usual_end(cause))):
            raise InputError(
                f"the cause {quote(cause)} is not known. Write hardware, preemption, crash, "
                "timeout or cancelled, or leave it empty."
            )
        return "end", told
    return "end", "silent" if word in _UNEXPLAINED else ending or "finished"
