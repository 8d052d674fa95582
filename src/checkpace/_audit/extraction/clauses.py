"""Mask the clauses that deny, promise or only advertise, since a mention is not a disclosure."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from checkpace._audit.extraction.names import words

_DISCLOSING_VERB = (
    r"stat(?:e|ed|es|ing)\b|disclos|report|say|said|publish|specif|measur|record|shar(?:e|ed|ing)\b"
    r"|giv|list|mention|test|timed\b|(?<=t )time\b|benchmark|reveal|provid|describ|document"
    r"|nam(?:e|ed)\b"
    r"|know|evaluat|compar|repeat|track|show|check(?:ed)?\b|tr(?:y|ied)\b|tell|defin|collect"
    r"|us(?:e|ed)\b|cover|discuss|run (?:on|it|them)\b|g(?:o|et) into|address|explain|identif"
    r"|detail"
)
# "We do not state the storage", "no error bars are reported" and "TBD" all deny.
_DENIED = words(
    rf"(?:not|never|cannot|\w{{2,6}}n't|neither|nor) (?:\w{{1,10}} ){{0,2}}(?:{_DISCLOSING_VERB})"
    r"|(?:no|none of|nothing|neither)\b (?:[\w,-]{1,15} ){0,8}(?:is|are|was|were|been) "
    rf"(?:{_DISCLOSING_VERB}|taken|made|run\b|included)"
    rf"|(?:{_DISCLOSING_VERB}|have|has|offer)\w{{0,4}} (?:nothing|neither|no (?!\w{{0,12}} ?"
    r"(?:loss|degrad|regress|change|diff|slow|impact|drop)))"
    r"|no (?:information|details?|data|figures?|numbers?|word|mention)\b"
    r"|un(?:disclosed|specified|known|reported|stated|tested|measured|published|clear)"
    r"|tb[ad]\b|todo\b|withh[eo]ld|confidential|future (?:work|post)|coming soon|under nda"
    r"|we (?:plan|hope|intend|omit|decline|leave|skip)|(?:is|are|was|were) (?:omitted|absent)"
    r"|omits|leaves? out|left (?:out|un\w|open|for)|(?:is|are|what's|^) ?missing"
    r"|nothing (?:here|in|on)\b|to ourselves|(?:is|are) (?:coming|pending|private)"
    r"|fails? to (?:mention|state|say|report|disclose)|open question|no (?:idea"
    r"|way to (?:know|tell))"
    r"|(?:out of|outside the|beyond the) scope|(?:up)?on request|without (?:stat|say|nam|disclos)"
    rf"|(?:yet to|remains? to) (?:\w{{1,10}} )?(?:{_DISCLOSING_VERB})|(?:later|next|follow-up) post"
    r"|will (?:\w{1,10} )?(?:publish|disclos|shar|follow|add)"
    r"|not (?:yet )?(?:available|public)|silent (?:on|about)|redacted|forthcoming|a secret"
    r"|no claims?\b|no(?:body| one) knows|another (?:day|time|post)"
    # Whatever the authors say that they did not do, unless it is to see or to change something.
    r"|(?:we|i)(?:'\w{1,2}| (?:do|did|have|had|are|were|will|can))?(?: not|n't| never) "
    r"(?!(?:\w{1,10} )?(?:see|observ|find|found|notic|chang|modif|tun|need|only|just))"
)
# "We ran", "was measured" and "our experiments" all tell of a real run.
TESTED = words(
    r"(?:we|i) (?:\w{1,10} )?(?:ran|run|used?|tested|test|measured?|timed|benchmark|compare|evalu)"
    r"|(?:tested|measured|benchmarked|conducted|performed|obtained|evaluated|timed|collected|ran)\b"
    r"|(?:were|was) (?:run|taken|done)|(?:our|the|all|these|this|each|every) "
    r"(?!customers|users)(?:\w{1,12} )?"
    r"(?:tests|experiments?|benchmarks?|measurements|runs?|testbed)\b(?!'s)"
    r"|(?:tests|runs|experiments|benchmarks) (?:use|ran|were)|we(?: will|'ll) (?:use|run|test"
    r"|bench)"
)
# "It supports S3" and "works with vLLM" say what a product offers.
_ADVERTISED = words(
    r"support(?:s|ed|ing)?\b|compatib|works? (?:\w{1,12} )?(?:with|on|for|across)\b|integrates?\b"
    r"|available (?:on|for)|also (?:runs?|works?|appl)|appl(?:y|ies) to|carr(?:y|ies) over"
    r"|extends? to|requires?\b|recommend|typically|usually|designed (?:to|for)|roadmap|planned"
    r"|customers|pricing|per (?:gpu.)?hour"
)
# "It would take longer" and "other vendors report" are not about these runs.
_SUPPOSED = words(
    r"(?:would|should|must|might|imagine|suppose|hypothetical)\b|expect|if (?:you|we)\b|whether"
    r"|(?:^|, |to |always |so )(?:ask|demand|insist|beware|look for)\b|always check|tells? you"
    r"|matters\b|hides:|likely|probably|presumably|we (?:want|aim|are exploring)|we're exploring"
    r"|(?:(?:other|most|many|some) (?:vendors|benchmarks|papers|posts|teams)|others|competitors)"
    r" (?:\w{1,10} )?(?:report|publish|quote|show|claim|give|use)\b"
)
_POSSIBLE = words(r"such as\b|e\.g\.|for example|(?:can|could|may|will|your?)\b")
_PAST_RESULT = words(
    r"(?:achieved|took|reached|fell|dropped|shrank|went from|(?:was|were) (?:blocked|paused))\b"
)
_TIMING = re.compile(r"\d ?(?:m?s|sec\w{0,4}|min\w{0,4}|[GM]i?B/s)\b|\dx (?:faster|speed)")
_TESTING = words(r"test(?:s|ed|ing)?\b|experiment|measured")
_ANY_CUE = (_DENIED, _ADVERTISED, _SUPPOSED, _POSSIBLE)

_BRACKETS = re.compile(r"\([^()]{0,200}\)")
_CLAUSE_BREAK = re.compile(
    r"[;\u2014]|, (?=so |with |meaning |and (?:the|it|all|each|our|no|this) )"
    r"| (?=(?:but|while|although|though|whereas|and we|and did|and do) )"
)
_CONCEDES = re.compile(r"(?i)(?:although|(?:even )?though|while|since|because|as|if) [^,]{1,200},")
_SHORT_REMARK_LENGTH = 18

_LAST_CELL_DENIES = re.compile(
    r"(?i): (?:no|not \w{3,12}|missing|undisclosed|unstated|[\u274c\u2717\u2718](?: no)?)\W{0,3}$"
)
_LAST_CELL_EMPTY = re.compile(r"(?i): (?:n/?a|tb[ad]|pending|(?:coming )?soon|[-\u2014?]{1,3})\.?$")
_NUMERIC_CELL = re.compile(r": ~?\d[\d.,:]{0,12}x?(?:;|$)")


class Modality(NamedTuple):
    """A clause states a fact unless it is one of these."""

    denied: bool = False
    hypothetical: bool = False
    """It advertises, promises or supposes."""


class MaskedText(NamedTuple):
    """Both versions have spaces in place of what they leave out, so that offsets still hold."""

    factual: str
    """This keeps only what is stated as a fact."""
    undenied: str
    """This also keeps what is hypothetical, since "it can be 10x faster" is a ratio to check."""


def modality(text: str) -> Modality:
    """Tell from its wording whether a clause denies something, or is only hypothetical."""
    only_possible = _POSSIBLE.search(text) and not (_TIMING.search(text) or reports_result(text))
    only_offered = (only_possible or _ADVERTISED.search(text)) and not TESTED.search(text)
    return Modality(
        denied=bool(_DENIED.search(text)),
        hypothetical=bool(only_offered or _SUPPOSED.search(text)),
    )


def reports_result(text: str) -> bool:
    """Say whether a text tells how a run came out, even among things that are only promised."""
    return bool(_PAST_RESULT.search(text) or (_TIMING.search(text) and _TESTING.search(text)))


def is_denying_row(row: str) -> bool:
    """Say whether a checklist's row ends in "No", which denies all that its other cells name."""
    return bool(_LAST_CELL_DENIES.search(row[-40:])) and not _TIMING.search(row)


