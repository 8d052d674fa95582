"""The aligned columns that sacct and sacctmgr print by default."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from operator import itemgetter

import polars as pl

from checkpace._core.errors import quote
from checkpace._tables.header import Header
from checkpace._tables.table import LINE, Table, text_frame


class FixedWidth(Table):
    def __init__(self, name: str, header: Header, blocks: Iterable[bytes]) -> None:
        super().__init__(name, header.names)
        self.from_slurm = header.from_slurm
        self.format = "sacct" if self.from_slurm else "table"
        self.other_lines = header.lines
        self._blocks = blocks
        self._first = header.lines + 1
        self._spans = header.spans
        self._width = header.spans[-1][1]
        self._gaps = itemgetter(*(left[1] for left, _ in pairwise(header.spans)), self._width)

    def batches(self, wanted: Sequence[str]) -> Iterator[pl.DataFrame]:
        cuts = [slice(*self._spans[self.header.index(name)]) for name in wanted]
        number, held = self._first, None
        for block in self._blocks:
            rows, numbers = [], []
            for line in block.split(b"\n")[:-1]:
                number += 1
                if held is not None:
                    line, held = held + b"\n" + line, None
                    self.other_lines += 1
                if not line.strip(b" -`"):
                    self.other_lines += 1
                elif self._breaks_off(line):
                    held = line
                else:
                    numbers.append(number - 1 - line.count(b"\n"))
                    rows.append(self._cells(line, cuts, numbers[-1]))
            yield text_frame(rows, numbers, wanted).with_columns(
                pl.exclude(LINE).str.strip_chars().replace("", None)
            )
        if held is not None:
            raise self.error(number - 1, "is cut short. Export it again, or remove that line.")

    def _breaks_off(self, line: bytes) -> bool:
        """Whether the line stops inside a value, as it does where a job's name holds a newline.

        A line whose trailing spaces were trimmed stops at a column's end, or in the last one.
        """
        length = len(line)
        return length < self._spans[-1][0] and all(length != end for _, end in self._spans)

    def _cells(self, line: bytes, cuts: list[slice], number: int) -> list[str]:
        # Slurm pads by bytes; an editor that aligned the file again has padded by characters.
        if set(self._gaps(line.ljust(self._width + 1))) == {ord(" ")}:
            return [line[cut].decode(errors="replace") for cut in cuts]
        text = line.decode(errors="replace")
        if set(self._gaps(text.ljust(self._width + 1))) == {" "}:
            return [text[cut] for cut in cuts]
        raise self.error(
            number,
            f"does not line up with the header: {quote(text)}. Export it again with sacct -P.",
        )
