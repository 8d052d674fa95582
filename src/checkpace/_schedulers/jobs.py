"""Turn a table with a row for each job into attempts. Each scheduler's reader builds on this."""

from collections.abc import Mapping
from typing import ClassVar, Self

import polars as pl

from checkpace._core.documents.logs import LogInputs
from checkpace._core.endings import COMMON_STATES, AttemptEnd, StateMeaning
from checkpace._core.errors import InputError, quote
from checkpace._core.vocabulary import DAY
from checkpace._core.wording import counted, format_duration
from checkpace._schedulers import merge
from checkpace._schedulers.selection import NOT_SELECTED, Selection, size_column
from checkpace._schedulers.states import StateParser
from checkpace._tables import columns, frames, quantities
from checkpace._tables.cells import Cells
from checkpace._tables.formats import TableFile
from checkpace._tables.table import LINE, InputTable
from checkpace._tables.times import TimeParser, are_dates_only

COMMON_COLUMNS = columns.column_names(
    id="jobid job id jobnumber runid instanceid vmid",
    raw_id="",
    cluster="cluster clustername",
    state="state jobstate finalstate finalstatus jobstatus status endstate exitstate outcome "
    "result phase endreason",
    start="start starttime timestart startedat started startdate startat startts starttimestamp "
    "jobstart jobstarttime begin begintime launchtime launchedat",
    end="end endtime timeend endedat ended enddate endat endts endtimestamp jobend jobendtime "
    "finish finishtime finishedat finished stop stoptime stoppedat completiontime completedat "
    "terminatedat",
    duration="elapsed duration runtime elapsedtime runduration jobduration runningtime "
    "executiontime resourcesusedwalltime lifetime uptime",
    suspended="",
    gpus="gpus gpu numgpus numgpu ngpus ngpu gpunum gpucount numberofgpus totalgpus allocgpus "
    "gpusalloc gpusallocated numchips chips accelerators numaccelerators gpusreq reqgpus "
    "gpusrequested requestedgpus",
    nodes="nodes numnodes nodenum nodecount numberofnodes nodesalloc nodesallocated numhosts "
    "nhosts nodesreq reqnodes nodesrequested requestednodes",
    tres="",
    gres="",
    nodelist="nodelist hostlist node nodename nodeid host hostname",
    user="user username userid uid owner",
    name="jobname name",
)
"""Every field of a job, with the plain names for its column. Some have only a scheduler's name."""
SIZE_FIELDS = ("gpus", "nodes", "tres", "gres")

_MISTAKEN_UNITS = {60.0: "min", 3600.0: "h", 86400.0: "d", 1e-3: "ms"}
_SAMPLED_ROWS = 2000


class SnapshotTable(InputTable):
    """A listing of the jobs that exist at one moment. Several files of it are read as one."""

    combined_name: ClassVar[str]
    """What messages call several such files together."""

    def absorb(self, later: Self) -> None:
        """Take in a listing that was made after this one."""
        raise NotImplementedError


