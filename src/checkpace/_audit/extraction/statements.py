"""Find what a page states of its runs, search that, and quote it as evidence for an item."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from checkpace._audit.arithmetic import ratios_in
from checkpace._audit.extraction.clauses import (
    TESTED,
    MaskedText,
    Modality,
    is_denying_row,
    is_unfilled_row,
    mask,
    modality,
    reports_result,
)
from checkpace._audit.extraction.names import words
from checkpace._audit.extraction.tables import NumericTable
from checkpace._audit.figures import figures_in
from checkpace._audit.pages.page import Page, PageSection, Sentence
from checkpace._core.documents.audit import Evidence, Item
from checkpace._core.wording import listing

# These tell a result, like "a restore took 5 s", from a setting, like "it saves every 5 min".
OPERATION = words(
    r"(?:re|up|down)?load|restor|sav(?:e|ing)|checkpoint|snapshot|(?:re)?start|resum|boot"
    r"|wak(?:e|ing)|(?:de)?serializ|read|writ|recover|dump|launch|block|stall|transfer|updat|migrat"
)
_MEASURED = words(
    r"took|takes?\b|(?:in|at|from|is|was) (?:just |only |about |under |~)?\d|time|latency|reach"
    r"|achiev|vs\b|versus|down to|drop|reduc|complet|finish|averag|median|throughput|speed|\w: "
    r"|for (?:less than|under|only|just|\d)"
)
_COMPARATIVE = re.compile(r"(?i)faster|speed-?up|speeds? by|overhead|as fast")
_SETTING = words(r"time-?out|every \d|interval|default|grace|retry|retries|expir|poll|wait")
# A page with none of these words times something other than checkpoints.
_CHECKPOINTING = words(
    r"checkpoint|snapshot|cold[ -]?(?:start|boot)|restor|weights|\w{0,10}tensor|models?\b|gpu"
    r"|criu|v?llm|state.dict|llama|qwen|saves? (?:time|latency|takes?|took)\b"
)

# These sort a page's sections by their titles.
_RESULTS_TITLE = words(
    r"benchmark|perf(?:ormance)?\b|results?\b|evaluat|experiment|methodolog|measur|speed|faster"
    r"|hardware|testbed|test (?:set|env|config|system|machine|cond)|comparison|numbers|timing"
)
_SETUP_TITLE = words(
    r"set[ -]?up|environment|configuration|storage|software|system|baseline|models?$"
)
_MANUAL_TITLE = words(
    r"install|licen[sc]e|usage|quick ?start|getting started|prerequisite|requirement|contribut"
    r"|roadmap|related|references|citation|acknowledg|troubleshoot|features|changelog|api\b"
    r"|future|faq|support|cli\b|integrations?\b|development|environment variables"
)

# A name after "without" or "instead of" was not used.
_NEGATION = re.compile(
    r"(?i)\b(?:without|no|not|instead of|rather than|unlike)"
    r"(?: on| from| an?| the| any| local){0,3} $"
)
_PAST_TENSE = words(r"(?:was|were|had|sat|held|kept|wrote|[a-z]{2,20}(?<!e)ed)\b")
_LABELLED = re.compile(r"[\w /()-]{2,30}: ")
_SHORT_LINE_LENGTH = 80


class Statement(NamedTuple):
    """A sentence is kept with what it states, and with its part in the benchmark."""

    sentence: Sentence
    text: str
    """This is the sentence on one line, with spaces wherever it does not state a fact."""
    undenied: str
    """This has spaces only where the sentence denies something."""
    in_scope: bool
    """It is in a section about the runs, or itself says that something was run."""
    is_result: bool
    in_result_table: bool


class Mention(NamedTuple):
    """A pattern matched at this place in a statement."""

    statement: Statement
    match: re.Match[str]

    @property
    def text(self) -> str:
        """Return the whole statement's text, and not only the match."""
        return self.statement.text

    @property
    def sentence(self) -> Sentence:
        return self.statement.sentence

    @property
    def is_of_a_run(self) -> bool:
        """Say whether the statement gives a result, or says that something was run."""
        statement = self.statement
        return bool(statement.is_result or statement.in_result_table or TESTED.search(self.text))

    @property
    def is_specific(self) -> bool:
        """Say whether it tells of this benchmark, and not of how things are in general."""
        if self.is_of_a_run or self.sentence.kind in ("row", "header"):
            return True
        if _LABELLED.match(self.text) or _PAST_TENSE.search(self.text):
            return True
        section = self.sentence.section
        if _RESULTS_TITLE.search(section.title) or _SETUP_TITLE.search(section.title):
            return True
        # The page's own title is left out, because it says "faster" above everything.
        titles = (title for level, title in section.headings if level > 1)
        return len(self.text) < _SHORT_LINE_LENGTH and any(map(_RESULTS_TITLE.search, titles))

    def before(self, length: int) -> str:
        """Return the text before the match, but in a row no more than its own cell."""
        start = self.match.start()
        return self.text[max(start - length, 0) : start].rpartition(";")[2]


