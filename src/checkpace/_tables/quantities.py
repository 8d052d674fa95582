"""Numbers, durations and job sizes as logs spell them."""

import polars as pl

from checkpace._core import units
from checkpace._tables.cells import Cells
from checkpace._tables.columns import key, unit_s

LONGEST_ATTEMPT_S = 20 * 365 * 86400.0
LARGEST_JOB = 10_000_000
_CLOCK = r"^(?:(\d+)(?:-| days?,? ))?(?:(\d+):)?(\d+):(\d\d(?:\.\d+)?)$"
_CUT = "is cut short by fixed-width output. Export it with sacct -P."


def plain_numbers(cells: Cells, *, amounts: bool = False) -> tuple[pl.Series, pl.Series | None]:
    """The cells that are plain numbers, and which hold something else, if any do.

    `amounts` may have been written with thousands points, which times never are.
    """
    if cells.values.dtype == pl.String:
        if cells.values.head(20).str.contains(":", literal=True).any():
            # A column of clock times, whose rules also read any number among them.
            return pl.Series(dtype=pl.Float64).clear(len(cells.values)), cells.values.is_not_null()
        # Whole numbers parse twice as fast, and are the rule.
        whole = cells.values.cast(pl.Int64, strict=False)
        if whole.null_count() == cells.values.null_count():
            return whole.cast(pl.Float64), None
    if amounts:
        _refuse_doubtful_points(cells, commas=False)
    numbers = cells.values.cast(pl.Float64, strict=False).fill_nan(None)
    if numbers.null_count() == cells.values.null_count():
        return numbers, None
    return numbers, numbers.is_null() & cells.values.is_not_null()


def _refuse_doubtful_points(cells: Cells, commas: bool) -> None:
    if cells.values.dtype != pl.String or not (commas or cells.table.decimal_comma):
        return
    doubtful = cells.values.str.contains(r"^\s*[1-9]\d{0,2}\.\d{3}\s*$")
    if not doubtful.any():
        return
    if commas or doubtful.sum() == cells.values.str.contains(".", literal=True).sum():
        cells.refuse(
            doubtful, "could have a decimal point or a thousands point. Write plain numbers."
        )


def _spelled_numbers(cells: Cells, written: pl.Series, text: pl.Series) -> pl.Series:
    """Numbers with grouped thousands or a decimal comma; null for anything else."""
    text = text.str.replace_all(r"(\d)[ '](\d{3})", "${1}${2}")
    grouped = text.str.contains(r"^[1-9]\d{0,2}(,\d{3})+(\.\d*)?$")
    decimal = text.str.contains(r"^(\d+|[1-9]\d{0,2}(\.\d{3})+),\d+$|^[1-9]\d{0,2}(\.\d{3}){2,}$")
    commas_are_decimal = (decimal & ~grouped).any()
    if commas_are_decimal == (grouped & ~decimal).any():
        cells.refuse_texts(
            written.filter(grouped & decimal),
            "could have a decimal comma or a thousands comma. Write plain numbers.",
        )
    if commas_are_decimal:
        _refuse_doubtful_points(cells, commas=True)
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


def durations(cells: Cells) -> pl.Series:
    """Seconds. A bare number is in the unit that ends the column's name, or else in seconds."""
    if isinstance(cells.values.dtype, pl.Duration):
        seconds = cells.values.dt.total_microseconds() / 1e6
    else:
        scale = unit_s(cells.name) or 1.0
        seconds, others = plain_numbers(cells, amounts=True)
        seconds *= scale
        if others is not None:
            written, text = cells.distinct(others)
            results = _spelled_durations(cells, written, text, scale)
            seconds = seconds.fill_null(cells.spread(written, results))
    cells.refuse(seconds < 0, "is negative. Correct or remove that row.")
    cells.refuse(
        seconds > LONGEST_ATTEMPT_S,
        "is over the limit of 20 years. If it is not in seconds, end the column's name with its "
        "unit, as in duration_ms.",
    )
    return seconds


