"""Check the ratios in a table's cells.

A table does not say which figures its ratios come from. So for each column of ratios, every
likely formula is tried, as one would write it in a spreadsheet, and the one that explains the most
rows is applied to all of them. A row that it does not explain does not reproduce.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import permutations
from typing import NamedTuple

from checkpace._audit.arithmetic import (
    ClaimedRatio,
    Pair,
    check_ratio,
    closest_pair,
    compute,
    holds,
    ratios_in,
    verdict,
)
from checkpace._audit.extraction.names import ACCELERATOR
from checkpace._audit.extraction.tables import (
    BASELINE,
    COUNT_COLUMN,
    RATIO_COLUMN,
    USUAL_BASELINE,
    NumericTable,
)
from checkpace._audit.figures import figures_in
from checkpace._core.documents.audit import CheckedRatio, Form

MAX_RATIO_CELL_LENGTH = 50
"""A longer cell is prose, and its ratios are checked as a sentence's."""
_MAX_SAMPLED_ROWS = 20
_MAX_OPERAND_COLUMNS = 8
# A formula is taken if its mean score over the sampled rows reaches the minimum.
_SCORES = {"reproduces": 1.0, "within_rounding": 0.8}
_MIN_MEAN_SCORE = 0.4

_SPEED = re.compile(r"(?i)speed|faster|claimed")
MEAN = re.compile(r"(?i)\b(?:on )?(?:average|avg|geo\w{0,6} ?mean|mean)\b")
_BETWEEN_OPERANDS = re.compile(r" ?(?:->|\u2192|/|vs\.?|over|against) ?")
_NOT_OF_TIME = re.compile(r"(?i)compress|size|mem|ram\b|cost|price|accura|dedup")
_OF_A_START = re.compile(r"(?i)cold|start|restor|load|resum|read")
_OF_A_SAVE = re.compile(r"(?i)sav|checkpoint|snapshot|dump|writ")
# Before these, "8x" is a count.
_COUNTED_THING = re.compile(r"(?i)\s?(?:\d|nvidia|amd|gpu|node|nvme|ssd)")

_ClaimsByRow = dict[int, ClaimedRatio]
_BaselineRows = list[int | None]
"""For each row of a table, this holds the row of its baseline, if it has one."""


class Formula(NamedTuple):
    """A column of ratios divides two columns of the same row, or two rows of the same column."""

    numerator_column: int
    denominator_column: int
    form: Form
    baseline_rows: _BaselineRows | None = None
    """This is None if both operands are in the ratio's own row."""
    baseline_is_numerator: bool = False

    def operand_rows(self, row: int) -> tuple[int, int] | None:
        """Return the rows of the numerator and the denominator, for the ratio in this row."""
        baseline = self.baseline_rows[row] if self.baseline_rows else row
        if baseline is None:
            return None
        return (baseline, row) if self.baseline_is_numerator else (row, baseline)

    def operands(self, table: NumericTable, row: int) -> list[Pair]:
        """Return a list with the pair for the ratio in this row, or an empty one."""
        rows = self.operand_rows(row)
        if not rows:
            return []
        above = table.figures[rows[0]][self.numerator_column]
        below = table.figures[rows[1]][self.denominator_column]
        return [(above, below)] if above and below and above.dimension == below.dimension else []


class TableRatio(NamedTuple):
    """A checked ratio is kept with its cell, and with the formula of its column."""

    ratio: CheckedRatio
    row: int
    column: int
    formula: Formula | None


def table_ratios(table: NumericTable) -> Iterator[TableRatio]:
    for column, name in enumerate(table.header):
        claims = {
            row: claimed
            for row, cells in enumerate(table.rows)
            if (claimed := _ratio_in_cell(cells[column].text, name))
        }
        if claims:
            yield from _check_column(table, column, claims)


def _ratio_in_cell(text: str, column_name: str) -> ClaimedRatio | None:
    """Return a cell's ratio, unless it is a count like "8x H100" or a level like "91%"."""
    in_ratio_column = RATIO_COLUMN.search(column_name)
    if in_ratio_column:
        text = _with_sign(text, column_name)
    claimed = next(ratios_in(text), None) if len(text) <= MAX_RATIO_CELL_LENGTH else None
    if claimed is None:
        return None
    if claimed.percent:
        is_signed = re.search(r"(?:^|\()[-+]", text)
        return claimed if in_ratio_column or is_signed or RATIO_COLUMN.search(text) else None
    after = text[claimed.end :]
    if ACCELERATOR.match(after.strip()):
        return None
    is_count = _COUNTED_THING.match(after) or COUNT_COLUMN.fullmatch(column_name)
    return None if is_count and not in_ratio_column else claimed


