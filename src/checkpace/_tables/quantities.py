"""Parse numbers and durations in the ways that logs and spreadsheets write them."""

import polars as pl

from checkpace._core import units
from checkpace._tables.cells import Cells
from checkpace._tables.columns import unit_s

LONGEST_ATTEMPT_S = 20 * 365 * 86400.0
LARGEST_JOB = 10_000_000
_CLOCK = r"^(?:(\d+)(?:-| days?,? ))?(?:(\d+):)?(\d+):(\d\d(?:\.\d+)?)$"
_CUT_SHORT = "is cut short by fixed-width output. Export it with sacct -P."


def plain_numbers(cells: Cells, *, amounts: bool = False) -> tuple[pl.Series, pl.Series | None]:
    """Parse the cells that are plain numbers, and also return a mask of the others, if any.

    `amounts` says that the cells may have been written with thousands points, as no time is.
    """
    if cells.values.dtype == pl.String:
        if cells.values.head(20).str.contains(":", literal=True).any():
            # These are clock times. The rules for those also read any number among them.
            return pl.Series(dtype=pl.Float64).clear(len(cells.values)), cells.values.is_not_null()
        # Whole numbers parse twice as fast, and are the rule.
        whole = cells.values.cast(pl.Int64, strict=False)
        if whole.null_count() == cells.values.null_count():
            return whole.cast(pl.Float64), None
    if amounts:
        _refuse_doubtful_points(cells, has_decimal_commas=False)
    numbers = cells.values.cast(pl.Float64, strict=False).fill_nan(None)
    if numbers.null_count() == cells.values.null_count():
        return numbers, None
    return numbers, numbers.is_null() & cells.values.is_not_null()


def _refuse_doubtful_points(cells: Cells, *, has_decimal_commas: bool) -> None:
    """Refuse a number like 1.234 where its point could be marking the thousands."""
    if cells.values.dtype != pl.String:
        return
    if not (has_decimal_commas or cells.table.may_use_decimal_comma):
        return
    doubtful = cells.values.str.contains(r"^\s*[1-9]\d{0,2}\.\d{3}\s*$")
    if not doubtful.any():
        return
    # Another number in the column, such as 1.5, would show that the points are decimal.
    all_are_doubtful = doubtful.sum() == cells.values.str.contains(".", literal=True).sum()
    if has_decimal_commas or all_are_doubtful:
        cells.refuse(
            doubtful, "could have a decimal point or a thousands point. Write plain numbers."
        )


def _formatted_numbers(cells: Cells, written: pl.Series, text: pl.Series) -> pl.Series:
    """Parse numbers with grouped thousands or a decimal comma. Anything else gives null."""
    text = text.str.replace_all(r"(\d)[ '](\d{3})", "${1}${2}")
    grouped = text.str.contains(r"^[1-9]\d{0,2}(,\d{3})+(\.\d*)?$")
    decimal = text.str.contains(r"^(\d+|[1-9]\d{0,2}(\.\d{3})+),\d+$|^[1-9]\d{0,2}(\.\d{3}){2,}$")
    commas_are_decimal = (decimal & ~grouped).any()
    commas_group_thousands = (grouped & ~decimal).any()
    # A number like 1,234 fits both, so the rest of the column must show exactly one of them.
    if commas_are_decimal == commas_group_thousands:
        cells.refuse_texts(
            written.filter(grouped & decimal),
            "could have a decimal comma or a thousands comma. Write plain numbers.",
        )
    if commas_are_decimal:
        _refuse_doubtful_points(cells, has_decimal_commas=True)
        grouped &= ~decimal
    column = pl.col("text")
    return (
        pl.DataFrame({"text": text})
        .select(
            pl.when(grouped)
            .then(column.str.replace_all(",", "", literal=True))
            .when(decimal)
            .then(column.str.replace_all(".", "", literal=True).str.replace(",", "."))
            .otherwise(column)
            .cast(pl.Float64, strict=False)
        )
        .to_series()
    )


