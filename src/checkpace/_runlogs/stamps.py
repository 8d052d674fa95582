"""The times in a log's lines."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime

import polars as pl

from checkpace._core.vocabulary import DAY
from checkpace._tables.cells import Cells
from checkpace._tables.table import Table
from checkpace._tables.times import Clock

_MONTHS = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split()  # noqa: SIM905
_MONTH = "|".join(_MONTHS)
_CLOCK = r"\d\d?:\d\d:\d\d(?:[.,]\d{1,9})?"
_STAMP = re.compile(
    rf"(?<![\w/.-])(?:(?P<dated>(?:\d{{1,4}}[-/.]\d\d?[-/.]\d{{1,4}}|\d\d? (?:{_MONTH}) \d{{4}})"
    rf"(?:T|,? ){_CLOCK}(?: [AP]M|Z| ?[+-]\d\d:?\d\d| UTC)?)"
    # As glog and syslog write it, with no year.
    rf"|(?:[IWEF](?P<month>[01]\d)|(?P<name>{_MONTH}) +)(?P<day>\d\d?) (?P<clock>{_CLOCK}))"
    r"|^\W{0,3}(?:\"?(?:time|timestamp|ts)\"?[:=] ?)?(?P<epoch>1\d{9}(?:\d{3})?(?:\.\d+)?)\b"
)
_REACH = 200
_SHAPE = str.maketrans("123456789", "000000000")


class Stamps:
    """One file's. They are parsed together, so that a day and a month can be told apart."""

    def __init__(self, name: str, date_format: str | None, written_s: float) -> None:
        self.clock = Clock(date_format)
        self._name = name
        self._written = datetime.fromtimestamp(written_s + 2 * DAY, UTC)

    def find(self, line: str) -> str | None:
        if not (found := _STAMP.search(line, 0, _REACH)):
            return None
        if text := found["dated"] or found["epoch"]:
            return text
        month = int(found["month"] or _MONTHS.index(found["name"]) + 1)
        day, written = int(found["day"]), self._written
        year = written.year - ((month, day) > (written.month, written.day))
        return f"{year}-{month:02}-{day:02} {found['clock']}"

    def seconds(self, texts: Sequence[str | None], lines: Sequence[int]) -> list[float | None]:
        values = pl.Series("the time", texts, pl.String).str.replace(r"(:\d\d),(\d)", "${1}.${2}")
        cells = Cells(Table(self._name, []), values, pl.Series(lines, dtype=pl.Int64))
        return self.clock.read(cells).to_list()


def shape(stamp: str) -> str:
    """Lines of another shape come from another logger, which may keep another zone."""
    return stamp.translate(_SHAPE)