def _with_sign(text: str, column_name: str) -> str:
    """Write "x4" as "4x", and give a bare number the sign that its column's name implies."""
    text = re.sub(r"^x ?([\d.]{1,9})$", r"\1x", text)
    if re.fullmatch(r"[-+~]?[\d.,]{1,12}", text):
        if "%" in column_name:
            return text + "%"
        if re.search(r"(?i)speed|ratio|factor", column_name):
            return text + "x"
    return text


def _check_column(table: NumericTable, column: int, claims: _ClaimsByRow) -> Iterator[TableRatio]:
    rows = table.rows
    # A baseline's row says so in this column, or else has "1.0x" or "0%", which claims nothing.
    marked = {n for n, cells in enumerate(rows) if re.search(r"(?i)base|ref", cells[column].text)}
    neutral = {n for n, claimed in claims.items() if claimed.value == (0 if claimed.percent else 1)}
    if marked - neutral:  # Another row is the baseline, so a "1.0x" is a result like any other.
        neutral = set()
    means = {row for row in claims if MEAN.match(rows[row][0].text)}
    special = neutral | means
    ordinary = {row: claimed for row, claimed in claims.items() if row not in special}
    pairings = _baseline_pairings(table, ordinary, neutral | marked)
    formula = _best_formula(table, column, ordinary or claims, pairings)
    all_pairs = (
        [pair for row in ordinary for pair in formula.operands(table, row)] if formula else []
    )

    for row, claimed in claims.items():
        form = formula.form if formula else claimed.usual_form
        pairs = formula.operands(table, row) if formula else []
        is_within_row = formula and formula.baseline_rows is None and pairs
        if row in neutral and not is_within_row:
            continue
        if row in means and form == "multiple" and not holds(claimed, pairs, form):
            form = "mean"
            if all_pairs:
                # Only the first row of means gets them, so that the work stays linear.
                pairs, all_pairs = all_pairs, []
        if not pairs:
            pairs = _operands_in_one_cell(table, row, claimed, form)
        ratio = check_ratio(rows[row][column].line, claimed, pairs, form)
        yield TableRatio(ratio, row, column, formula)


def _operands_in_one_cell(
    table: NumericTable, row: int, claimed: ClaimedRatio, form: Form
) -> list[Pair]:
    """Look in a row for a cell that holds both figures, as "564 s -> 57 s" does."""
    for _, text in table.rows[row]:
        figures = [f for f in figures_in(text) if f.dimension != "number" and f.value]
        if len(figures) != 2:
            continue
        first, second = figures
        are_opposed = _BETWEEN_OPERANDS.fullmatch(text, first.end, second.start)
        if are_opposed and first.dimension == second.dimension:
            pair = closest_pair(claimed, [(first, second), (second, first)], form)
            return [pair] if pair else []
    return []


def _baseline_pairings(
    table: NumericTable, claims: _ClaimsByRow, marked: set[int]
) -> list[_BaselineRows]:
    """Return each way in which the rows might be paired with their baselines' rows."""
    labels = [row[0].text for row in table.rows]
    rows = range(len(labels))
    # If no row is marked as a baseline, it may be any that has figures but no ratio.
    baselines = marked or {row for row in rows if row not in claims and any(table.figures[row])}
    totals = {row for row in rows if re.match(r"(?i)total|end.to.end", labels[row])}
    by_label = {labels[row]: row for row in sorted(baselines)}

    def last_passed(order: Iterable[int], among: set[int]) -> _BaselineRows:
        pairing: _BaselineRows = [None] * len(rows)
        last = None
        for row in order:
            if row in among:
                last = row
            pairing[row] = last
        return pairing

    pairings: list[_BaselineRows] = [
        [by_label.get(label) for label in labels],  # The baseline with the same label.
        last_passed(rows, baselines),  # The nearest baseline above.
        last_passed(reversed(rows), baselines),  # The nearest baseline below.
        [min(baselines, default=None)] * len(rows),  # The first baseline.
        last_passed(reversed(rows), totals),  # The nearest total below.
    ]
    if baselines:
        pairings.append([None, *rows[:-1]])  # The row just above.
    return [pairing for pairing in pairings if any(pairing[row] is not None for row in claims)]


