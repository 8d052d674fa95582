"""CSV, TSV and sacct's parsable output.

Polars reads the lines that have the header's number of separators. The rest are few, and go
one by one, so that none is cut or padded in silence.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from checkpace._core.errors import InputError, quote
from checkpace._tables.header import Header
from checkpace._tables.lines import scan_lines
from checkpace._tables.streams import LONGEST_LINE_BYTES
from checkpace._tables.table import LINE, Table, text_frame
from checkpace._tables.unescaped import Unescaped

_STAND_IN = "\x1f"


class Delimited(Table):
    def __init__(self, name: str, header: Header, blocks: Iterable[bytes]) -> None:
        super().__init__(name, header.names)
        self.from_slurm = header.from_slurm
        self.format = "sacct" if self.from_slurm else "table"
        self.decimal_comma = header.separator == ";" or self.from_slurm
        self.other_lines = header.lines
        self._blocks = blocks
        self._line = header.lines + 1
        self._written_separator = header.separator.encode()
        self._separator = header.separator if len(self._written_separator) == 1 else _STAND_IN
        self._surely_quotes = not header.unescaped or '"' in header.text
        self._unescaped = Unescaped(self.header, self._separator) if header.unescaped else None

    def batches(self, wanted: Sequence[str]) -> Iterator[pl.DataFrame]:
        unfinished = b""
        for block in self._blocks:
            if self._separator == _STAND_IN:
                block = block.replace(self._written_separator, _STAND_IN.encode())
            block = unfinished + block
            ends, counts = scan_lines(block, ord(self._separator))
            if (lengths := np.diff(ends, prepend=0)).max() > LONGEST_LINE_BYTES:
                raise self.error(
                    self._line + int(lengths.argmax()),
                    "is over the limit of 1 MiB. Export it without the long columns.",
                )
            if b'"' in block and (self._surely_quotes or self._was_saved_as_csv(block)):
                batch, used = self._quoted(block, wanted, len(ends))
            else:
                batch, used = self._plain(block, wanted, ends, counts)
            unfinished = block[ends[used - 1] if used else 0 :]
            self._line += used
            yield batch
            if len(unfinished) > LONGEST_LINE_BYTES:
                break
        if unfinished:
            raise self.error(
                self._line,
                "starts a row that never ends, as when a file is cut short or a quote is left "
                "open. Export it again, or mend that line.",
            )

    def _was_saved_as_csv(self, block: bytes) -> bool:
        """Whether a Slurm export's quotes are a spreadsheet's, and not part of some job's name."""
        if self._separator not in ",;\t":
            return False
        mark = re.escape(self._separator.encode())
        value = rb'(?:"(?:[^"]|"")*+"|(?!")[^%b]*+)' % mark
        well_quoted = re.compile(rb"%b(?:%b%b)*" % (value, mark, value))
        return all(well_quoted.fullmatch(line) for line in block.split(b"\n") if b'"' in line)

    def _plain(
        self,
        block: bytes,
        wanted: Sequence[str],
        ends: NDArray[np.intp],
        counts: NDArray[np.uint32],
    ) -> tuple[pl.DataFrame, int]:
        """The block's rows, and how many of its lines they took."""
        regular = counts == len(self.header) - 1
        batch = self._parse(block, wanted, opens_regular=bool(regular[0]) and block[:2].isalnum())
        if regular.all():
            return batch, len(ends)

        def text(index: int) -> str:
            start = ends[index - 1] if index else 0
            return block[start : ends[index] - 1].decode(errors="replace")

        if self._unescaped and self._unescaped.spills_into_last:
            # The usual repair, which changes one column where the others would copy them all.
            spilled = np.flatnonzero(counts >= len(self.header))
            regular[spilled] = True
            if len(spilled) and (name := self.header[-1]) in wanted:
                whole = [
                    text(i).split(self._separator, len(self.header) - 1)[-1]
                    for i in spilled.tolist()
                ]
                batch.replace_column(
                    batch.get_column_index(name), batch[name].scatter(spilled, whole)
                )
            if regular.all():
                return batch, len(ends)

        records: dict[int, str] = {}
        used, last = len(ends), -1
        for first in np.flatnonzero(~regular).tolist():
            if first <= last:
                continue
            last, line = first, text(first)
            if self._is_filler(line) or (self._unescaped and self._unescaped.continues(line)):
                self.other_lines += 1
                continue
            if not (self._unescaped and self._unescaped.begins(line)):
                raise self._ragged(self._line + first, line, int(counts[first]) + 1)
            separators = int(counts[first])
            while separators < len(self.header) - 1 and last + 1 < len(ends):
                last += 1
                separators += int(counts[last])
            if separators < len(self.header) - 1:
                used = first
                regular[first:] = False
                break
            records[self._line + first] = "\n".join(map(text, range(first, last + 1)))
            regular[first : last + 1] = False
            self.other_lines += last - first
        return self._with_records(batch.filter(regular), records, wanted), used

    def _quoted(self, block: bytes, wanted: Sequence[str], lines: int) -> tuple[pl.DataFrame, int]:
        text = io.StringIO(block.decode(errors="replace"))
        reader = csv.reader(text, delimiter=self._separator, skipinitialspace=True, strict=True)
        picks = [self.header.index(name) for name in wanted]
        rows, numbers, records, used = [], [], {}, 0
        try:
            for cells in reader:
                if len(cells) == len(self.header):
                    rows.append([cells[pick] or None for pick in picks])
                    numbers.append(self._line + used)
                elif self._is_filler(line := self._separator.join(cells)):
                    self.other_lines += 1
                elif self._unescaped and len(cells) > len(self.header):
                    records[self._line + used] = line
                else:
                    raise self._ragged(self._line + used, line, len(cells))
                self.other_lines += reader.line_num - used - 1
                used = reader.line_num
        except csv.Error as error:
            # A value that is still open at the block's end may close in the next block.
            if reader.line_num < lines or "end of data" not in str(error):
                raise self.error(
                    self._line + used,
                    f"has a quoted value that cannot be read ({error}). "
                    "Close the quote, and double any quote inside it.",
                ) from None
        return self._with_records(text_frame(rows, numbers, wanted), records, wanted), used

    def _parse(self, block: bytes, wanted: Sequence[str], *, opens_regular: bool) -> pl.DataFrame:
        """A row for each line, whatever its number of separators."""
        names = [str(index) for index in range(len(self.header))]
        # Polars reads the number of columns, and any compression, off the first line.
        if not opens_regular:
            block = self._separator.join(names).encode() + b"\n" + block
        return (
            pl.scan_csv(
                block,
                has_header=not opens_regular,
                schema=dict.fromkeys(names, pl.String),
                separator=self._separator,
                quote_char=None,
                truncate_ragged_lines=True,
                # The lossy decoder takes twice as long.
                encoding="utf8" if np.frombuffer(block, np.uint8).max() < 128 else "utf8-lossy",
            )
            .select(pl.col(str(self.header.index(name))).alias(name) for name in wanted)
            .with_row_index(LINE, self._line)
            .collect()
        )

    def _with_records(
        self, batch: pl.DataFrame, records: dict[int, str], wanted: Sequence[str]
    ) -> pl.DataFrame:
        if not (records and self._unescaped):
            return batch
        lines = pl.Series(LINE, list(records), pl.get_index_type())
        cells, failed = self._unescaped.split(list(records.values()), wanted)
        if failed.any():
            number = lines.filter(failed)[0]
            line = records[number].partition("\n")[0]
            raise self._ragged(number, line, line.count(self._separator) + 1)
        return pl.concat([batch, cells.insert_column(0, lines)])

    def _is_filler(self, line: str) -> bool:
        remark = line.startswith(("#", "```")) and line.count(self._separator) < len(self.header)
        return remark or not line.replace(self._separator, "").strip()

    def _ragged(self, number: int, line: str, fields: int) -> InputError:
        remedy = (
            "Export it again with sacct -P and JobName last"
            if self.from_slurm
            else "Quote any value that holds the separator"
        )
        return self.error(
            number,
            f"has {fields} fields where the header has {len(self.header)}: {quote(line)}. "
            f"{remedy}, or remove the line.",
        )
