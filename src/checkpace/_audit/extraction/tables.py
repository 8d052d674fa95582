"""Read a table's cells as figures, and tell its columns of measurements from the others."""

import re
from dataclasses import dataclass, replace

from checkpace._audit.extraction.names import words
from checkpace._audit.figures import UNIT, Dimension, Figure, whole_figure
from checkpace._audit.pages.page import MAX_COLUMNS, Page, PageTable, Snippet

# These tell what a column holds by its name.
RATIO_COLUMN = words(
    r"speed[ -]?up|ratio\b|factor|faster|slower|improve|reduc|gain|overhead|saving|saved|change"
    r"|delta|slowdown|relative|vs\b|diff|multipl|claimed|accelerat|increase|decrease|share|of total"
    r"|\u0394"
)
_SPREAD_COLUMN = words(
    r"std|sd\b|dev(?:iation)?\b|range|min\b(?!\))|max\b|varian|error|ci\b|p9\d|\u03c3"
)
_TIME_COLUMN = words(
    r"time|latency|duration|elapsed|start|restor|load|sav(?:e|ing)\b|resum|wak(?:e|ing)|boot"
)
COUNT_COLUMN = words(
    r"#|n?gpus?\b|nodes?\b|num|count|threads?|workers?|ranks?\b|batch|concurren|param|layers"
    r"|runs?\b"
    r"|steps?\b|tp\b|pp\b|dp\b|version|year|files|tensors\b|shards|size|epoch|iter|accuracy|loss"
)

# A baseline is either called one, or is a tool that others are usually compared with.
BASELINE = words(
    r"baseline|cold|native|without|w/o|before|default|vanilla|standard|stock|original|naive"
    r"|from scratch|traditional|sync(?:hronous)?\b|no \w|reference|legacy|regular|normal"
)
USUAL_BASELINE = words(
    r"torch[.-](?:save|load)|safetensors|hugging ?face|hf\b|fsspec|mmap|accelerate\b"
    r"|from_pretrained|pickle"
)

# A bare number's unit may be in its header, as in "Load (ms)", or in "All times are in seconds".
_HEADER_UNIT = re.compile(
    rf"(?i)(?:[(\[,]\s?|\bin\s|_)({UNIT})(?=[)\],]|$| [^\d])|\b(seconds|secs?|ms|[mg]i?b(?:/s)?)$"
    r"|\b(tok(?:en)?s?/s)"
)
_PAGE_UNIT = re.compile(
    r"(?i)\b(?:tim(?:e|ing)s?|values|results|numbers)\b[^.]{0,40}"
    r"\bin ((?:milli)?seconds|ms|minutes)"
)


@dataclass(frozen=True, eq=False)
class NumericTable:
    """A page's table is kept with the positive figure in each cell that has one."""

    source: PageTable
    figures: list[list[Figure | None]]
    measurements: list[int]
    """These columns hold results, and not labels, counts, spreads or ratios."""

    @property
    def header(self) -> list[str]:
        return self.source.header

    @property
    def rows(self) -> list[list[Snippet]]:
        return self.source.rows

    @property
    def has_timings(self) -> bool:
        figures = (row[column] for row in self.figures for column in self.measurements)
        return len(self.header) > 1 and any(
            figure.dimension in ("time", "bandwidth") for figure in figures if figure
        )

    def dimension(self, column: int) -> Dimension | None:
        """Return what a column's first figure measures, or None if it has only text."""
        for row in self.figures:
            if figure := row[column]:
                return figure.dimension
        return None


def numeric_tables(page: Page) -> list[NumericTable]:
    matches = (_PAGE_UNIT.search(sentence.text) for sentence in page.sentences)
    page_unit = next((match[1] for match in matches if match), "")
    return [_read_figures(_with_quantities_in_columns(table), page_unit) for table in page.tables]


def _unit_in(name: str) -> str:
    """Return the unit in a column's name, or "" if it has none."""
    match = _HEADER_UNIT.search(name)
    # "GPU(s)" is a plural, unless the name speaks of time.
    is_plural = re.search(r"(?i)[a-z]\(s\)", name) and not _TIME_COLUMN.search(name)
    return next(filter(None, match.groups())) if match and not is_plural else ""


def _with_quantities_in_columns(table: PageTable) -> PageTable:
    """Transpose a table that has a row for each quantity, as the rules expect a column for each."""
    labels = [row[0].text for row in table.rows]
    if len(labels) > MAX_COLUMNS or len(table.header) < 2:
        return table
    has_ratio_row = any(
        re.match(r"(?i)speed[ -]?up|ratio|improvement|reduction", label) for label in labels
    )
    has_units_in_labels = any(map(_unit_in, labels)) and not any(map(_unit_in, table.header[1:]))
    if not (has_ratio_row or has_units_in_labels):
        return table
    rows = [
        [Snippet(table.rows[0][0].line, name), *(row[column] for row in table.rows)]
        for column, name in enumerate(table.header[1:], 1)
    ]
    return replace(table, header=[table.header[0], *labels], rows=rows)


def _read_figures(table: PageTable, page_unit: str) -> NumericTable:
    table_unit = _unit_in(table.header[0]) or _unit_in(table.caption.rstrip(":.")) or page_unit
    units = [_column_unit(name, table_unit) for name in table.header]
    figures = [
        [_positive_figure(cell.text, unit) for cell, unit in zip(row, units, strict=True)]
        for row in table.rows
    ]
    measurements = []
    for column, name in enumerate(table.header):
        dimensions = {figure.dimension for row in figures if (figure := row[column])}
        may_hold_no_result = column == 0 or COUNT_COLUMN.search(name) or RATIO_COLUMN.search(name)
        if dimensions and not (dimensions == {"number"} and may_hold_no_result):
            measurements.append(column)
    central = [column for column in measurements if not _SPREAD_COLUMN.search(table.header[column])]
    return NumericTable(table, figures, central or measurements)


def _column_unit(name: str, table_unit: str) -> str:
    """Return the unit of a column's bare numbers, or "" if they have none."""
    if unit := _unit_in(name):
        return unit
    if RATIO_COLUMN.search(name):
        return ""
    if _TIME_COLUMN.search(name) and not COUNT_COLUMN.match(name):
        return table_unit or "s"
    return "" if COUNT_COLUMN.search(name) or "%" in name else table_unit


def _positive_figure(text: str, unit: str) -> Figure | None:
    figure = whole_figure(text, unit)
    return figure if figure and figure.value > 0 else None
