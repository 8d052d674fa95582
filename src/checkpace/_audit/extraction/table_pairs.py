"""Search a page's tables for the pair of figures behind a ratio that a sentence claims.

Among many pairs, some give any ratio by chance. So the more pairs a page has, the more of the
sentence's words must point at the one that is taken.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from itertools import combinations, pairwise
from typing import NamedTuple

from checkpace._audit.arithmetic import (
    ClaimedRatio,
    Pair,
    closest_pair,
    compute,
    explains,
    holds,
    verdict,
)
from checkpace._audit.extraction.names import MODEL, canonical, model_in
from checkpace._audit.extraction.statements import OPERATION, Statement
from checkpace._audit.extraction.table_ratios import TableRatio
from checkpace._audit.extraction.tables import BASELINE, USUAL_BASELINE, NumericTable
from checkpace._core.documents.audit import Form

# These bound the work for each table and for each claimed ratio.
_MAX_ROWS = 200
_MAX_COLUMNS = 6
_MAX_ROWS_FOR_ALL_PAIRS = 12
_MAX_NEIGHBOURS = 30
_MAX_SERIES = 200
# With no more pairs than this, one that fits is unlikely to do so by chance.
_FEW_PAIRS = 12
_FEW_COMPARISONS = 40

_STOP_WORDS = {"the", "of", "to", "in", "and", "with"}
_STATED = "stated"
"""This series holds the operands of the ratios that the tables give themselves."""

_Position = tuple[int, int]
"""A cell is found by its row and its column."""


class _Candidate(NamedTuple):
    """Two figures of one table may be the operands of a ratio."""

    pair: Pair
    """The larger figure comes first."""
    labels: tuple[frozenset[str], frozenset[str]]
    """These words, from their rows and columns, tell the two figures apart."""
    context: frozenset[str]
    """These words belong to both."""
    model: str
    series: Hashable | None
    """Pairs of one series compare the same two things, so that they span a range."""
    is_comparison: bool
    """The table itself sets the two against each other, by a ratio or as a baseline."""

    @property
    def ratio(self) -> float:
        return compute(self.pair, "multiple")

    def oriented(self, is_allowed: Callable[[Pair], bool]) -> list[Pair]:
        """Return the pair in each of the two orders that the sentence allows."""
        return [pair for pair in (self.pair, self.pair[::-1]) if is_allowed(pair)]


class TablePairs:
    """Index the pairs of figures in a page's tables by ratio, by model and by series."""

    def __init__(self, tables: Mapping[NumericTable, list[TableRatio]]) -> None:
        self._candidates = sorted(
            (found for table, ratios in tables.items() for found in _candidates(table, ratios)),
            key=lambda candidate: candidate.ratio,
        )
        self._ratios = [candidate.ratio for candidate in self._candidates]
        self._speedups: list[_Candidate] = []
        self._speedups_by_model: dict[str, list[_Candidate]] = defaultdict(list)
        by_series: dict[Hashable, list[_Candidate]] = defaultdict(list)
        for candidate in self._candidates:
            if candidate.series is not None:
                by_series[candidate.series].append(candidate)
            if candidate.is_comparison and candidate.pair[0].dimension != "size":
                self._speedups.append(candidate)
                if candidate.model:
                    self._speedups_by_model[candidate.model].append(candidate)
        groups = [group for group in (self._speedups, *by_series.values()) if len(group) > 1]
        self._ranges = [(group[0], group[-1]) for group in groups[:_MAX_SERIES]]

        # A row's pair is a candidate twice when the table also gives its ratio.
        stated = [speedup for speedup in self._speedups if speedup.series == _STATED]
        pairs = [speedup.pair for speedup in stated or self._speedups]
        self.averaged_pairs = pairs if 1 < len(pairs) <= _FEW_COMPARISONS else []
        """A speed-up "on average" would be the mean of these."""

    def search(
        self,
        claimed: ClaimedRatio,
        form: Form,
        statement: Statement,
        is_allowed: Callable[[Pair], bool],
        *,
        is_speedup: bool,
    ) -> list[Pair]:
        """Return the pairs that give a ratio, or else those that contradict it, or else none.

        `is_allowed` says whether the sentence can mean a pair in that order. Only a speed-up can
        be contradicted, because any other ratio may be of something that the tables do not show.
        """
        text = statement.undenied
        if claimed.is_range:
            if pairs := self._range_that_fits(claimed, form, is_allowed):
                return pairs
            low, high = (claimed._replace(ends=(end,)) for end in claimed.ends)
            # A range that starts at the tables' lowest speed-up is about these tables.
            if is_speedup and self._speedups and holds(low, [self._speedups[0].pair], form):
                best = self._best_if_exceeded(high, form, text)
                return [self._speedups[0].pair, best] if best else []
        else:
            of_model = self._speedups_of_model_in(text)
            if pair := self._pair_that_fits(claimed, form, text, of_model, is_allowed):
                return [pair]
            if of_model and is_speedup and not claimed.bound:
                pairs = [pair for speedup in of_model for pair in speedup.oriented(is_allowed)]
                closest = closest_pair(claimed, pairs, form)
                return [closest] if closest else []
        if is_speedup and statement.in_scope:
            best = self._best_if_exceeded(claimed, form, text)
            return [best] if best else []
        return []

    def _range_that_fits(
        self, claimed: ClaimedRatio, form: Form, is_allowed: Callable[[Pair], bool]
    ) -> list[Pair]:
        """Return the lowest and the highest pair of the first series that gives the range."""
        for low, high in self._ranges:
            for ends in zip(low.oriented(is_allowed), high.oriented(is_allowed), strict=False):
                if holds(claimed, ends, form):
                    return list(ends)
        return []

    def _speedups_of_model_in(self, text: str) -> list[_Candidate]:
        """Return the speed-ups of the one model that a sentence names, if they are few."""
        models = {canonical(match[0]) for match in MODEL.finditer(text)}
        if len(models) != 1:
            return []
        speedups = self._speedups_by_model.get(models.pop(), [])
        return speedups if len(speedups) <= _FEW_PAIRS else []

    def _pair_that_fits(
        self,
        claimed: ClaimedRatio,
        form: Form,
        text: str,
        of_model: list[_Candidate],
        is_allowed: Callable[[Pair], bool],
    ) -> Pair | None:
        """Return, of the pairs that give one value, the one that the sentence describes best."""
        words = _words_in(text)
        candidates = of_model or [
            candidate
            for candidate in self._with_similar_ratio(claimed, form)
            if self._is_pointed_at(candidate, words)
        ]
        ranked = []
        for index, candidate in enumerate(candidates):
            for pair in candidate.oriented(is_allowed):
                if explains(claimed, pair, form):
                    rank = (
                        sum(bool(label & words) for label in candidate.labels),
                        candidate.is_comparison,
                        len(candidate.context & words),
                        verdict(claimed, [pair], form) == "reproduces",
                        index,
                    )
                    ranked.append((rank, pair))
        if not ranked:
            return None
        _, best = max(ranked)
        return best

    def _with_similar_ratio(self, claimed: ClaimedRatio, form: Form) -> Iterator[_Candidate]:
        """Yield the candidates nearest to the claimed value, read as a rise and as a fall."""
        value = max(claimed.value, 1e-9)
        ratios = [1 + value, 1 / max(1 - value, 1e-9)] if form == "change" else [value, 1 / value]
        for ratio in ratios:
            if ratio >= 1:
                at = bisect_left(self._ratios, ratio)
                yield from self._candidates[max(at - _MAX_NEIGHBOURS, 0) : at + _MAX_NEIGHBOURS]

    def _is_pointed_at(self, candidate: _Candidate, words: frozenset[str]) -> bool:
        """Say whether a sentence's words single out a candidate well enough for this page."""
        few_comparisons = len(self._speedups) <= _FEW_COMPARISONS
        if len(self._candidates) <= _FEW_PAIRS or (candidate.is_comparison and few_comparisons):
            return True
        names_both = all(label & words for label in candidate.labels)
        return names_both and (few_comparisons or bool(candidate.context & words))

    def _best_if_exceeded(self, claimed: ClaimedRatio, form: Form, text: str) -> Pair | None:
        """Return the best pair, if a headline promises more of the same thing than any row has."""
        if not self._speedups or form != "multiple":
            return None
        best = self._speedups[-1]
        lowest_claimed, _ = claimed.ends[0]
        if lowest_claimed <= best.ratio:
            return None
        if any(canonical(name[0]) not in self._speedups_by_model for name in MODEL.finditer(text)):
            return None
        nearby = claimed.context(text, 60, 40)
        operations = tuple(match[0].lower() for match in OPERATION.finditer(nearby))
        if any(word.startswith(operations) for word in best.context.union(*best.labels)):
            return best.pair
        is_headline = operations or claimed.bound == "up to"
        return best.pair if is_headline and best.series == _STATED else None