class JobReader:
    """The reader of one table of jobs. A scheduler's subclass overrides what is special to it.

    `known_states` are those of every scheduler. The reader's `own_states` win over them.
    """

    column_names: ClassVar[columns.ColumnNames] = COMMON_COLUMNS
    own_states: ClassVar[Mapping[str, StateMeaning]] = COMMON_STATES
    ids_are_unique: ClassVar[bool] = False
    """Whether two rows with one id and start are one attempt, and not two tasks of an array."""
    lists_a_cluster: ClassVar[bool] = False
    """Whether it is a scheduler's own export, which should also hold jobs that completed."""
    sees_what_runs: ClassVar[bool] = False
    """Whether a running job was seen to run, and cannot be a record that was never closed."""

    @classmethod
    def open_table(cls, file: TableFile) -> InputTable | None:
        """Open the file, if it is this reader's. Otherwise return None, and leave it unread."""
        raise NotImplementedError

    def __init__(
        self, table: InputTable, inputs: LogInputs, known_states: Mapping[str, StateMeaning]
    ) -> None:
        self.table = table
        self.inputs = inputs
        self.times = TimeParser(inputs.date_format)
        self.states = StateParser(inputs.treat, {**known_states, **self.own_states})
        self.selection = Selection(table, inputs, self.column_names)
        self.fields = self.selection.fields
        self.window_start_s: float | None = None
        """When the exported period begins, if the file says so."""
        self.crash_names: list[pl.DataFrame] = []
        """The parts of `History.names`."""
        self._first_line_without_duration = 0
        self._require_columns()

    def read(self) -> pl.DataFrame:
        """Return a row for each record of a job, with the columns of `History.attempts`."""
        table = self.table
        batches = frames.convert_in_background(self._to_attempts, self.selection.batches())
        attempts = frames.collect(batches)
        self.states.refuse_unknown(table)
        if line := self._first_line_without_duration:
            table.add_finding(
                code="missing_values",
                message=f"{table.name} has {counted(table.left_out['has no duration'], 'row')} "
                f"with no duration, the first at {table.place} {line}. They were left out, which "
                "biases the rate if they ended unlike the rest. Fill them in.",
            )
        if attempts.is_empty():
            return attempts
        attempts = self._close_running(attempts)
        if self.ids_are_unique or table.repeats_header:
            attempts = merge.within_file(attempts, table.left_out)
        self._check_export(attempts)
        return attempts

    def _to_attempts(self, batch: pl.DataFrame) -> pl.DataFrame:
        """Convert one batch of the table's rows."""
        batch = self._keep_jobs(batch)
        gpus, nodes = self._sizes(batch)
        batch = batch.with_columns(gpus.alias(size_column("gpus")))
        batch = batch.with_columns(nodes.alias(size_column("nodes")))
        if self.inputs.where:
            batch = self.table.drop_rows(batch, ~self.selection.matches(batch), NOT_SELECTED)
        ended, stop = self.states.parse(self._cells(batch, "state"))
        attempts = pl.DataFrame(
            [
                ended,
                stop,
                *self._start_end_duration(batch),
                batch[size_column("gpus")].alias("gpus"),
                batch[size_column("nodes")].alias("nodes"),
                *self._places(batch),
                *self._ids(batch),
                *self._owners(batch, crashed_rows=(ended == AttemptEnd.CRASH).arg_true()),
                *self.selection.labels(batch),
            ]
        )
        return self._drop_without_exposure(batch, attempts)

    def _keep_jobs(self, batch: pl.DataFrame) -> pl.DataFrame:
        """Leave out the rows that describe something other than a job."""
        return batch

    def _cells(self, batch: pl.DataFrame, field: str) -> Cells:
        return Cells.of(self.table, batch, self.fields[field])

    def _text(self, batch: pl.DataFrame, field: str) -> pl.Series:
        return batch[self.fields[field]].cast(pl.String)

    def _require_columns(self) -> None:
        present = self.fields.keys() | self.selection.constants.keys()
        missing = []
        if "state" not in present:
            missing.append("the state (--column state=COLUMN)")
        if "duration" not in present and not {"start", "end"} <= present:
            missing.append("a duration, or a start and an end (--column duration=COLUMN)")
        if present.isdisjoint(SIZE_FIELDS):
            missing.append(
                "the size (--column gpus=COLUMN, or --column nodes=1 if every job had one node)"
            )
        if not missing:
            return
        message = (
            f"{self.table.name}: has no column for {', nor for '.join(missing)}. "
            f"{columns.describe(self.table.header)}"
        )
        if "sacct " in self.table.header[0]:
            message += " If it was pasted from a terminal, long lines may have been wrapped."
        raise self._missing_columns_error(message)

    def _missing_columns_error(self, message: str) -> InputError:
        return columns.MissingColumnsError(message)

    # How large the job was

    def _sizes(self, batch: pl.DataFrame) -> tuple[pl.Series, pl.Series]:
        """Return each row's GPUs and nodes, with null where the log does not say."""
        return self._size(batch, "gpus"), self._size(batch, "nodes")

    def _size(self, batch: pl.DataFrame, field: str) -> pl.Series:
        constant = self.selection.constants.get(field)
        if field in self.fields and constant is None:
            return quantities.job_sizes(self._cells(batch, field), field)
        return pl.repeat(constant, len(batch), dtype=pl.Float32, eager=True)

    # When it ran

    def _start_end_duration(self, batch: pl.DataFrame) -> list[pl.Series]:
        """Read the times that the table has, and work out the others from them."""
        start = end = duration = pl.Series(dtype=pl.Float64).clear(len(batch))
        if "start" in self.fields:
            start = self.times.parse(self._cells(batch, "start"))
        if "end" in self.fields:
            end = self.times.parse(self._cells(batch, "end"))
        if "duration" in self.fields:
            duration = self._durations(self._cells(batch, "duration"))
            self._check_duration_unit(batch, duration, (end - start) / duration)
        # A stated duration is preferred, as it survives a change of the clocks.
        if duration.has_nulls() and "end" in self.fields:
            _refuse_unusable_ends(self._cells(batch, "end"), start, end, duration.is_null())
            duration = duration.fill_null(self._time_run(batch, end - start))
        if "start" not in self.fields:
            start = end - duration
        if end.has_nulls():
            end = end.fill_null(start + duration)
        return [start.alias("start"), end.alias("end"), duration.alias("duration")]

    def _durations(self, cells: Cells) -> pl.Series:
        return quantities.durations(cells)

    def _time_run(self, batch: pl.DataFrame, start_to_end: pl.Series) -> pl.Series:
        """Return how much of the time from start to end each job spent running."""
        return start_to_end

    def _check_duration_unit(
        self, batch: pl.DataFrame, duration: pl.Series, ratios: pl.Series
    ) -> None:
        """Refuse durations in another unit. `ratios` are the end less the start, over them."""
        # A sample is enough, and this runs on every batch of a large export.
        sample = ratios.gather_every(1 + len(ratios) // _SAMPLED_ROWS)
        sample = sample.filter(sample.is_finite())
        cells = self._cells(batch, "duration")
        for scale, unit in _MISTAKEN_UNITS.items():
            # A quarter is enough, as a spreadsheet changes only the cells that it takes for times.
            if ((sample / scale - 1).abs() < 0.05).sum() > len(sample) / 4:
                cells.refuse(
                    (ratios / scale - 1).abs() < 0.05,
                    "does not match that row's start and end, as if it were in another unit. "
                    f"End the column's name with its unit, as in duration_{unit}, or use the start "
                    "and end instead: --column duration=",
                )
        self._warn_of_doubtful_durations(cells, duration, sample)

    def _warn_of_doubtful_durations(
        self, cells: Cells, duration: pl.Series, ratios: pl.Series
    ) -> None:
        if not self.table.findings and (doubt := _doubt_about(cells.values, duration, ratios)):
            self.table.add_finding(
                code="doubtful_durations",
                message=f"In {self.table.name}, {quote(cells.name)} {doubt}. If that is wrong, so "
                "is the rate: end the column's name with its unit, as in duration_h, or choose "
                "another with --column duration=COLUMN.",
            )

    def _drop_without_exposure(self, batch: pl.DataFrame, attempts: pl.DataFrame) -> pl.DataFrame:
        """Leave out the jobs that never ran, and those whose duration cannot be known."""
        is_pending = attempts["ended"] == AttemptEnd.PENDING
        took_no_time = attempts["duration"].fill_null(0) == 0
        if not (took_no_time.any() or is_pending.any()):
            return attempts
        never_ran = is_pending | (took_no_time & self._shows_no_start(batch, attempts))
        still_runs = (attempts["ended"] == AttemptEnd.RUNNING) & attempts["start"].is_not_null()
        is_unknown = (attempts["duration"].is_null() & ~still_runs & ~never_ran).fill_null(False)
        if is_unknown.any():
            if not self._first_line_without_duration:
                self._first_line_without_duration = batch[LINE].filter(is_unknown)[0]
            attempts = self.table.drop_rows(attempts, is_unknown, "has no duration")
            never_ran = never_ran.filter(~is_unknown)
        return self.table.drop_rows(attempts, never_ran, "never ran")

    def _shows_no_start(self, batch: pl.DataFrame, attempts: pl.DataFrame) -> pl.Series:
        """Tell which rows have no sign that their job ever started."""
        if "start" in self.fields:
            return attempts["start"].is_null()
        is_censored = (attempts["ended"] == AttemptEnd.CENSORED).fill_null(False)
        return is_censored & attempts["duration"].is_null()

    def _close_running(self, attempts: pl.DataFrame) -> pl.DataFrame:
        """Let running attempts that have no duration last until the file's last time."""
        running = attempts["duration"].null_count()
        if not running:
            return attempts
        last = attempts.select(pl.max_horizontal(pl.max("start"), pl.max("end"))).item()
        self.table.add_finding(
            code="still_running",
            message=f"{self.table.name} has {counted(running, 'running attempt')} with no "
            "duration. They count up to the file's last time, which may understate their "
            "exposure. To be exact, export a duration too.",
        )
        return attempts.with_columns(
            pl.col("duration").fill_null(last - pl.col("start")), pl.col("end").fill_null(last)
        )

    # Which job it was. Texts are kept as hashes and categories, so that ten million rows fit.

    def _places(self, batch: pl.DataFrame) -> list[pl.Series]:
        """Return the columns `cluster` and `nodelist`, where the table has them."""
        fields = [field for field in ("cluster", "nodelist") if field in self.fields]
        return [_as_categories(self._text(batch, field)).alias(field) for field in fields]

    def _ids(self, batch: pl.DataFrame) -> list[pl.Series]:
        """Return the columns `job` and `part`, and `raw_job` where files must be matched by it."""
        job, raw = self._id_text(batch, "id"), self._id_text(batch, "raw_id")
        ids = []
        if raw is not None and (job is None or len(self.inputs.logs) > 1):
            ids.append(_hash_ids(raw).alias("raw_job"))
        part = pl.repeat(None, len(batch), dtype=pl.UInt8, eager=True)
        if job is not None:
            job, part = self._split_ids(job, raw, part)
        elif raw is not None:
            job = raw
        else:
            return []
        return [*ids, _hash_ids(job).alias("job"), part.alias("part")]

    def _id_text(self, batch: pl.DataFrame, field: str) -> pl.Series | None:
        if field not in self.fields:
            return None
        text = self._text(batch, field)
        passed_through_a_float = text.head(1).str.ends_with(".0").any()
        return text.str.strip_suffix(".0") if passed_through_a_float else text

    def _split_ids(
        self, ids: pl.Series, raw_ids: pl.Series | None, no_parts: pl.Series
    ) -> tuple[pl.Series, pl.Series]:
        """Split each id into its job's, and its number among the parts of that job."""
        return ids, no_parts

    def _owners(self, batch: pl.DataFrame, crashed_rows: pl.Series) -> list[pl.Series]:
        """Hash the users and job names. Their text is kept only for crashes, to name a culprit."""
        hashed = []
        for field in ("user", "name"):
            if field in self.fields:
                text = self._text(batch, field)
                keys = text.hash().cast(pl.UInt32, wrap_numerical=True)
                hashed.append(keys.alias(field))
                names = text.gather(crashed_rows).cast(pl.Categorical)
                self.crash_names.append(
                    pl.DataFrame({"key": keys.gather(crashed_rows), "text": names})
                )
        return hashed

    # What may be wrong with the file as a whole

    def _check_export(self, attempts: pl.DataFrame) -> None:
        """Add findings about the way in which this file was exported."""
        table = self.table
        if not self.ids_are_unique and (alike := merge.count_alike(attempts)):
            table.add_finding(
                code="rows_alike",
                message=f"{table.name} has {counted(alike, 'row')} with the id, start and duration "
                "of another. Each was counted, as is right for the tasks of an array. If they are "
                "repeats, the rate looks surer than it is: remove them, or pass each export as its "
                "own file.",
            )
        if table.repeats_header and ("job" not in attempts or attempts["start"].has_nulls()):
            table.add_finding(
                code="overlap_unknown",
                message=f"{table.name} joins several exports, and lacks the job id or start time "
                "that would show an attempt to be in two of them. Pass each export as its own "
                "file.",
            )


def _refuse_unusable_ends(
    end_cells: Cells, start: pl.Series, end: pl.Series, is_needed: pl.Series
) -> None:
    """Refuse an end that is needed for a duration, and cannot give one."""
    length = end - start
    end_cells.refuse(
        is_needed & (length < 0),
        "is before the start. If the clocks changed then, export a duration too.",
    )
    if are_dates_only(start) and are_dates_only(end):
        end_cells.refuse(
            is_needed & (length == 0),
            "has no time of day, so that job's length is unknown. Export the times too, "
            "or a duration.",
        )


def _doubt_about(written: pl.Series, duration: pl.Series, ratios: pl.Series) -> str | None:
    """Say why the durations may have been misread, or return None."""
    ratio = ratios.median()
    if isinstance(ratio, float):
        if 0.8 < ratio < 1.25:
            return None
        return f"is about {1 / (ratio or 1e-9):.2g} times the end less the start"
    # With no start and end to compare with, only an unlikely median can show a wrong unit.
    usual = duration.median()
    if columns.unit_s(written.name) or not isinstance(usual, float) or 30 < usual < 7 * DAY:
        return None
    if written.dtype == pl.Duration or not written.cast(float, strict=False).count():
        return None
    return f"was read as seconds, which makes the median {format_duration(usual)}"


def _as_categories(text: pl.Series) -> pl.Series:
    # A column with one value, as a cluster's name is, is converted once.
    if len(text) and text[0] == text[-1] and text.eq_missing(text[0]).all():
        return text.head(1).cast(pl.Categorical).new_from_index(0, len(text))
    return text.cast(pl.Categorical)


def _hash_ids(ids: pl.Series) -> pl.Series:
    return ids.hash().set(ids.is_null(), None) if ids.has_nulls() else ids.hash()