def durations(cells: Cells, *, allow_minutes_seconds: bool = False) -> pl.Series:
    """Parse durations as seconds. A bare number is in the unit that ends the column's name.

    "10:30" is refused as ambiguous, unless `allow_minutes_seconds` says how to read it.
    """
    if isinstance(cells.values.dtype, pl.Duration):
        seconds = cells.values.dt.total_microseconds() / 1e6
    else:
        scale = unit_s(cells.name) or 1.0
        seconds, others = plain_numbers(cells, amounts=True)
        seconds *= scale
        if others is not None:
            written, text = cells.distinct(others)
            results = _formatted_durations(cells, written, text, scale, allow_minutes_seconds)
            seconds = seconds.fill_null(cells.to_rows(written, results))
    cells.refuse(seconds < 0, "is negative. Correct or remove that row.")
    cells.refuse(
        seconds > LONGEST_ATTEMPT_S,
        "is over the limit of 20 years. If it is not in seconds, end the column's name with its "
        "unit, as in duration_ms.",
    )
    return seconds


def _formatted_durations(
    cells: Cells, written: pl.Series, text: pl.Series, scale: float, allow_minutes_seconds: bool
) -> pl.Series:
    """Parse clock times like 1-02:03:04, formatted numbers, and words like 1h30m."""
    days, hours, minutes, seconds = text.str.extract_groups(_CLOCK).struct.unnest().cast(pl.Float64)
    is_ambiguous = minutes.is_not_null() & hours.is_null()
    if allow_minutes_seconds:
        is_ambiguous &= days.is_not_null()
    cells.refuse_texts(
        written.filter(is_ambiguous),
        "could be hours and minutes or minutes and seconds. Write it as HH:MM:SS.",
    )
    results = days.fill_null(0) * 86400 + hours.fill_null(0) * 3600 + minutes * 60 + seconds
    if results.has_nulls():
        results = results.fill_null(_formatted_numbers(cells, written, text) * scale)
    if len(rest := results.is_null().arg_true()):
        worded = [units.read_duration(value) for value in text.gather(rest)]
        results = results.scatter(rest, pl.Series(worded, dtype=pl.Float64))
    cells.refuse_texts(written.filter(results.is_null() & text.str.ends_with("+")), _CUT_SHORT)
    cells.refuse_texts(
        written.filter(results.is_null()),
        "is not a duration. Write seconds, [D-]HH:MM:SS or the like of 1h30m, or choose another "
        "column with --column duration=COLUMN.",
    )
    return results


def whole_numbers(cells: Cells) -> pl.Series:
    """Parse whole numbers that are not negative, such as steps and bytes."""
    numbers, others = plain_numbers(cells, amounts=True)
    wrong = "is not a whole number of up to 15 digits. Correct it, or leave it empty."
    if others is not None:
        written, text = cells.distinct(others)
        results = _formatted_numbers(cells, written, text)
        cells.refuse_texts(written.filter(results.is_null()), wrong)
        numbers = numbers.fill_null(cells.to_rows(written, results))
    cells.refuse((numbers < 0) | (numbers > 1e15) | (numbers % 1 != 0), wrong)
    return numbers.cast(pl.Int64)


def job_sizes(cells: Cells, field: str) -> pl.Series:
    """Parse numbers of GPUs or of nodes, which may be fractions."""
    numbers, others = plain_numbers(cells, amounts=True)
    if others is not None:
        written, text = cells.distinct(others)
        # Slurm prints 1024 as 1K.
        results = (text.str.extract(r"^([\d.]+)K$").cast(pl.Float64, strict=False) * 1024).round()
        results = results.fill_null(_formatted_numbers(cells, written, text))
        cells.refuse_texts(
            written.filter(results.is_null()),
            f"is not a number of {field}. Correct it, or choose another column with "
            f"--column {field}=COLUMN, or none with --column {field}=. For a list like "
            "gres/gpu=8,node=1 use --column tres=COLUMN.",
        )
        numbers = numbers.fill_null(cells.to_rows(written, results))
    cells.refuse(
        (numbers < 0) | (numbers > LARGEST_JOB),
        f"is not between 0 and the limit of {LARGEST_JOB:,}. Correct or remove that row.",
    )
    return numbers.cast(pl.Float32)
