"""Check the ratios in sentences.

A ratio's operands are looked for in four places, from the nearest to the farthest: its own
sentence, the sentences beside it, the page's tables, and any other sentence. The farther a pair is,
the more it takes for it to contradict the ratio, and the farthest can only bear the ratio out.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise, permutations

from checkpace._audit.arithmetic import (
    ClaimedRatio,
    Pair,
    check_ratio,
    closest_pair,
    explains,
    holds,
    ratios_in,
)
from checkpace._audit.extraction.names import ACCELERATOR, words
from checkpace._audit.extraction.statements import Statement
from checkpace._audit.extraction.table_pairs import TablePairs
from checkpace._audit.extraction.table_ratios import MAX_RATIO_CELL_LENGTH, MEAN
from checkpace._audit.extraction.timings import baseline_first
from checkpace._audit.figures import Figure, figures_in
from checkpace._core.documents.audit import CheckedRatio, Form

_MAX_FIGURES = 8
# Among many pairs, some give any ratio by chance.
_MAX_FIGURES_FOR_ALL_PAIRS = 4
_MAX_DISTANT_PAIRS = 8

# These tell a comparison from a count, like "8x H100", and from a level, like "95% confidence".
_COUNTED_THING = re.compile(
    r"(?i)\s?(?:\d|nvidia|amd|intel|tesla|gpus?\b|nodes?\b|nvme|ssd|samsung|cpu|pcie)"
)
_COMPARISON = words(
    r"fast|slow|quick|speed|sped|throughput|bandwidth|reduc|improv|lower|higher|less\b|shorter"
    r"|longer|smaller|cut|drop|decreas|overhead|outperform|accelerat|boost|saving|saves\b|gain"
    r"|better|worse|latency|performance|efficien|time\b|times\b|compared|than\b|vs\b"
)
_LEVEL = words(
    r"confiden|interval|percentile|utili[sz]|mfu|goodput|uptime|accura|availab|hit rate|compatib"
    r"|deviation|of (?:the )?(?:mean|gpu|memory|host|ram|users|cases|requests|runs)"
)
_TIMING = re.compile(r"\d ?(?:m?s|sec\w{0,4}|min\w{0,4})\b")

# These tell which way a ratio goes, and what it is a ratio of.
_FELL = words(r"reduc|less\b|lower|shorter|smaller|cut|drop|decreas|sav(?:es|ing)|shr[iau]nk")
_ROSE = words(r"overhead|slower|slowdown|increas|higher|longer|more\b|adds?\b")
_SPEED = words(r"faster|speed|quicker|as fast")
_OF_TIME = words(rf"{_SPEED.pattern}|time\b|latency|cold.start")
_SMALLER = words(r"smaller|larger|bigger|compress")
_OF_SIZE = words(rf"{_SMALLER.pattern}|size|less\b|reduc")
_OTHER_THING = re.compile(
    r"(?i) (?:\w{2,9} )?(?:memory|v?ram|cpu|cost|price|cheaper|larger|bigger|space|power|overhead"
    r"|requests|users|replicas|density)"
)
_A_RATE = re.compile(r"(?i) (?:\w{2,9} )?(?:throughput|bandwidth)")
_OF_COST = words(r"costs?\b|spend|bill|price")

# These tell whether a sentence sets two figures against each other, or draws its ratio from them.
_CONCLUSION = words(r"^(?:that|this|which|so|it)(?: is|'s| makes| gives| means)|^speed-?up:")
_AGAINST = re.compile(
    r"(?i)\b(?:vs|versus|against|compared|instead|than|down (?:from|to))\b|->|\u2192"
)
_OF_BASELINE = words(r"cold|baseline|native|without|before")
_RANGE_DASH = re.compile(r"\d ?- ?$")


def prose_ratios(statements: list[Statement], tables: TablePairs) -> Iterator[CheckedRatio]:
    """Yield each ratio in the page's sentences, checked against the operands that were found."""
    distant_pairs = list(islice(_opposed_times(statements), _MAX_DISTANT_PAIRS + 1))
    if len(distant_pairs) > _MAX_DISTANT_PAIRS:
        distant_pairs = []
    for index, statement in enumerate(statements):
        claims = _comparisons_in(statement)
        if not claims:
            continue
        figures = _figures(statement)
        figures_by_claim = _assign_figures(figures, claims)
        nearby = _nearby_figures(statements, index) if len(claims) == 1 else []
        for number, claimed in enumerate(claims):
            ratio = _ProseRatio(statement, claimed)
            own = figures_by_claim[number] if figures_by_claim else figures
            yield (
                ratio.from_own_sentence(own, are_its_own=figures_by_claim is not None)
                or ratio.from_nearby_sentences(nearby)
                or ratio.from_tables(tables)
                or ratio.from_distant_sentences(distant_pairs)
                or ratio.check(None)
            )


