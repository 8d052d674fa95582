"""The columns that `--column`, `--by` and `--where` name, in one table."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence

import polars as pl

from checkpace._core import units
from checkpace._core.documents.logs import LogInputs
from checkpace._core.errors import InputError, quote
from checkpace._tables import columns
from checkpace._tables.quantities import LARGEST_JOB
from checkpace._tables.table import Table

NOT_SELECTED = "does not match --where"


def label_column(index: int) -> str:
    return f"label{index}"


class Selection:
    def __init__(self, table: Table, inputs: LogInputs, known: Mapping[str, Sequence[str]]) -> None:
        self._table = table
        self._inputs = inputs
        self._columns = [*table.header, *table.label_columns]
        self.fields = columns.resolve(table.header, known, inputs.column)
        self.constants: dict[str, float] = {}
        for field, name in inputs.column.items():
            if not name or columns.find(table.header, name):
                continue
            if field in ("gpus", "nodes") and name.isdecimal():
                self.constants[field] = units.number(
                    float(name), f"--column {field}", most=LARGEST_JOB
                )
            elif len(inputs.logs) == 1:
                raise columns.no_such_column(table.name, table.header, f"--column {field}={name}")
        for name in self.fields.values():
            if table.header.count(name) > 1 and not table.from_slurm:
                raise InputError(f"{table.name}: has two columns named {quote(name)}. Rename one.")
        named = [("--by", name) for name in inputs.by]
        named += [("--where", each.column) for each in inputs.where]
        self._sources = {name: self._source(flag, name) for flag, name in named}

    def batches(self) -> Iterator[pl.DataFrame]:
        """The table's rows, without blank ones and repeats of the header."""
        names = [*self.fields.values(), *self._sources.values()]
        wanted = [name for name in dict.fromkeys(names) if name in self._columns]
        probe = self.fields.get("state") or self.fields["time"]
        for batch in self._table.batches(wanted):
            if batch[probe].dtype == pl.String and (
                batch[probe].has_nulls() or (batch[probe] == probe).any()
            ):
                blank = pl.all_horizontal(
                    batch[name].cast(pl.String).str.strip_chars().fill_null("") == ""
                    for name in wanted
                )
                rows = batch.filter(~blank & (batch[probe] != probe).fill_null(True))
                self._table.joined |= (batch[probe] == probe).any()
                self._table.other_lines += len(batch) - len(rows)
                batch = rows
            self._table.rows += len(batch)
            if len(batch):
                yield batch

    def matches(self, batch: pl.DataFrame) -> pl.Series:
        """Values of one column are alternatives; different columns must all match."""
        keep = pl.repeat(True, len(batch), eager=True)
        for name, equal in {(each.column, each.equal) for each in self._inputs.where}:
            values = [
                unicodedata.normalize("NFC", each.value).strip().lower()
                for each in self._inputs.where
                if (each.column, each.equal) == (name, equal)
            ]
            text, places = self._texts(batch, name)
            keep &= (text.str.to_lowercase().is_in(values) == equal).gather(places)
        return keep

    def labels(self, batch: pl.DataFrame) -> list[pl.Series]:
        return [
            text.cast(pl.Categorical).gather(places).alias(label_column(index))
            for index, name in enumerate(self._inputs.by)
            for text, places in [self._texts(batch, name)]
        ]

    def _source(self, flag: str, name: str) -> str:
        if source := columns.find(self._columns, name) or self.fields.get(name.lower()):
            return source
        if name.lower() in ("gpus", "nodes") and "state" in self.fields:
            return derived(name.lower())
        raise columns.no_such_column(self._table.name, self._columns, f"{flag} {name}")

    def _texts(self, batch: pl.DataFrame, name: str) -> tuple[pl.Series, pl.Series]:
        """The column's different values, tidied, and each row's place among them."""
        values = batch[self._sources[name]]
        if values.dtype == pl.Duration:
            values = values.dt.to_string("polars")
        rows = values.cast(pl.String).fill_null("")
        written = rows.unique()
        text = written.str.strip_chars().str.normalize("NFC")
        if values.dtype.is_float():
            text = text.str.strip_suffix(".0")
        return text, rows.cast(pl.Enum(written)).to_physical()


def derived(field: str) -> str:
    """A working column's name, which no column of a log can have."""
    return f"\0{field}"