def _words_in(text: str) -> frozenset[str]:
    words = re.findall(r"[a-z\d][\w.-]{1,30}", text.lower())
    return frozenset(word.rstrip(".") for word in words) - _STOP_WORDS


def _candidates(table: NumericTable, ratios: list[TableRatio]) -> Iterator[_Candidate]:
    """Yield the operands of a table's own ratios, its pairs in a row, and those in a column."""
    rows = range(min(len(table.rows), _MAX_ROWS))
    label_columns = _label_columns(table, ratios)
    row_labels = [" ".join(table.rows[row][n].text for n in label_columns) for row in rows]
    row_words = [_words_in(label) for label in row_labels]
    column_words = [_words_in(name) for name in table.header]
    table_words = _words_in(f"{table.source.section.title} {table.header[0]}")
    models = [canonical(model_in(label) or "") for label in row_labels]
    labels_are_unique = len(set(row_labels)) == len(rows)

    def positions() -> Iterator[tuple[_Position, _Position, Hashable | None]]:
        for _, row, _, formula in ratios:
            operand_rows = formula.operand_rows(row) if formula else None
            if formula and operand_rows and max(operand_rows) < len(rows):
                above, below = operand_rows
                yield (
                    (above, formula.numerator_column),
                    (below, formula.denominator_column),
                    _STATED,
                )
        columns = table.measurements[:_MAX_COLUMNS]
        for left, right in combinations(columns, 2):
            for row in rows:
                yield (row, left), (row, right), (table, left, right)
        for column in columns:
            for upper, lower in _row_pairs(rows):
                # Two rows compare like with like only if they time the same model.
                is_adjacent = lower == upper + 1
                alike = models[upper] == models[lower] and (is_adjacent or labels_are_unique)
                series = (table, column, row_words[upper] ^ row_words[lower]) if alike else None
                yield (upper, column), (lower, column), series

    for (row_a, column_a), (row_b, column_b), series in positions():
        a, b = table.figures[row_a][column_a], table.figures[row_b][column_b]
        if not (a and b and a.dimension == b.dimension):
            continue
        words_a = row_words[row_a] | column_words[column_a]
        words_b = row_words[row_b] | column_words[column_b]
        labels = (words_a - words_b, words_b - words_a)
        yield _Candidate(
            pair=(a, b) if a.value >= b.value else (b, a),
            labels=labels,
            context=(words_a & words_b) | table_words,
            model=models[row_a],
            series=series,
            is_comparison=series == _STATED or (series is not None and _one_is_baseline(labels)),
        )


def _label_columns(table: NumericTable, ratios: list[TableRatio]) -> list[int]:
    """Return the columns whose text says what a row is about."""
    others = {*table.measurements, *(cell.column for cell in ratios[:_MAX_ROWS])}
    columns = [
        column
        for column in range(len(table.header))
        if column not in others and (column == 0 or not table.dimension(column))
    ][:_MAX_COLUMNS]
    # The columns after the figures are remarks.
    before_figures = [column for column in columns if column < min(table.measurements, default=0)]
    return before_figures or columns


def _row_pairs(rows: range) -> Iterable[tuple[int, int]]:
    return combinations(rows, 2) if len(rows) <= _MAX_ROWS_FOR_ALL_PAIRS else pairwise(rows)


def _one_is_baseline(labels: tuple[frozenset[str], frozenset[str]]) -> bool:
    first, second = (" ".join(sorted(words)) for words in labels)
    return any(
        bool(pattern.search(first)) != bool(pattern.search(second))
        for pattern in (BASELINE, USUAL_BASELINE)
    )