@dataclass(frozen=True)
class _ProseRatio:
    """Search for the operands of one ratio. Each `from_` method returns None if it finds none."""

    statement: Statement
    claimed: ClaimedRatio

    @property
    def text(self) -> str:
        return self.statement.undenied

    @property
    def context(self) -> str:
        return self.claimed.context(self.text, 50, 25)

    @property
    def form(self) -> Form:
        if self.claimed.percent and self.text.startswith(" of ", self.claimed.end):
            return "share"
        return self.claimed.usual_form

    @property
    def line(self) -> int:
        return self.statement.sentence.line_at(self.claimed.start)

    def check(self, pair: Pair | None, *, searched: bool = False) -> CheckedRatio:
        pairs = [pair] if pair else []
        return check_ratio(self.line, self.claimed, pairs, self.form, searched=searched)

    def from_own_sentence(self, figures: list[Figure], *, are_its_own: bool) -> CheckedRatio | None:
        """Take a pair that gives the ratio, or else the only two figures that it can be about.

        `are_its_own` is False if the figures may belong to another ratio of the same sentence.
        """
        if self.claimed.is_range:
            return None
        pair = self._closest_pair(figures)
        if pair and holds(self.claimed, [pair], self.form):
            return self.check(self._as_slowdown(pair) or pair)
        is_of_size = bool(_SMALLER.search(self.context))
        relevant = [figure for figure in figures if (figure.dimension == "size") == is_of_size]
        if not are_its_own or len(relevant) != 2:
            return None
        pair = self._closest_pair(relevant)
        if pair and _are_opposed(self.text, *relevant) and self._is_about(relevant[0]):
            return self.check(pair)
        return None

    def from_nearby_sentences(self, figures: list[Figure]) -> CheckedRatio | None:
        """Take a pair that gives the ratio, or the two figures from which it is said to follow."""
        if self.claimed.is_range:
            return None
        speeds = [figure for figure in figures if figure.dimension != "size"]
        pair = self._closest_pair(figures if _OF_SIZE.search(self.context) else speeds)
        if pair and not self.claimed.is_one_sided and holds(self.claimed, [pair], self.form):
            return self.check(pair, searched=True)
        # "A cold start takes 564 s. A restore takes 57 s. That is 20x faster."
        if len(speeds) == 2 and _CONCLUSION.search(self.text[: self.claimed.start]):
            pair = self._closest_pair(speeds)
            return self.check(pair, searched=True) if pair else None
        return None

    def from_tables(self, tables: TablePairs) -> CheckedRatio | None:
        """Take the mean of the tables' speed-ups, or the pairs that a search of them gives."""
        claimed, form = self.claimed, self.form
        is_mean = form == "multiple" and not claimed.is_range and MEAN.search(self.context)
        if is_mean and holds(claimed, tables.averaged_pairs, "mean"):
            return check_ratio(self.line, claimed, tables.averaged_pairs, "mean", searched=True)
        if form != "share" and not _COMPARISON.search(self.text):
            return None  # A pair that fits would do so by chance.
        is_speedup = bool(_SPEED.search(self.context))
        pairs = tables.search(claimed, form, self.statement, self._allows, is_speedup=is_speedup)
        return check_ratio(self.line, claimed, pairs, form, searched=True) if pairs else None

    def from_distant_sentences(self, times: list[Pair]) -> CheckedRatio | None:
        """Take a pair of times from anywhere on the page, but only if it gives the ratio."""
        if self.claimed.is_range or self.form == "share":
            return None
        if _OTHER_THING.match(self.text, self.claimed.end) or not _OF_TIME.search(self.context):
            return None
        for longer, shorter in times:
            pair = (shorter, longer) if self.form == "change" else (longer, shorter)
            if explains(self.claimed, pair, self.form):
                return self.check(pair, searched=True)
        return None

    def _allows(self, pair: Pair) -> bool:
        """Say whether the sentence can mean a pair in this order."""
        larger_first = pair[0].value >= pair[1].value
        if self.form != "change":
            return larger_first == (self.claimed.value >= 1)
        fell, rose = bool(_FELL.search(self.context)), bool(_ROSE.search(self.context))
        if fell == rose:  # The words do not say which way it changed.
            return True
        return larger_first == rose

    def _closest_pair(self, figures: list[Figure]) -> Pair | None:
        """Return the pair that comes closest. Of many figures, only neighbours are a pair."""
        if len(figures) <= _MAX_FIGURES_FOR_ALL_PAIRS:
            pairs = list(permutations(figures, 2))
        else:
            by_dimension = sorted(figures, key=lambda figure: figure.dimension)
            pairs = [*pairwise(by_dimension), *pairwise(reversed(by_dimension))]
        allowed = [(a, b) for a, b in pairs if a.dimension == b.dimension and self._allows((a, b))]
        return closest_pair(self.claimed, allowed, self.form)

    def _is_about(self, figure: Figure) -> bool:
        """Say whether the ratio is of such a figure, as "40% less memory" is not of a time."""
        text, claimed = self.text, self.claimed
        other_thing = _OTHER_THING.match(text, claimed.end)
        if other_thing and other_thing[0].endswith("overhead"):
            return not _OF_BASELINE.search(text) or "step" in text
        if figure.dimension == "size":
            return True
        if figure.dimension == "time" and _A_RATE.match(text, claimed.end):
            return False
        is_of_cost = _OF_COST.search(text[max(claimed.start - 15, 0) : claimed.start])
        return not (other_thing or is_of_cost)

    def _as_slowdown(self, pair: Pair) -> Pair | None:
        """Return the times in their true order, if a speed-up is claimed for a time that rose."""
        text = self.text
        first, second = sorted(pair, key=lambda figure: figure.start)
        claims_speedup = re.search(r"x (?:faster|speed)", self.context)
        is_spread = re.search(r"(?i)rang|var(?:y|ie)", text)
        if first.dimension != "time" or not claims_speedup or is_spread:
            return None
        from_to = text[: first.start].endswith("from ") and text[first.end : second.start] == " to "
        ordered = (first, second) if from_to else baseline_first(text, first, second)
        if ordered is None:
            return None
        baseline, ours = ordered
        return ordered if ours.value > baseline.value else None


