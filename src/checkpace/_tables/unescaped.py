"""Split sacct records in which a value holds the separator or a line break.

sacct escapes neither. But only a few columns hold what users type, and the others have known
shapes, so a pattern for the whole record finds where each value ends.
"""

import re
from collections.abc import Sequence

import polars as pl

from checkpace._tables.columns import key

_TYPED_BY_USERS = frozenset(
    {"jobname", "comment", "admincomment", "systemcomment", "constraints", "workdir"}
    | {"submitline", "extra", "stdin", "stdout", "stderr", "container"}
)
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


class Unescaped:
    def __init__(self, header: Sequence[str], separator: str) -> None:
        self._header = list(header)
        self._separator = separator
        # In sacctmgr's events an administrator types the reason; in sacct Slurm picks it.
        typed = _TYPED_BY_USERS | ({"reason"} if "TimeStart" in header else set())
        self._free = [i for i, name in enumerate(header) if key(name) in typed]
        # sacct -p ends each line with a separator, which gives a last column with no name.
        self._last = len(header) - 1
        self.spills_into_last = self._free == [self._last] and separator != ","
        """Whether any separator beyond the header's belongs to the last value."""
        mark = rf"\x{ord(separator):02x}"
        lists = {"alloctres reqtres": rf"(?:[^={mark}\n]+=[^{mark}\n]*)?"}
        shapes = _SHAPES | (_SHAPES_WITH_COMMAS if separator == "," else lists)
        by_name = {name: shape for names, shape in shapes.items() for name in names.split()}
        self._shapes = [
            "(?s:.*?)" if i in self._free else by_name.get(key(name), rf"[^{mark}\n]*")
            for i, name in enumerate(header)
        ]
        self._pattern = "^" + mark.join(f"({shape})" for shape in self._shapes) + "$"

    def begins(self, line: str) -> bool:
        """Whether this can be a whole record, or the first line of one."""
        cells = line.split(self._separator)
        if len(cells) > self._last:
            return True
        first = next((i for i in self._free if i < min(len(cells), self._last)), None)
        return first is not None and self._opens_like_a_record(cells[:first])

    def continues(self, line: str) -> bool:
        """Whether this is the rest of the last value of the line above."""
        if self._last not in self._free or self.begins(line):
            return False
        cells = line.split(self._separator)
        # A record that was cut short is an error, not part of a job's name.
        return len(cells) < 3 or not self._opens_like_a_record(cells[:-1])

    def split(self, records: list[str], wanted: Sequence[str]) -> tuple[pl.DataFrame, pl.Series]:
        """The wanted values, and which records could not be split."""
        cells = pl.Series(records).str.extract_groups(self._pattern).struct.unnest()
        failed = cells.to_series(0).is_null()
        if len(self._free) > 1:
            # The surplus could belong to either of two typed values, and shift what lies between.
            greedy = self._pattern.replace("(?s:.*?)", "(?s:.*)")
            other = pl.Series(records).str.extract_groups(greedy).struct.unnest()
            for index in set(map(self._header.index, wanted)).difference(self._free):
                failed |= cells.to_series(index).ne_missing(other.to_series(index))
        columns = (
            pl.nth(self._header.index(name)).replace("", None).alias(name) for name in wanted
        )
        return cells.select(columns), failed

    def _opens_like_a_record(self, cells: list[str]) -> bool:
        return all(map(re.fullmatch, self._shapes, cells[:8]))