def _best_formula(
    table: NumericTable, column: int, claims: _ClaimsByRow, pairings: list[_BaselineRows]
) -> Formula | None:
    """Return the formula that explains enough of a column, or else the one that it must mean."""
    sample = list(claims.items())[:_MAX_SAMPLED_ROWS]
    name = table.header[column]
    _, first_claim = sample[0]
    forms = [first_claim.usual_form]
    if first_claim.percent and not re.search(
        r"(?i)speed|faster|claimed|overhead|reduc|improv", name
    ):
        forms.append("share")
    by_distance = sorted(table.measurements, key=lambda other: abs(other - column))
    operand_columns = sorted(by_distance[:_MAX_OPERAND_COLUMNS])
    within_row = [
        Formula(above, below, form)
        for form in forms
        for above, below in permutations(operand_columns, 2)
        if table.dimension(above) == table.dimension(below)
    ]
    within_row = [formula for formula in within_row if not _is_inverted(table, name, formula)]
    between_rows = [
        Formula(operand, operand, form, pairing, baseline_is_numerator)
        for form in forms
        for pairing in pairings
        for operand in operand_columns
        for baseline_is_numerator in (True, False)
    ]

    def score(formula: Formula) -> float:
        return sum(
            _SCORES.get(verdict(claimed, formula.operands(table, row), formula.form), 0)
            for row, claimed in sample
        )

    def misfit(formula: Formula) -> float:
        return sum(_relative_gap(table, formula, row, claimed) for row, claimed in sample)

    best = max(within_row + between_rows, key=score, default=None)
    if best and score(best) >= _MIN_MEAN_SCORE * len(sample):
        return best
    # Nothing fits. If the table leaves no doubt of what it means, then its ratios are wrong.
    if _NOT_OF_TIME.search(name):
        return None
    return min(_obvious_formulas(table, name, within_row, between_rows), key=misfit, default=None)


def _is_inverted(table: NumericTable, column_name: str, formula: Formula) -> bool:
    """Say whether a formula for a speed-up divides by the baseline's time, which is upside down."""
    above, below = formula.numerator_column, formula.denominator_column
    is_speedup = formula.form == "multiple" and _SPEED.search(column_name)
    if not is_speedup or table.dimension(above) != "time":
        return False
    return bool(BASELINE.search(table.header[below])) and not BASELINE.search(table.header[above])


def _obvious_formulas(
    table: NumericTable, column_name: str, within_row: list[Formula], between_rows: list[Formula]
) -> list[Formula]:
    """Return the formulas that a reader would take a column to mean, whatever its values."""

    def is_of_speed(formula: Formula) -> bool:
        return table.dimension(formula.numerator_column) in ("time", "bandwidth")

    formulas = [
        formula
        for formula in within_row
        if is_of_speed(formula) and _compares_like_with_like(table, column_name, formula)
    ]
    columns = {formula.numerator_column for formula in formulas}
    columns |= {formula.denominator_column for formula in formulas}
    if len(columns) > 2:
        formulas = [f for f in formulas if BASELINE.search(table.header[f.numerator_column])]
    if not formulas:
        formulas = list(filter(is_of_speed, between_rows))
    return [formula for formula in formulas if formula.form != "share"]


def _compares_like_with_like(table: NumericTable, column_name: str, formula: Formula) -> bool:
    """Say from their names whether a formula's two columns time the same operation."""
    names = (table.header[formula.numerator_column], table.header[formula.denominator_column])
    starts = [name for name in names if _OF_A_START.search(name)]
    if re.search(r"(?i)overhead", column_name):
        return not starts  # A cold start has no part in a running job's overhead.
    if any(BASELINE.search(name) or USUAL_BASELINE.search(name) for name in names):
        return True
    is_save_against_load = len(starts) == 1 and any(map(_OF_A_SAVE.search, names))
    return not is_save_against_load


def _relative_gap(table: NumericTable, formula: Formula, row: int, claimed: ClaimedRatio) -> float:
    """Return how far a formula is from a row's ratio, from 0 to 1."""
    pairs = formula.operands(table, row)
    if not pairs:
        return 1
    value = compute(pairs[0], formula.form)
    return abs(value - claimed.value) / (value + claimed.value + 1e-9)
