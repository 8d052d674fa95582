"""Read a Parquet file."""

import io
import os
from collections.abc import Iterator, Sequence

import polars as pl

from checkpace._core.errors import InputError, quote
from checkpace._tables.json_tables import as_text
from checkpace._tables.streams import Stream
from checkpace._tables.table import BATCH_ROWS, LINE, InputTable

_READ_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError)


class ParquetTable(InputTable):
    """A table whose numbers, times and durations keep their types. The rest becomes text."""

    format = "parquet"
    place = "row"

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        file = stream.seekable_file
        if file:
            # Polars starts from where the descriptor stands, which a buffered seek may not move.
            os.lseek(file.fileno(), 0, os.SEEK_SET)
        try:
            self._scan = pl.scan_parquet(file or io.BytesIO(stream.whole()))
            super().__init__(stream.name, self._scan.collect_schema().names())
        except _READ_ERRORS as error:
            raise self._damaged(error) from None

    def batches(self, wanted: Sequence[str]) -> Iterator[pl.DataFrame]:
        # Columns are picked by position, as Polars takes a name like "^a.*$" for a pattern.
        positions = [self.header.index(name) for name in wanted]
        try:
            total = self._scan.select(pl.len()).collect().item()
            rows = self._scan.select(pl.nth(positions)).with_row_index(LINE, 1)
            for batch in rows.collect_batches(chunk_size=BATCH_ROWS):
                self._stream.report(batch[LINE][-1], total)
                yield pl.DataFrame([_simplify(column) for column in batch])
        except _READ_ERRORS as error:
            raise self._damaged(error) from None

    def _damaged(self, error: BaseException) -> InputError:
        return InputError(
            f"{self._stream.name}: cannot be read as Parquet ({quote(error, 120)}). "
            "Copy or export it again."
        )


def _simplify(column: pl.Series) -> pl.Series:
    """Convert a column to text, unless it holds numbers, times or durations."""
    if column.dtype == pl.List(pl.String):
        return column.list.join(",")
    if column.dtype.is_nested():
        return pl.Series(column.name, map(as_text, column.to_list()), pl.String)
    if column.dtype == pl.Binary:
        return column.bin.encode("hex")
    if column.dtype.is_float():
        # pandas writes a missing number as NaN.
        return column.fill_nan(None)
    if column.dtype.is_numeric() or column.dtype in (pl.Datetime, pl.Date, pl.Duration):
        return column
    return column.cast(pl.String).replace("", None)