def is_unfilled_row(row: str) -> bool:
    """Say whether a row of results has only "TBD" or "n/a", and so names what was not timed."""
    if not _LAST_CELL_EMPTY.search(row[-30:]):
        return False
    return not (_TIMING.search(row) or _NUMERIC_CELL.search(row))


def mask(text: str) -> MaskedText:
    """Blank out the clauses of a sentence that do not state a fact."""
    if not any(cue.search(text) for cue in _ANY_CUE):
        return MaskedText(text, text)
    factual, undenied = list(text), list(text)
    for start, end, (denied, hypothetical) in _clauses(text):
        if denied or hypothetical:
            factual[start:end] = " " * (end - start)
        if denied:
            undenied[start:end] = " " * (end - start)
    return MaskedText("".join(factual), "".join(undenied))


def _clauses(text: str) -> Iterator[tuple[int, int, Modality]]:
    """Yield the start, the end and the modality of each clause and each remark in brackets."""
    outside_brackets = _BRACKETS.sub(lambda remark: " " * len(remark[0]), text)
    cuts = {0, len(text), *(match.start() for match in _CLAUSE_BREAK.finditer(outside_brackets))}
    if concession := _CONCEDES.match(outside_brackets):
        cuts.add(concession.end())
    for start, end in pairwise(sorted(cuts)):
        yield start, end, modality(outside_brackets[start:end])
        for remark in _BRACKETS.finditer(text, start, end):
            remark_start = remark.start()
            if len(remark[0]) <= _SHORT_REMARK_LENGTH:
                # "A100 (not tested)" takes back the words before it, as far as a comma.
                comma = text.rfind(", ", start, remark_start)
                remark_start = max(remark_start - _SHORT_REMARK_LENGTH, comma, start)
            yield remark_start, remark.end(), modality(remark[0])
