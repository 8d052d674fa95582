"""Find the columns that `--column`, `--by` and `--where` name in one table, and read its rows."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator

import polars as pl

from checkpace._core import units
from checkpace._core.documents.logs import LogInputs
from checkpace._core.errors import InputError, quote
from checkpace._tables import columns
from checkpace._tables.quantities import LARGEST_JOB
from checkpace._tables.table import InputTable

NOT_SELECTED = "does not match --where"


def label_column(index: int) -> str:
    """Name the column of the attempts that holds the values of the nth `--by`."""
    return f"label{index}"


def size_column(field: str) -> str:
    """Name a batch's column of parsed GPUs or nodes. No column of a real file has such a name."""
    return f"\0{field}"


class Selection:
    """The columns of one table that are read, and the rows that the user wants."""

    def __init__(self, table: InputTable, inputs: LogInputs, names: columns.ColumnNames) -> None:
        self._table = table
        self._inputs = inputs
        self._columns = [*table.header, *table.label_columns]
        self.fields = columns.resolve(table.header, names, inputs.column)
        """The column that holds each field."""
        self.constants = self._find_constants()
        """The sizes that every row has, from the likes of `--column nodes=1`."""
        self._refuse_repeated_columns()
        named = [("--by", name) for name in inputs.by]
        named += [("--where", condition.column) for condition in inputs.where]
        self._label_sources = {name: self._find_label_source(flag, name) for flag, name in named}

    def batches(self) -> Iterator[pl.DataFrame]:
        """Yield and count the table's rows, without blank ones and repeats of the header."""
        names = [*self.fields.values(), *self._label_sources.values()]
        wanted = [name for name in dict.fromkeys(names) if name in self._columns]
        for batch in self._table.batches(wanted):
            batch = self._drop_other_lines(batch, wanted)
            self._table.rows += len(batch)
            if len(batch):
                yield batch

    def matches(self, batch: pl.DataFrame) -> pl.Series:
        """Tell which rows match `--where`: any of one column's values, and every column."""
        alternatives = defaultdict(list)
        for condition in self._inputs.where:
            value = unicodedata.normalize("NFC", condition.value).strip().lower()
            alternatives[condition.column, condition.equal].append(value)
        keep = pl.repeat(True, len(batch), eager=True)
        for (name, equal), values in alternatives.items():
            text, places = self._distinct_labels(batch, name)
            keep &= (text.str.to_lowercase().is_in(values) == equal).gather(places)
        return keep

    def labels(self, batch: pl.DataFrame) -> list[pl.Series]:
        """Return a column of labels for each `--by`."""
        labels = []
        for index, name in enumerate(self._inputs.by):
            text, places = self._distinct_labels(batch, name)
            labels.append(text.cast(pl.Categorical).gather(places).alias(label_column(index)))
        return labels

    def _find_constants(self) -> dict[str, float]:
        table, constants = self._table, {}
        for field, name in self._inputs.column.items():
            if not name or columns.find(table.header, name):
                continue
            if field in ("gpus", "nodes") and name.isdecimal():
                constants[field] = units.number(float(name), f"--column {field}", most=LARGEST_JOB)
            elif len(self._inputs.logs) == 1:
                # With several logs, the column may be in another one.
                raise columns.no_such_column(table.name, table.header, f"--column {field}={name}")
        return constants

    def _refuse_repeated_columns(self) -> None:
        table = self._table
        if table.may_repeat_columns:
            return
        for name in self.fields.values():
            if table.header.count(name) > 1:
                raise InputError(f"{table.name}: has two columns named {quote(name)}. Rename one.")

    def _find_label_source(self, flag: str, name: str) -> str:
        """Find the column behind a `--by` or `--where`, which may also name a field."""
        if source := columns.find(self._columns, name) or self.fields.get(name.lower()):
            return source
        if name.lower() in ("gpus", "nodes") and "state" in self.fields:
            return size_column(name.lower())
        raise columns.no_such_column(self._table.name, self._columns, f"{flag} {name}")

    def _drop_other_lines(self, batch: pl.DataFrame, wanted: list[str]) -> pl.DataFrame:
        # Every real row fills this column, so it alone shows whether a batch needs a closer look.
        required = batch[self.fields.get("state") or self.fields["time"]]
        if required.dtype != pl.String:
            return batch
        is_header = (required == required.name).fill_null(False)
        if not (required.has_nulls() or is_header.any()):
            return batch
        is_blank = pl.all_horizontal(
            batch[name].cast(pl.String).str.strip_chars().fill_null("") == "" for name in wanted
        )
        rows = batch.filter(~is_blank & ~is_header)
        self._table.repeats_header |= is_header.any()
        self._table.other_lines += len(batch) - len(rows)
        return rows

    def _distinct_labels(self, batch: pl.DataFrame, name: str) -> tuple[pl.Series, pl.Series]:
        """Return the column's different values, tidied, and each row's place among them."""
        values = batch[self._label_sources[name]]
        if values.dtype == pl.Duration:
            values = values.dt.to_string("polars")
        rows = values.cast(pl.String).fill_null("")
        written = rows.unique()
        text = written.str.strip_chars().str.normalize("NFC")
        if values.dtype.is_float():
            text = text.str.strip_suffix(".0")
        return text, rows.cast(pl.Enum(written)).to_physical()