def _spelled_durations(
    cells: Cells, written: pl.Series, text: pl.Series, scale: float
) -> pl.Series:
    days, hours, minutes, seconds = text.str.extract_groups(_CLOCK).struct.unnest().cast(pl.Float64)
    as_slurm = cells.table.from_slurm and key(cells.name) in ("elapsed", "suspended")
    two_parts = minutes.is_not_null() & hours.is_null()
    cells.refuse_texts(
        written.filter(two_parts & days.is_not_null() if as_slurm else two_parts),
        "could be hours and minutes or minutes and seconds. Write it as HH:MM:SS.",
    )
    results = days.fill_null(0) * 86400 + hours.fill_null(0) * 3600 + minutes * 60 + seconds
    if results.has_nulls():
        results = results.fill_null(_spelled_numbers(cells, written, text) * scale)
    if len(rest := results.is_null().arg_true()):
        worded = [units.read_duration(each) for each in text.gather(rest)]
        results = results.scatter(rest, pl.Series(worded, dtype=pl.Float64))
    cells.refuse_texts(written.filter(results.is_null() & text.str.ends_with("+")), _CUT)
    cells.refuse_texts(
        written.filter(results.is_null()),
        "is not a duration. Write seconds, [D-]HH:MM:SS or the like of 1h30m, or choose another "
        "column with --column duration=COLUMN.",
    )
    return results


def whole_numbers(cells: Cells) -> pl.Series:
    numbers, others = plain_numbers(cells, amounts=True)
    wrong = "is not a whole number of up to 15 digits. Correct it, or leave it empty."
    if others is not None:
        written, text = cells.distinct(others)
        results = _spelled_numbers(cells, written, text)
        cells.refuse_texts(written.filter(results.is_null()), wrong)
        numbers = numbers.fill_null(cells.spread(written, results))
    cells.refuse((numbers < 0) | (numbers > 1e15) | (numbers % 1 != 0), wrong)
    return numbers.cast(pl.Int64)


def counts(cells: Cells, field: str) -> pl.Series:
    numbers, others = plain_numbers(cells, amounts=True)
    if others is not None:
        written, text = cells.distinct(others)
        # Slurm prints 1024 as 1K.
        results = (text.str.extract(r"^([\d.]+)K$").cast(pl.Float64, strict=False) * 1024).round()
        results = results.fill_null(_spelled_numbers(cells, written, text))
        cells.refuse_texts(
            written.filter(results.is_null()),
            f"is not a number of {field}. Correct it, or choose another column with "
            f"--column {field}=COLUMN, or none with --column {field}=. For a list like "
            "gres/gpu=8,node=1 use --column tres=COLUMN.",
        )
        numbers = numbers.fill_null(cells.spread(written, results))
    cells.refuse(
        (numbers < 0) | (numbers > LARGEST_JOB),
        f"is not between 0 and the limit of {LARGEST_JOB:,}. Correct or remove that row.",
    )
    return numbers.cast(pl.Float32)


def resources(cells: Cells) -> pl.DataFrame:
    """GPUs and nodes from "gres/gpu:h100=4,gres/gpu=4,node=1", or from the older "gpu:h100:4".

    The untyped count already includes the typed ones. A list that was cut short with "+" gives
    only the counts that it holds whole.
    """
    written, text = cells.distinct()
    # Some old releases print the GPU plugin's number in place of its name.
    whole = pl.col("text").str.to_lowercase().str.replace(r"\b7696487:", "gpu:")

    def one(pattern: str) -> pl.Expr:
        count, thousands = (whole.str.extract(f"(?:^|,){pattern}(k?)(?:,|$)", n) for n in (1, 2))
        return count.cast(pl.Float32) * pl.when(thousands == "k").then(1024).otherwise(1).cast(
            pl.Float32
        )

    typed = (
        whole.str.extract_all(r"(?:gres/gpu:[^=,]+=|\bgpu:(?:[^:,=]+:)?)\d+(?:,|\(|$)")
        .list.eval(pl.element().str.extract(r"(\d+)\D?$").cast(pl.Float32))
        .list.sum()
    )
    sizes = pl.DataFrame({"text": text}).select(
        gpus=one(r"(?:gres/)?gpu=(\d+)").fill_null(pl.when(~whole.str.ends_with("+")).then(typed)),
        nodes=one(r"node=(\d+)"),
    )
    cells.refuse_texts(
        written.filter(~text.str.contains("[=:+]") | (sizes.max_horizontal() > LARGEST_JOB)),
        "is not a list of resources like gres/gpu=8,node=1. Name the column that holds the size "
        "with --column gpus=COLUMN or --column nodes=COLUMN.",
    )
    return sizes[cells.spread(written, pl.int_range(len(written), eager=True))]