@dataclass(frozen=True)
class Statements:
    """The rules search a page through its statements, one for each sentence."""

    page: Page
    all: list[Statement]
    in_scope: list[Statement]
    describes_benchmark: bool

    def find(self, wanted: re.Pattern[str], *context: re.Pattern[str]) -> list[Mention]:
        """Find a pattern in those statements about the runs that also match all of `context`."""
        mentions = [
            Mention(statement, match)
            for statement in self.in_scope
            if wanted.search(statement.text)
            if all(pattern.search(statement.text) for pattern in context)
            for match in wanted.finditer(statement.text)
        ]
        return [mention for mention in mentions if not _NEGATION.search(mention.before(24))]

    def item(self, parts: Mapping[str, Sequence[Mention]], hints: Sequence[Mention] = ()) -> Item:
        """Make an item from the mentions of each of its parts, quoting the first of each.

        The item is disclosed if every part has a mention. Otherwise it is partial, and names the
        parts that it lacks, or missing if there is nothing to quote. A hint is a vague mention,
        which satisfies no part but is enough to make the item partial.
        """
        quotes: dict[int, Evidence] = {}
        for mentions in (hints, *parts.values()):
            if mentions:
                for quote in self.page.quotes(mentions[0].sentence, *mentions[0].match.span()):
                    quotes.setdefault(quote.line, quote)
        if not quotes:
            return Item(status="missing")
        evidence = tuple(quotes[line] for line in sorted(quotes))
        if lacking := [name for name, mentions in parts.items() if not mentions]:
            return Item(status="partial", evidence=evidence, lacks=listing(lacking))
        return Item(status="disclosed", evidence=evidence)


def read_statements(page: Page, result_tables: list[NumericTable]) -> Statements:
    """Mask each sentence, and mark those that give results or stand in a section about the runs."""
    sentences = page.sentences
    result_rows = {index for table in result_tables for index in table.source.sentences}
    texts = dict(zip(sentences, _mask_in_context(sentences, result_rows), strict=True))
    results = {sentence for sentence, text in texts.items() if _is_result(sentence, text)}
    with_results = {table.source.section.number for table in result_tables}
    with_results |= {sentence.section.number for sentence in results}
    sections = list(dict.fromkeys(sentence.section for sentence in sentences))
    scope = _sections_about_runs(sections, with_results)

    statements = [
        Statement(
            sentence,
            text.factual,
            text.undenied,
            in_scope=sentence.section in scope or bool(TESTED.search(text.factual)),
            is_result=sentence in results,
            in_result_table=sentence.paragraph in result_rows,
        )
        for sentence, text in texts.items()
    ]
    in_scope = [statement for statement in statements if statement.in_scope]
    # Some pages have their results only in pictures.
    has_results = bool(with_results) or any(map(_introduces_results, in_scope))
    on_subject = any(_CHECKPOINTING.search(statement.undenied) for statement in statements)
    return Statements(page, statements, in_scope, describes_benchmark=has_results and on_subject)


def _mask_in_context(sentences: list[Sentence], result_rows: set[int]) -> Iterator[MaskedText]:
    """Mask each sentence, under a heading like "Not measured" or a lead like "It supports:" too."""
    of_section = of_list = Modality()
    for sentence in sentences:
        text = sentence.text.replace("\n", " ")
        if sentence.kind == "heading":
            of_section = _modality_of_heading(sentence.section, text)
        if sentence.kind != "item":
            of_list = Modality()
        if sentence.kind == "row":
            is_result_row = sentence.paragraph in result_rows
            states_nothing = is_denying_row(text) or (is_result_row and is_unfilled_row(text))
        else:
            states_nothing = text.endswith("?")

        if states_nothing or of_section.denied or of_list.denied:
            yield MaskedText("", "")
        elif (of_section.hypothetical or of_list.hypothetical) and not reports_result(text):
            yield MaskedText("", mask(text).undenied)
        else:
            yield mask(text)
        if sentence.kind == "prose" and text.endswith(":"):
            of_list = modality(text)


def _modality_of_heading(section: PageSection, text: str) -> Modality:
    """Return what a heading makes of its section. The page's own title makes nothing of it."""
    if section.number <= 1 and len(section.headings) <= 1:
        return Modality()
    denied, hypothetical = modality(text)
    # Of such headings, only one like "Supported hardware" speaks for all that is under it.
    return Modality(denied, hypothetical and "upport" in text)


def _is_result(sentence: Sentence, text: MaskedText) -> bool:
    """Say whether a sentence gives a timing of a save, a load or the like, or a ratio of two."""
    factual, undenied = text
    if not re.search(r"\d|twice|half", undenied):
        return False
    if _COMPARATIVE.search(undenied) and any(ratios_in(undenied)):
        return True
    if sentence.kind in ("code", "heading"):
        return False
    if not OPERATION.search(undenied) or _SETTING.search(undenied):
        return False
    # "It can cut the time by 90%" is a claim to check, though it discloses nothing.
    if re.search(r"(?i)time|latency|cold.start", undenied) and any(ratios_in(undenied)):
        return True
    timings = sum(figure.dimension in ("time", "bandwidth") for figure in figures_in(factual))
    return timings > 1 or (timings == 1 and bool(_MEASURED.search(factual)))


def _introduces_results(statement: Statement) -> bool:
    """Say whether a statement is like "We measured the load", under a title like "Results"."""
    if not (TESTED.search(statement.text) and OPERATION.search(statement.text)):
        return False
    return any(_RESULTS_TITLE.search(title) for _, title in statement.sentence.section.headings)


def _sections_about_runs(sections: list[PageSection], with_results: set[int]) -> set[PageSection]:
    """Choose the sections to read. A manual's other chapters name much that was never timed."""
    is_manual = sum(bool(_MANUAL_TITLE.search(section.title)) for section in sections) > 1
    first_heading = next((section.headings[0] for section in sections if section.headings), None)

    def is_about_runs(section: PageSection) -> bool:
        if section.number in with_results:
            return True
        for level, title in reversed(section.headings):
            # The page's own title may say "support" or "API" above everything.
            is_page_title = level == 1 and (level, title) == first_heading
            if _MANUAL_TITLE.search(title) and not is_page_title:
                return False
            if _RESULTS_TITLE.search(title):
                return True
        if not is_manual:
            return True
        near_results = not with_results.isdisjoint(range(section.number - 1, section.number + 3))
        return near_results and bool(_SETUP_TITLE.match(section.title))

    return set(filter(is_about_runs, sections))
