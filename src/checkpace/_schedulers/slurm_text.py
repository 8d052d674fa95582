"""Split the text of sacct and sacctmgr, in which a value may hold the separator or a line break.

They escape neither. But only a few columns hold what users type, and the others have known shapes,
so a pattern for the whole record finds where each value ends.
"""

import re
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from checkpace._tables.columns import key
from checkpace._tables.delimited import DelimitedTable, LineBlock
from checkpace._tables.fixed_width import FixedWidthTable
from checkpace._tables.header import Header
from checkpace._tables.table import LINE

FREE_TEXT_COLUMNS = frozenset(
    {"jobname", "comment", "admincomment", "systemcomment", "constraints", "workdir"}
    | {"submitline", "extra", "stdin", "stdout", "stderr", "container"}
)
"""The keys of the columns that hold whatever a user typed."""
_SHORTEST_TEXT, _LONGEST_TEXT = "(?s:.*?)", "(?s:.*)"
_SHAPES = {
    "jobid jobidraw": r"\d[\w.+]*(?:\[[^\]\n]*\])?",
    "state": r"[A-Za-z_+*~$#@!%^-]+(?: by \d+)?",
    "systemcpu usercpu totalcpu": r"[\d-]+:[\d:.]+",
    "exitcode derivedexitcode": r"(?:\d+:\d+)?",
    "elapsed elapsedraw suspended nnodes allocnodes alloccpus ncpus": r"[\d:.KM-]*",
}
_SHAPES_WITH_COMMAS = {
    # A list opens with billing or cpu, which tells two neighbouring lists apart.
    "alloctres reqtres": r"(?:(?:billing=\d+,)?\w[^,=]*=[^,]*(?:,(?:[^bc,]|bb)[^,=]*=[^,]*)*)?",
    "nodelist": r"(?:[^,\[]|\[[^\]]*\])*(?:,(?:[^,\[]|\[[^\]]*\])+)*?",
    "flags partition allocgres reqgres": r"[^\n]*?",
}


class SacctFixedWidth(FixedWidthTable):
    """The aligned columns that sacct prints by default."""

    format = "sacct"
    may_repeat_columns = True


class SacctText(DelimitedTable):
    """The output of `sacct -P` or `-p`, with any `--delimiter`."""

    format = "sacct"
    may_repeat_columns = True
    may_use_decimal_comma = True
    ragged_remedy = "Export it again with sacct -P and JobName last"
    free_text_columns: Collection[str] = FREE_TEXT_COLUMNS

    def __init__(self, name: str, header: Header, blocks: Iterable[bytes]) -> None:
        super().__init__(name, header, blocks)
        self._header_is_quoted = '"' in header.text
        self._pattern = _RecordPattern(self.header, self._separator, self.free_text_columns)
        self._unsplit: dict[int, str] = {}
        """The current block's records that only the pattern can split, by their line numbers."""

    def _has_quoted_values(self, data: bytes) -> bool:
        """Tell a spreadsheet's quotes from those that are part of some job's name."""
        if b'"' not in data:
            return False
        if self._header_is_quoted:
            return True
        if self._separator not in ",;\t":
            return False
        separator = re.escape(self._separator.encode())
        value = rb'(?:"(?:[^"]|"")*+"|(?!")[^%b]*+)' % separator
        well_quoted = re.compile(rb"%b(?:%b%b)*" % (value, separator, value))
        return all(well_quoted.fullmatch(line) for line in data.split(b"\n") if b'"' in line)

    def _read_quoted(self, block: LineBlock, wanted: Sequence[str]) -> tuple[pl.DataFrame, int]:
        batch, lines_used = super()._read_quoted(block, wanted)
        return self._add_unsplit(batch, wanted), lines_used

    def _take_ragged_row(self, number: int, line: str, fields: int) -> None:
        if fields < len(self.header):
            raise self._ragged_error(number, line, fields)
        self._unsplit[number] = line

    def _read_unquoted(self, block: LineBlock, wanted: Sequence[str]) -> tuple[pl.DataFrame, int]:
        batch, is_regular = self._parse_lines(block, wanted)
        if self._pattern.only_last_is_free and not is_regular.all():
            is_regular[self._restore_last_values(batch, block)] = True
        if is_regular.all():
            return batch, len(block)
        lines_used = self._gather_records(block, is_regular)
        return self._add_unsplit(batch.filter(is_regular), wanted), lines_used

    def _restore_last_values(self, batch: pl.DataFrame, block: LineBlock) -> NDArray[np.intp]:
        """Give the last column all that follows it on a line, and return the rows that changed.

        This is the usual repair. It changes one column in place, where the pattern copies them all.
        """
        rows = np.flatnonzero(block.separators >= len(self.header))
        name = self.header[-1]
        if len(rows) and name in batch:
            splits = len(self.header) - 1
            values = [block.line(row).split(self._separator, splits)[-1] for row in rows.tolist()]
            batch.replace_column(batch.get_column_index(name), batch[name].scatter(rows, values))
        return rows

    def _gather_records(self, block: LineBlock, is_regular: NDArray[np.bool_]) -> int:
        """Join the irregular lines into records, and clear `is_regular` for every line they take.

        Return the number of lines used. That is fewer than all if the block ends within a record.
        """
        needed = len(self.header) - 1
        last = -1
        for first in np.flatnonzero(~is_regular).tolist():
            if first <= last:
                continue
            last, line = first, block.line(first)
            separators = int(block.separators[first])
            if self._is_blank_or_comment(line) or self._pattern.continues_last_value(line):
                self.other_lines += 1
                continue
            if not self._pattern.begins_record(line):
                raise self._ragged_error(block.first_line + first, line, separators + 1)
            while separators < needed and last + 1 < len(block):
                last += 1
                separators += int(block.separators[last])
            if separators < needed:
                is_regular[first:] = False
                return int(first)
            record = "\n".join(map(block.line, range(first, last + 1)))
            self._unsplit[block.first_line + first] = record
            is_regular[first : last + 1] = False
            self.other_lines += last - first
        return len(block)

    def _add_unsplit(self, batch: pl.DataFrame, wanted: Sequence[str]) -> pl.DataFrame:
        """Split the records that were set aside, and append them to the batch."""
        records, self._unsplit = self._unsplit, {}
        if not records:
            return batch
        lines = pl.Series(LINE, list(records), pl.get_index_type())
        cells, failed = self._pattern.split(list(records.values()), wanted)
        if failed.any():
            number = lines.filter(failed)[0]
            line = records[number].partition("\n")[0]
            raise self._ragged_error(number, line, line.count(self._separator) + 1)
        return pl.concat([batch, cells.insert_column(0, lines)])


