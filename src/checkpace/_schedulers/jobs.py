"""Turn a table of jobs into attempts."""

import polars as pl

from checkpace._core.documents.logs import LogInputs
from checkpace._core.endings import AttemptEnd
from checkpace._core.errors import InputError, quote
from checkpace._core.findings import Finding
from checkpace._core.vocabulary import DAY, SACCT_COMMAND
from checkpace._core.wording import counted, format_duration
from checkpace._schedulers.identity import Identity
from checkpace._schedulers.selection import NOT_SELECTED, Selection, derived
from checkpace._schedulers.states import States
from checkpace._tables import columns, large, quantities
from checkpace._tables.cells import Cells
from checkpace._tables.delimited import Delimited
from checkpace._tables.table import LINE, Table
from checkpace._tables.times import Clock, are_dates_only

_UNITS_MISTAKEN = {60.0: "min", 3600.0: "h", 86400.0: "d", 1e-3: "ms"}


class JobReader:
    def __init__(self, table: Table, inputs: LogInputs) -> None:
        self.table = table
        self.clock = Clock(inputs.date_format)
        self.states = States(inputs.treat)
        self.selection = Selection(table, inputs, columns.JOB_FIELDS)
        self.fields = self.selection.fields
        self.identity = Identity(table, self.fields, several_logs=len(inputs.logs) > 1)
        self._inputs = inputs
        self._first_gap: int | None = None
        self._require_columns()
        # Each column that is read costs time. Elapsed already excludes suspension, and a raw id
        # only helps to match several logs, or where fixed widths cut the other short.
        if "duration" in self.fields and table.from_slurm:
            self.fields.pop("suspended", None)
        if "id" in self.fields and isinstance(table, Delimited) and len(inputs.logs) == 1:
            self.fields.pop("raw_id", None)

    def read(self) -> pl.DataFrame:
        """A row for each record of a job, with the columns of `History.attempts`."""
        attempts = large.stacked(large.overlapped(self._attempts, self.selection.batches()))
        self.states.refuse_unknown(f"{self.table.name}, {self.table.place}")
        if self._first_gap:
            self._find(
                "missing_values",
                f"{self.table.name} has {counted(self.table.left_out['has no duration'], 'row')} "
                f"with no duration, the first at {self.table.place} {self._first_gap}. They were "
                "left out, which biases the rate if they ended unlike the rest. Fill them in.",
            )
        return self._close_running(attempts) if len(attempts) else attempts

    def _require_columns(self) -> None:
        have = self.fields.keys() | self.selection.constants.keys()
        needs = {
            "the state (--column state=COLUMN)": "state" in have,
            "a duration, or a start and an end (--column duration=COLUMN)": "duration" in have
            or {"start", "end"} <= have,
            "the size (--column gpus=COLUMN, or --column nodes=1 if every job had one node)": any(
                field in have for field in columns.SIZE_FIELDS
            ),
        }
        if missing := [what for what, met in needs.items() if not met]:
            message = (
                f"{self.table.name}: has no column for {', nor for '.join(missing)}. "
                f"{columns.describe(self.table.header)}"
            )
            if "sacct " in self.table.header[0]:
                message += " If it was pasted from a terminal, long lines may have been wrapped."
            if self.table.from_slurm:
                raise InputError(f"{message} Export it with:\n{SACCT_COMMAND}")
            raise columns.NotJobs(message)

    def _attempts(self, batch: pl.DataFrame) -> pl.DataFrame:
        batch = self.identity.without_steps(batch)
        batch = batch.with_columns(size.alias(derived(size.name)) for size in self._sizes(batch))
        if self._inputs.where:
            batch = self.table.without(batch, ~self.selection.matches(batch), NOT_SELECTED)
        ended, stop = self.states.read(self._cells(batch, "state"))
        frame = pl.DataFrame(
            [
                ended,
                stop,
                *self._times(batch),
                batch[derived("gpus")].alias("gpus"),
                batch[derived("nodes")].alias("nodes"),
                *self.identity.columns(batch, crashed=(ended == AttemptEnd.CRASH).arg_true()),
                *self.selection.labels(batch),
            ]
        )
        idle = frame["duration"].fill_null(0) == 0
        if not (idle.any() or (ended == AttemptEnd.PENDING).any()):
            return frame
        never_ran = (ended == AttemptEnd.PENDING) | (idle & self._had_nothing(batch, frame))
        open_ended = (ended == AttemptEnd.RUNNING) & frame["start"].is_not_null()
        gap = frame["duration"].is_null() & ~open_ended & ~never_ran
        if gap.any():
            self._first_gap = self._first_gap or batch[LINE].filter(gap)[0]
            frame = self.table.without(frame, gap, "has no duration")
            never_ran = never_ran.filter(~gap.fill_null(False))
        return self.table.without(frame, never_ran, "never ran")

    def _sizes(self, batch: pl.DataFrame) -> list[pl.Series]:
        lists = [
            quantities.resources(self._cells(batch, field))
            for field in ("tres", "gres")
            if field in self.fields
        ]
        sizes = []
        for field in ("gpus", "nodes"):
            size = pl.repeat(
                self.selection.constants.get(field), len(batch), dtype=pl.Float32, eager=True
            )
            if field in self.fields and field not in self.selection.constants:
                size = quantities.counts(self._cells(batch, field), field)
            if lists and size.has_nulls():
                listed = pl.select(pl.max_horizontal(each[field] for each in lists)).to_series()
                size = size.fill_null(listed)
            sizes.append(size.alias(field))
        if "gres" in self.fields and "tres" not in self.fields:
            sizes[0] = sizes[0].fill_null(0)
            if columns.key(self.fields["gres"]) == "reqgres" and "gpus" not in self.fields:
                # --gres asks for so many on each node.
                sizes[0] *= sizes[1].fill_null(1)
        return sizes

    def _times(self, batch: pl.DataFrame) -> list[pl.Series]:
        unknown = pl.Series(dtype=pl.Float64).clear(len(batch))
        start, end = (
            self.clock.read(self._cells(batch, field)) if field in self.fields else unknown
            for field in ("start", "end")
        )
        duration = unknown
        if "duration" in self.fields:
            duration = quantities.durations(self._cells(batch, "duration"))
            self._check_unit(batch, duration, (end - start) / duration)
        if duration.has_nulls() and "end" in self.fields:
            # Only now: Elapsed survives clock changes and excludes suspension, and this does not.
            spanned = end - start
            self._cells(batch, "end").refuse(
                duration.is_null() & (spanned < 0),
                "is before the start. If the clocks changed then, export a duration too.",
            )
            if are_dates_only(start) and are_dates_only(end) and (spanned == 0).any():
                self._cells(batch, "end").refuse(
                    duration.is_null() & (spanned == 0),
                    "has no time of day, so that job's length is unknown. Export the times too, "
                    "or a duration.",
                )
            if "suspended" in self.fields and self.table.from_slurm:
                paused = quantities.durations(self._cells(batch, "suspended"))
                spanned = (spanned - paused.fill_null(0)).clip(0)
            duration = duration.fill_null(spanned)
        if "start" not in self.fields:
            start = end - duration
        return [
            start.alias("start"),
            (end.fill_null(start + duration) if end.has_nulls() else end).alias("end"),
            duration.alias("duration"),
        ]

    def _check_unit(self, batch: pl.DataFrame, duration: pl.Series, ratios: pl.Series) -> None:
        # A sample, as this runs on every batch of a large export.
        some = ratios.gather_every(1 + len(ratios) // 2000)
        some = some.filter(some.is_finite())
        for scale, unit in _UNITS_MISTAKEN.items():
            # A spreadsheet changes only the cells that it takes for times.
            if ((some / scale - 1).abs() < 0.05).sum() > len(some) / 4:
                self._cells(batch, "duration").refuse(
                    (ratios / scale - 1).abs() < 0.05,
                    "does not match that row's start and end, as if it were in another unit. "
                    f"End the column's name with its unit, as in duration_{unit}, or use the start "
                    "and end instead: --column duration=",
                )
        # Slurm's Elapsed excludes suspension, so it may be any share of that span.
        if self.table.from_slurm:
            return
        name, ratio = self.fields["duration"], some.median()
        if not self.table.findings and (doubt := _doubt(batch[name], duration, ratio)):
            self._find(
                "doubtful_durations",
                f"In {self.table.name}, {quote(name)} {doubt}. If that is wrong, so is the rate: "
                "end the column's name with its unit, as in duration_h, or choose another with "
                "--column duration=COLUMN.",
            )

    def _had_nothing(self, batch: pl.DataFrame, frame: pl.DataFrame) -> pl.Series:
        """Rows with no sign of a start. Slurm stamps one even on a job cancelled in the queue."""
        nothing = (frame["ended"] == AttemptEnd.CENSORED) & frame["duration"].is_null()
        if "start" in self.fields:
            nothing = frame["start"].is_null()
        if "tres" in self.fields:
            nothing |= batch[self.fields["tres"]].is_null()
        if "nodelist" in self.fields:
            nothing |= batch[self.fields["nodelist"]].cast(pl.String) == "None assigned"
        return nothing.fill_null(False)

    def _close_running(self, attempts: pl.DataFrame) -> pl.DataFrame:
        if not (running := attempts["duration"].null_count()):
            return attempts
        last = attempts.select(pl.max_horizontal(pl.max("start"), pl.max("end"))).item()
        self._find(
            "still_running",
            f"{self.table.name} has {counted(running, 'running attempt')} with no duration. "
            "They count up to the file's last time, which may understate their exposure. "
            "To be exact, export a duration too.",
        )
        return attempts.with_columns(
            pl.col("duration").fill_null(last - pl.col("start")), pl.col("end").fill_null(last)
        )

    def _cells(self, batch: pl.DataFrame, field: str) -> Cells:
        return Cells.of(self.table, batch, self.fields[field])

    def _find(self, code: str, message: str) -> None:
        self.table.findings.append(Finding(code=code, message=message))


def _doubt(written: pl.Series, duration: pl.Series, ratio: object) -> str | None:
    """Why durations may be misread. `ratio` is the usual end less start over the duration."""
    if isinstance(ratio, float):
        if 0.8 < ratio < 1.25:
            return None
        return f"is about {1 / (ratio or 1e-9):.2g} times the end less the start"
    usual = duration.median()
    if columns.unit_s(written.name) or not isinstance(usual, float) or 30 < usual < 7 * DAY:
        return None
    bare = written.dtype != pl.Duration and written.cast(float, strict=False).count()
    return f"was read as seconds, which makes the median {format_duration(usual)}" if bare else None
