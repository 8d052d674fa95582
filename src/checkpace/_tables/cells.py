"""One column of one batch, with the means to say which cell is wrong."""

from dataclasses import dataclass

import polars as pl

from checkpace._core.errors import quote
from checkpace._tables.table import LINE, Table

_GO_ZERO_TIME = "0001-01-01t00:00:00z"
_MISSING = [
    "",
    "-",
    "unknown",
    "none",
    "null",
    "n/a",
    "na",
    "nan",
    "nat",
    "<na>",
    "invalid",
    _GO_ZERO_TIME,
]


@dataclass(frozen=True)
class Cells:
    table: Table
    values: pl.Series
    lines: pl.Series

    @classmethod
    def of(cls, table: Table, batch: pl.DataFrame, column: str) -> "Cells":
        return cls(table, batch[column], batch[LINE])

    @property
    def name(self) -> str:
        return self.values.name

    def distinct(self, among: pl.Series | None = None) -> tuple[pl.Series, pl.Series]:
        """Each different text, as written and tidied. Few differ, so slow rules run on these."""
        values = self.values if among is None else self.values.filter(among)
        written = values.cast(pl.String).drop_nulls().unique()
        tidy = written.str.normalize("NFKC").str.strip_chars()
        present = ~tidy.str.to_lowercase().is_in(_MISSING)
        return written.filter(present), tidy.filter(present)

    def spread(self, written: pl.Series, results: pl.Series) -> pl.Series:
        """Give each row the result of its text."""
        text = self.values.cast(pl.String)
        if written.is_empty():
            return results.clear(len(text))
        places = text.cast(pl.Enum(written), strict=False).to_physical()
        return results.gather(places).alias(self.name)

    def refuse(self, wrong: pl.Series, problem: str) -> None:
        if wrong.any():
            row = wrong.fill_null(False).arg_true()[0]
            value = self.values[row]
            shown = "is empty, and" if value is None else quote(value)
            raise self.table.error(self.lines[row], f"{self.name} {shown} {problem}")

    def refuse_texts(self, written: pl.Series, problem: str) -> None:
        if len(written):
            self.refuse(self.values.cast(pl.String).is_in(written.implode()), problem)