class _RecordPattern:
    """The shape of a whole record under one header. A "free" column may hold any text."""

    def __init__(self, header: Sequence[str], separator: str, free_keys: Collection[str]) -> None:
        self._header = list(header)
        self._separator = separator
        self._free = [index for index, name in enumerate(header) if key(name) in free_keys]
        self._last = len(header) - 1
        self.only_last_is_free = self._free == [self._last] and separator != ","
        """Whether any separator beyond the header's must belong to the last value."""

        escaped = rf"\x{ord(separator):02x}"
        if separator == ",":
            shapes = _SHAPES | _SHAPES_WITH_COMMAS
        else:
            shapes = _SHAPES | {"alloctres reqtres": rf"(?:[^={escaped}\n]+=[^{escaped}\n]*)?"}
        by_key = {name: shape for names, shape in shapes.items() for name in names.split()}
        by_key |= dict.fromkeys(free_keys, _SHORTEST_TEXT)
        self._shapes = [by_key.get(key(name), rf"[^{escaped}\n]*") for name in header]
        self._regex = "^" + escaped.join(f"({shape})" for shape in self._shapes) + "$"

    def begins_record(self, line: str) -> bool:
        """Tell whether this can be a whole record, or the first line of one."""
        cells = line.split(self._separator)
        if len(cells) > self._last:
            return True
        reached = [index for index in self._free if index < min(len(cells), self._last)]
        return bool(reached) and self._opens_like_a_record(cells[: reached[0]])

    def continues_last_value(self, line: str) -> bool:
        """Tell whether this is the rest of the last value of the line above."""
        if self._last not in self._free or self.begins_record(line):
            return False
        cells = line.split(self._separator)
        # A record that was cut short is an error, and not part of a job's name.
        return len(cells) < 3 or not self._opens_like_a_record(cells[:-1])

    def split(self, records: list[str], wanted: Sequence[str]) -> tuple[pl.DataFrame, pl.Series]:
        """Return the wanted values, and which records could not be split."""
        text = pl.Series(records)
        cells = text.str.extract_groups(self._regex).struct.unnest()
        failed = cells.to_series(0).is_null()
        if len(self._free) > 1:
            # A surplus could belong to either of two free values, and shift what lies between.
            greedy = self._regex.replace(_SHORTEST_TEXT, _LONGEST_TEXT)
            other = text.str.extract_groups(greedy).struct.unnest()
            for index in set(map(self._header.index, wanted)).difference(self._free):
                failed |= cells.to_series(index).ne_missing(other.to_series(index))
        values = (pl.nth(self._header.index(name)).replace("", None).alias(name) for name in wanted)
        return cells.select(values), failed

    def _opens_like_a_record(self, cells: list[str]) -> bool:
        return all(map(re.fullmatch, self._shapes, cells[:8]))
