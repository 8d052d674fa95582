"""Tables of named records: JSON Lines, a JSON list of objects, and Parquet."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import polars as pl

from checkpace._core.errors import InputError, quote
from checkpace._tables import json_text
from checkpace._tables.columns import known_names
from checkpace._tables.header import MOST_COLUMNS
from checkpace._tables.streams import Stream
from checkpace._tables.table import BATCH_ROWS, LINE, Table, text_frame

_DAMAGE = (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError)

Records = Mapping[int, Mapping[str, Any]]
"""Objects by their line or position."""


class JsonRecords(Table):
    def __init__(self, name: str, parts: Iterable[Records], place: str) -> None:
        parts = iter(parts)
        first = next(parts)
        super().__init__(name, list(dict.fromkeys(chain.from_iterable(first.values()))))
        if len(self.header) > MOST_COLUMNS:
            raise InputError(f"{name}: has over {MOST_COLUMNS:,} keys, the limit. Export fewer.")
        if not self.header:
            raise InputError(f"{name}: has no records. Check the command that exported it.")
        self.format = "json"
        self.place = place
        self._parts = chain([first], parts)

    def batches(self, wanted: Sequence[str]) -> Iterator[pl.DataFrame]:
        for part in self._parts:
            # Read as absent, a field that first appears this late would be lost in silence.
            for late in set(chain.from_iterable(part.values())).difference(self.header):
                if known_names([late], ()):
                    raise self.error(
                        next(number for number, record in part.items() if late in record),
                        f"has the key {quote(late)}, which the first records lack. "
                        "Give it in the first record too, as null.",
                    )
            rows = [[_text(record.get(name)) for name in wanted] for record in part.values()]
            yield text_frame(rows, list(part), wanted)


def _text(value: object) -> str | None:
    # Not a list of numbers: joined, it would pass for one number with a decimal comma.
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return ",".join(value) or None
    return None if value in (None, "") else str(value)


def json_lines(stream: Stream) -> JsonRecords:
    def parts() -> Iterator[Records]:
        first = 1
        for block in stream.blocks():
            json_text.check_depth(stream.name, block)
            lines = bytes(json_text.without_nan(json_text.as_utf8(block))).split(b"\n")[:-1]
            yield {
                number: json_text.decode(f"{stream.name}, line {number}", line, dict)
                for number, line in enumerate(lines, first)
                if line.strip(b"` \t")
            }
            first += len(lines)

    return JsonRecords(stream.name, parts(), "line")


class Parquet(Table):
    format = "parquet"
    place = "row"

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        if stream.file:
            # Polars starts from where the descriptor stands, which a buffered seek may not move.
            os.lseek(stream.file.fileno(), 0, os.SEEK_SET)
        try:
            self._scan = pl.scan_parquet(stream.file or io.BytesIO(stream.whole()))
            super().__init__(stream.name, self._scan.collect_schema().names())
        except _DAMAGE as error:
            raise self._damaged(error) from None

    def batches(self, wanted: Sequence[str]) -> Iterator[pl.DataFrame]:
        try:
            total = self._scan.select(pl.len()).collect().item()
            rows = self._scan.select(pl.nth([*map(self.header.index, wanted)])).with_row_index(
                LINE, 1
            )
            for batch in rows.collect_batches(chunk_size=BATCH_ROWS):
                self._stream.report(batch[LINE][-1], total)
                yield pl.DataFrame([_plain(column) for column in batch])
        except _DAMAGE as error:
            raise self._damaged(error) from None

    def _damaged(self, error: BaseException) -> InputError:
        return InputError(
            f"{self._stream.name}: cannot be read as Parquet ({quote(error, 120)}). "
            "Copy or export it again."
        )


def _plain(column: pl.Series) -> pl.Series:
    if column.dtype == pl.List(pl.String):
        return column.list.join(",")
    if column.dtype.is_nested():
        return pl.Series(column.name, map(_text, column.to_list()), pl.String)
    if column.dtype == pl.Binary:
        return column.bin.encode("hex")
    if column.dtype.is_float():
        # pandas writes a missing number as NaN.
        return column.fill_nan(None)
    if column.dtype.is_numeric() or column.dtype in (pl.Datetime, pl.Date, pl.Duration):
        return column
    return column.cast(pl.String).replace("", None)
