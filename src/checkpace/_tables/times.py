"""Times as logs spell them, as seconds since the epoch."""

import polars as pl

from checkpace._core.errors import InputError, quote
from checkpace._core.vocabulary import DAY
from checkpace._tables.cells import Cells
from checkpace._tables.columns import unit_s
from checkpace._tables.quantities import plain_numbers

EARLIEST_DATE_S = 1e8
"""Smaller times are taken as offsets from the start of a trace."""
_LATEST_S = 5e9
_FEWEST_TO_TELL = 5

_CLOCKS = (
    " %H:%M:%S%.f",
    " %H:%M:%S%.f%#z",
    " %H:%M",
    " %H:%M%#z",
    " %I:%M:%S %p",
    " %I:%M %p",
    "",
)
_PLAIN_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d %Y")
_DAY_FIRST = ("%d/%m/%Y", "%d-%m-%Y", "%d/%m/%y")
_MONTH_FIRST = ("%m/%d/%Y", "%m-%d-%Y", "%m/%d/%y")
_HOW = "Give its pattern, as in --date-format '%d/%m/%Y %H:%M'."


class Clock:
    """Reads one file's times, and remembers what its earlier rows settled."""

    def __init__(self, date_format: str | None) -> None:
        self.has_zone = False
        self._format = date_format
        self._orders = [_DAY_FIRST, _MONTH_FIRST]

    def read(self, cells: Cells) -> pl.Series:
        if cells.values.dtype in (pl.Datetime, pl.Date):
            self.has_zone |= getattr(cells.values.dtype, "time_zone", None) is not None
            seconds = _seconds(cells.values)
        elif self._format:
            seconds = self._spelled(cells, None)
        else:
            _refuse_rounded(cells)
            numbers, others = plain_numbers(cells)
            seconds = self._from_numbers(cells, numbers)
            if others is not None and others.sum() > len(others) / 2:
                # Slurm's own spelling, tried on every row before the slower search.
                seconds = seconds.fill_null(_parse(cells.values, "%Y-%m-%dT%H:%M:%S"))
                others &= seconds.is_null()
            if others is not None and others.any():
                seconds = seconds.fill_null(self._spelled(cells, others))
        least, most = seconds.min(), seconds.max()
        if not (isinstance(least, float) and isinstance(most, float)):
            return seconds
        if least < -86400 or most > _LATEST_S:
            wrong = (seconds < -86400) | (seconds > _LATEST_S)
            cells.refuse(wrong, f"is not a plausible time. {_HOW}")
        if least <= 86400 and most > EARLIEST_DATE_S:
            # Databases write the epoch for "never".
            seconds = seconds.set((seconds.abs() <= 86400).fill_null(False), None)
        return seconds

    def _from_numbers(self, cells: Cells, numbers: pl.Series) -> pl.Series:
        largest = numbers.max()
        if not isinstance(largest, float):
            return numbers
        scale = unit_s(cells.name)
        if scale is None:
            if largest <= 55_000 and not (numbers < 36_000).any() and (numbers % 1 > 0).any():
                cells.refuse(
                    numbers.is_not_null(),
                    "looks like a spreadsheet's serial date. Format the column as a date and "
                    "time; if these are seconds, end its name with _s.",
                )
            if 1.97e13 <= largest <= 2.1e13 and not (numbers < 1.97e13).any():
                return _parse(numbers.cast(pl.Int64).cast(pl.String), "%Y%m%d%H%M%S")
            scale = next((1e3**-power for power in (3, 2, 1) if largest > 1e8 * 1e3**power), 1.0)
            if scale < 1:
                cells.refuse(
                    numbers.is_between(EARLIEST_DATE_S, EARLIEST_DATE_S / scale),
                    "is in another unit than the column's other times. Write them all in one.",
                )
        self.has_zone = True
        return numbers * scale

    def _spelled(self, cells: Cells, among: pl.Series | None) -> pl.Series:
        written, text = cells.distinct(among)
        if self._format:
            try:
                results = _parse(text, self._format)
            except pl.exceptions.PolarsError as error:
                raise InputError(
                    f"--date-format {quote(self._format)} cannot be used ({error}). {_HOW}"
                ) from None
        else:
            text = text.str.replace(r"(\d)T(\d)", "${1} ${2}").str.replace(r" ?(Z|UTC|GMT)$", "+00")
            text = text.str.replace_all(", ", " ", literal=True).str.replace(" ([+-])", "${1}")
            results = text.cast(pl.Float64, strict=False).fill_nan(None)
            results = _first_match(text, _PLAIN_DATES, self._from_numbers(cells, results))
            if results.has_nulls():
                results = self._day_and_month(cells, written, text, results)
        self.has_zone |= bool(text.str.contains(r":\d\d(\.\d+)?[+-]\d\d").any())
        problem = f"is not a date and time. {_HOW}"
        if self._format:
            problem = f"does not match --date-format, which must also find a year. {_HOW}"
        cells.refuse_texts(written.filter(results.is_null()), problem)
        return cells.spread(written, results)

    def _day_and_month(
        self, cells: Cells, written: pl.Series, text: pl.Series, known: pl.Series
    ) -> pl.Series:
        readings = {order: _first_match(text, order, known) for order in self._orders}
        fewest = min(reading.null_count() for reading in readings.values())
        self._orders = [order for order in self._orders if readings[order].null_count() == fewest]
        first, last = readings[self._orders[0]], readings[self._orders[-1]]
        cells.refuse_texts(
            written.filter(first != last), f"could have the day or the month first. {_HOW}"
        )
        return first


def are_whole(times: pl.Series, unit_s: float) -> bool:
    """Whether they were cut to that unit, going by the first thousand."""
    some = times.head(1000).drop_nulls()
    return len(some) >= _FEWEST_TO_TELL and bool((some % unit_s == 0).all())


def are_dates_only(times: pl.Series) -> bool:
    return are_whole(times, DAY) and bool((times.head(1000) > EARLIEST_DATE_S).any())


def _refuse_rounded(cells: Cells) -> None:
    if cells.values.dtype == pl.String and "E+" in "".join(filter(None, cells.values.head(20))):
        rounded = cells.values.head(20).str.contains(r"^\d[.,]\d{1,5}E\+(?:09|12)$")
        if 2 * rounded.sum() > len(rounded):
            cells.refuse(
                rounded,
                "is a time that a spreadsheet has rounded to its first digits. Give the export "
                "as it was before it was opened.",
            )


def _first_match(text: pl.Series, dates: tuple[str, ...], results: pl.Series) -> pl.Series:
    for pattern in (date + clock for date in dates for clock in _CLOCKS):
        if len(rest := results.is_null().arg_true()) == 0:
            break
        found = _parse(text.gather(rest), pattern)
        # "%Y" also takes two digits, and makes them a year of the first century.
        results = results.clone().scatter(rest, found.set((found < -86400).fill_null(False), None))
    return results


def _parse(text: pl.Series, pattern: str) -> pl.Series:
    return _seconds(text.str.to_datetime(pattern, time_unit="us", strict=False, cache=False))


def _seconds(times: pl.Series) -> pl.Series:
    return times.dt.epoch("us") / 1e6
