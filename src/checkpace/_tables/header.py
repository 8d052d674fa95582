"""Find a text table's header, below any title, and the separator that it uses."""

import csv
import re
from collections.abc import Iterable
from dataclasses import dataclass

from checkpace._core.errors import InputError, quote
from checkpace._tables.columns import NotJobs, known_names

MOST_TITLE_LINES = 200
MOST_COLUMNS = 2000
_BEYOND_DOUBT = 4
"""This many known names above rows that line up end the search."""
_RULE = re.compile(r"-+( -+)+ *")


@dataclass(frozen=True)
class Header:
    names: list[str]
    lines: int
    """How many lines come before the first row."""
    text: str
    separator: str = ""
    spans: tuple[tuple[int, int], ...] = ()
    """The columns' offsets, where the table has fixed widths."""

    @property
    def from_slurm(self) -> bool:
        names = {name.casefold() for name in self.names}
        return bool(names & {"jobid", "jobidraw", "alloctres", "elapsedraw", "nnodes"})

    @property
    def unescaped(self) -> bool:
        """Whether sacct or sacctmgr wrote it, neither of which quotes or escapes a value."""
        return self.from_slurm or {"NodeName", "TimeStart"} <= set(self.names)


def find_header(name: str, block: bytes, mapped: Iterable[str]) -> Header:
    lines = block.decode(errors="replace").split("\n", MOST_TITLE_LINES + 1)[:-1]
    best, best_score = None, 1.0
    for number, line in enumerate(lines):
        for header in _readings(line, lines[number + 1 : number + 2], number):
            score: float = known_names(header.names, mapped)
            # A title may mention columns too, but the rows below it do not line up with it.
            if score > 1 and not _lines_up(header, lines[header.lines : header.lines + 20]):
                score = 1.5
            if score > best_score:
                best, best_score = header, score
        if best and best_score >= _BEYOND_DOUBT:
            break
    if best is None:
        number, first = next(
            ((n, line) for n, line in enumerate(lines, 1) if line.strip()), (1, "")
        )
        raise NotJobs(
            f"{name}: has no header row that checkpace recognises; line {number} is "
            f"{quote(first, 70)}. Export it with its header (sacct without -n), or name your "
            "columns, as in --column state=NAME --column duration=NAME --column gpus=NAME."
        )
    if len(best.names) > MOST_COLUMNS:
        raise InputError(f"{name}: has over {MOST_COLUMNS:,} columns, the limit. Export fewer.")
    return best


def _readings(line: str, following: list[str], number: int) -> Iterable[Header]:
    if following and _RULE.fullmatch(following[0]):
        spans = tuple(match.span() for match in re.finditer("-+", following[0]))
        yield Header([line[a:b].strip() for a, b in spans], number + 2, line, spans=spans)
        return
    # sacct takes any text as its --delimiter, so the line itself must say which it is.
    marks = (run.strip(" ") or " " for run in re.findall(r'[^\w"]+', line[:500]))
    for separator in list(dict.fromkeys([*marks, *"|,\t;"]))[:20]:
        if separator not in line:
            continue
        cells = line.split(separator, MOST_COLUMNS)
        if len(separator) == 1 and '"' in line and len(line) < csv.field_size_limit():
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        yield Header([cell.strip() for cell in cells], number + 1, line, separator)


def _lines_up(header: Header, rows: list[str]) -> bool:
    counts = [row.count(header.separator) for row in rows if row.strip()]
    enough = sum(count >= len(header.names) - 1 for count in counts)
    return bool(header.spans) or 2 * enough >= len(counts)
