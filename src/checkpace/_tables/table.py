"""What each format's reader hands on: named columns in batches, and an account of its lines."""

from collections import Counter
from collections.abc import Iterator, Sequence

import polars as pl

from checkpace._core.errors import InputError
from checkpace._core.findings import Finding
from checkpace._tables.large import rebuilt

LINE = "\0line"
"""The column that holds each row's place in its file."""

BATCH_ROWS = 100_000


class Table:
    format = "table"
    place = "line"
    from_slurm = False
    decimal_comma = False
    """Whether the file's separator or source hints that "1.234" may be a thousand and more."""
    joined = False
    """Whether the header comes again, as in exports joined with `cat`."""
    shows_requeues = False
    """Whether the export is known to hold every run of a requeued job."""
    window_start_s: float | None = None
    label_columns: Sequence[str] = ()
    """Further columns for --by and --where, which are never taken for a field."""

    def __init__(self, name: str, header: Sequence[str]) -> None:
        self.name = name
        self.header = list(header)
        self.rows = 0
        self.other_lines = 0
        self.left_out: Counter[str] = Counter()
        self.findings: list[Finding] = []

    def batches(self, wanted: Sequence[str]) -> Iterator[pl.DataFrame]:
        """Frames with `LINE` and the `wanted` columns, as text or as numbers."""
        raise NotImplementedError

    def error(self, line: int, message: str) -> InputError:
        return InputError(f"{self.name}, {self.place} {line}: {message}")

    def leave_out(self, reason: str, count: int = 1) -> None:
        """Account for rows that no batch will hold."""
        self.rows += count
        self.left_out[reason] += count

    def without(self, batch: pl.DataFrame, unwanted: pl.Series, reason: str) -> pl.DataFrame:
        return without(batch, unwanted, reason, self.left_out)


def without(
    frame: pl.DataFrame, unwanted: pl.Series, reason: str, left_out: Counter[str]
) -> pl.DataFrame:
    """Drop rows and count them: the one way in which a row leaves. `frame` is used up."""
    if not unwanted.any():
        return frame
    unwanted = unwanted.fill_null(False)
    left_out[reason] += int(unwanted.sum())
    wanted = ~unwanted
    return rebuilt(frame, lambda column: column.filter(wanted))


def text_frame(
    rows: Sequence[Sequence[str | None]], lines: Sequence[int], columns: Sequence[str]
) -> pl.DataFrame:
    values = zip(*rows, strict=True) if rows else [() for _ in columns]
    return pl.DataFrame(
        [pl.Series(LINE, lines, pl.get_index_type())]
        + [pl.Series(name, cells, pl.String) for name, cells in zip(columns, values, strict=True)]
    )