def _comparisons_in(statement: Statement) -> list[ClaimedRatio]:
    kind, text = statement.sentence.kind, statement.undenied
    if kind == "header" or (kind == "code" and not _SPEED.search(text)):
        return []
    return [claimed for claimed in ratios_in(text) if _is_comparison(statement, claimed)]


def _is_comparison(statement: Statement, claimed: ClaimedRatio) -> bool:
    """Say whether it compares two things, as "8x H100" and "95% confidence" do not."""
    text = statement.undenied
    before = text[max(claimed.start - 70, 0) : claimed.start]
    after = text[claimed.end : claimed.end + 40]
    if statement.sentence.kind == "row":
        cell = re.split("[:;] ", before)[-1] + claimed.text + after.partition(";")[0]
        if len(cell) <= MAX_RATIO_CELL_LENGTH:  # It was checked with its table.
            return False
    if re.search(r"[x%] \([^()]{0,25}$", before):  # It is the interval of the ratio before it.
        return False
    has_comparing_word = bool(_COMPARISON.search(before + after))
    if claimed.percent:
        if _LEVEL.search(before[-25:] + " " + after[:25]):
            return False
        return has_comparing_word or claimed.text[0] in "+-"
    if claimed.text.lower().endswith("times"):  # "We ran it 5 times" compares nothing.
        if re.match(r" (?:(?!over|per|after)\w{2,9}er|as|more|less|that|the)\b", after):
            return True
        return before.endswith(" by ") and bool(_COMPARISON.search(before))
    if _COUNTED_THING.match(after) or ACCELERATOR.match(after.strip()):
        return False
    if has_comparing_word:
        return True
    is_bracketed = before.endswith("(") and after.startswith(")")
    follows_two_times = len(_TIMING.findall(before)) > 1
    return statement.in_scope and ("." in claimed.text or is_bracketed or follows_two_times)


def _figures(statement: Statement) -> list[Figure]:
    """Return the figures of a statement that have a unit."""
    text = statement.undenied
    figures = list(figures_in(text))
    for index, (first, second) in enumerate(pairwise(figures)):
        # In "from 120 to 12 seconds", one unit serves both.
        if first.dimension != "number" or text[first.end : second.start] not in (" to ", " vs "):
            continue
        unit = re.sub(r"^\D{0,15}[\d.,]{1,30}\s?", "", second.text)
        if unit.isalpha() and re.search(r"(?i)from $", text[: first.start]):
            with_unit = next(figures_in(first.text, unit))
            figures[index] = with_unit._replace(start=first.start, end=first.end)
    with_units = [figure for figure in figures if figure.dimension != "number" and figure.value]
    return with_units[:_MAX_FIGURES]


def _assign_figures(figures: list[Figure], claims: list[ClaimedRatio]) -> list[list[Figure]] | None:
    """Give each ratio its own figures, if each has two just before it, or each two just after."""
    if len(claims) == 1:
        return [figures]
    edges = [0, *(claimed.start for claimed in claims), math.inf]
    groups = [
        [figure for figure in figures if low <= figure.start < high]
        for low, high in pairwise(edges)
    ]
    for assignment in (groups[:-1], groups[1:]):
        if all(len(group) == 2 for group in assignment):
            return assignment
    return None


def _nearby_figures(statements: list[Statement], index: int) -> list[Figure]:
    """Return the figures from two sentences before this one to one after, within its section."""
    section = statements[index].sentence.section
    return [
        figure
        for statement in statements[max(index - 2, 0) : index + 2]
        if statement.sentence.section is section and statement.sentence.kind != "row"
        for figure in _figures(statement)
    ]


def _opposed_times(statements: list[Statement]) -> Iterator[Pair]:
    """Yield the times in sentences like "it fell from 50 s to 5 s", the longer first."""
    for statement in statements:
        if not statement.is_result:
            continue
        times = [figure for figure in _figures(statement) if figure.dimension == "time"]
        if len(times) == 2 and _are_opposed(statement.undenied, *times):
            shorter, longer = sorted(times, key=lambda figure: figure.value)
            yield longer, shorter


def _are_opposed(text: str, first: Figure, second: Figure) -> bool:
    """Say whether a sentence sets two figures against each other, and not as a range's ends."""
    before, between = text[: first.start], text[first.end : second.start]
    if _RANGE_DASH.search(before[-4:]) or _RANGE_DASH.search(between[-4:]):
        return False
    if _AGAINST.search(between):
        return True
    if re.search(r"(?i)\bfrom (?:[\w-]{1,12} ){0,3}$", before[-50:]):
        return bool(re.search(r"\bto\b", between))
    if before.endswith(" to ") and between.endswith(" from "):
        return True
    if between in (" to ", " and "):
        return False
    # In "A cold start takes 60 s and a restore 6 s", just one of the two is the baseline's.
    return bool(_OF_BASELINE.search(before)) != bool(_OF_BASELINE.search(between))
