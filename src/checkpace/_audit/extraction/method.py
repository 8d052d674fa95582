"""Find how the benchmark was measured: the baseline, the runs, and the workload afterwards."""

import re

from checkpace._audit.extraction.names import ENGINE, LOADER, QUANTITY, quantity, words
from checkpace._audit.extraction.statements import OPERATION, Mention, Statements
from checkpace._core.documents.audit import Item

# The baseline's name follows "compared with" or "faster than", unless it is vague.
_AGAINST = words(
    r"(?:compar(?:e[sd]?|ing|ison)\b[^;]{0,80}?\b(?:to|with|against|and|vs)"
    r"|outperform(?:s|ed|ing)?|beats?"
    r"|(?:speed-?ups?|improvements?|gains?) over|(?:fast|slow|quick|low|short)er than"
    r"|vs\.?|versus|relative to|against|instead of) (?![~\d])(?:an? |the )?"
    r"(?P<name>[\w.:-]{1,30}(?: (?!on |in |for |with |at |and |by |when )[\w.-]{1,30}){0,2})"
)
_VAGUE = words(
    r"state.of|traditional|other|existing|compet|alternativ|before|ever|previous|baseline"
    r"|convention|industry|their\b|leading|typical|th(?:at|is|ese|ose)\b|it\b"
)
# This matches "The baseline is torch.save".
_DEFINED = words(
    r"baselines?(?: \w{1,10})?(?::| is| was| are| were| uses| used| \() ?(?![~\d]|n/?a\b|much|slow)"
    r"(?:an? |the )?(?P<name>[\w.-]{1,30}(?: (?!on |in |of |with |at |and )[\w.-]{1,30})?)"
    r"|as (?:the|a|our) baseline|\(baseline\)|cold[ -](?:start|boot)s? (?:is|means) (?:the|an?) "
)
# These are baselines when a sentence sets their time beside another.
_TYPICAL_BASELINE = words(
    rf"cold[ -]?(?:start|boot)|native|from scratch|vanilla|stock\b|{LOADER.pattern}"
    r"|sync(?:hronous)?\b|hugging ?face|without (?!gds)\w{2,20}"
)
_LIKE_A_NAME = re.compile(
    rf"(?i)[\w. -]{{0,30}}?(?:{_TYPICAL_BASELINE.pattern}|{ENGINE.pattern})\S{{0,20}}"
    r"|(?-i:[A-Z])\S{2,30}"
)
# A column called only "Baseline" or "Before" does not say what that was.
_GENERIC = words(
    r"(?:baseline|before|reference|original|default|standard|normal)\W*(?:time|m?s\b|$)"
)
_TIME_OR_MULTIPLE = re.compile(r"\d ?(?:s|sec\w{0,4}|min\w{0,4}|ms|x)\b")
_OTHER_HARDWARE = words(
    r"(?:different|other|another|older) (?:hardware|gpus?|machines?|cluster)"
    r"|published (?:by|figures?|numbers?)"
)
_OF_BASELINE = words("baseline|cold")
_SAME_HARDWARE = words(
    r"(?:same|identical) (?:\w{1,10} ){0,2}(?:hardware|machine|node|gpu|host|cluster|instance)"
)
_MAX_TABLE_NAMES = 20

# This matches "five runs", "the median of 10", "repeated 3 times" and "n = 5".
_RUN_COUNT = words(
    rf"(?<![\d.,])({QUANTITY}) (?:[a-z-]{{3,12}} ){{0,2}}(?<!warmup )(?<!warm-up )(?<!gpu )"
    r"(?<!training )(?:runs|trials|repetitions|repeats|reps|measurements)\b"
    r"(?! (?:from|until|the|an?) )"
    rf"|(?<![\d.,])({QUANTITY}) (?:timed )?(?:restores|cold starts|loads|iterations|samples)\b"
    r"(?=[^;]{0,50}?\b(?:median|mean|averag|p50|min\b))"
    r"|(?:averaged?|mean|median|best|p50|fastest)\b[^;:]{0,40}?\b(?:of|over|across) (?:the )?"
    rf"({QUANTITY})\b(?![.,]\d| ?(?:[%x]|[kmgt]i?b|m?s\b|sec|min|hour|gpu|node|model|rank|day|tok))"
    r"|(?:repeated|ran|run|loaded|measured|executed|timed|restored|saved|tested)\b[^;]{0,40}?"
    rf"\b(?:({QUANTITY}) times(?! (?:\w{{2,9}}er|as|more|less))|(twice|thrice)(?! as))"
    rf"|(?<![\d.,])({QUANTITY}) (?:iterations|restores|loads|saves) (?:each|per (?:con|mod|case))"
    r"|(?:^|[;(] ?|, )(?:n ?= ?|(?:runs|trials|repetitions|repeats)(?: per \w{1,12})?: )(\d{1,5})\b"
)
_SINGLE_RUN = words(
    r"(?<![\d.,])(?:single|one|1)[ -](?:timed )?(?:run|trial|measurement|sample)\b"
    r"|(?:ran|run|measured|timed|tested|executed)\b[^;.]{0,30}?\bonce\b(?! the| it| a )"
)
# This matches a deviation, a range, percentiles, or the times of single runs.
_SPREAD = words(
    r"std\.? ?dev|stdev|std\b(?!:)|standard (?:deviation|error)|(?-i:SD\b|IQR\b|CI\b[:)])|\u03c3"
    r"|variance (?:of|was|is)|confidence intervals?|error bars?|interquartile|min\b.{0,25}\bmax\b"
    r"|p(?:50|90)\b.{0,60}\bp9\d|(?:runs|trials|times) (?:\w{1,8} )?(?:ranged|varied|within)"
    r"|median\b.{0,40}\bp9\d|variation (?:of|was|below|under|within|<)"
    r"|run ?#?1\b.{0,40}\brun ?#?2\b"
    r"|runs[^:;]{0,12}: [\d.]{1,9}(?: ?m?s)?(?:, | ?/ ?)\d"
    r"|(?:spread|range)(?: of| was| is|:)?(?: under| within)? ~?\d|std: \d|min.max"
    r"|within [\d.]{1,5} ?(?:%|m?s) of (?:the (?:median|mean)|each other)"
    r"|(?:runs|trials|times)(?: were|:) (?:[\d.]{1,9} ?m?s(?:,? and|,) ){2}\d"
)
# This matches a table's row for a second or a later run.
_RUN_BY_RUN = words(r"(?:^|; )(?:run|trial|rep(?:etition|eat)?)(?: ?#| no\.?)?: #?([2-9])(?=;)")
_PLUS_MINUS = re.compile(r"\u00b1|\+/-")
_STATISTIC = words(r"(?:average[ds]?|averaging|avg|mean|median|p50|p9\d)\b(?! that| the| a )")
_TIMED = words(r"time|latency|load|restor|start|sav|\(m?s\)|sec|\d ?s\b|runs|speed")

_AFTERWARDS = words(
    r"(?:after|post|following|once)[ -](?:(?:a|the|each|every|being|it is) )?"
    r"(?:(?:checkpoint|snapshot|server|job) (?:was|is) )?(?:restor|resum|wak|recover|migrat|reload)"
    r"|after (?:the )?load(?:ing)?,|(?:inference|throughput|latency) afterwards?"
    r"|(?:^|[:;] |training )(?:restored|resumed)\b|(?:tok\w{0,3}/s|throughput|ttft) after\b"
    r"|(?:restored|resumed|woken) (?:[a-z]{2,10} )?"
    r"(?:server|model|worker|process|engine|instance|replica|job|run|workload|container|pod|agent)"
)
_PERFORMANCE = words(
    r"throughput|(?<!restore )(?<!resume )latency|tok(?:en)?s? ?(?:/|per )s|ttft|tpot"
    r"|step time|mfu|steps?/s"
    r"|requests? ?(?:a |per |/)s|time to first token|inter-token|performance"
    r"|inference (?:time|speed|after)|s(?: per |/)(?:step|it)|(?:first"
    r"|second) (?:\w{1,6} )?(?:request|infer)"
)
_UNCHANGED = words(
    r"same\b|identical|unchanged|match|equal|no (?:\w{1,12} )?(?:loss|degrad|diff)|="
)
_FIGURE = re.compile(r"(?i)\d ?(?:%|x\b|m?s\b|tok|req|times|step)|: ~?\d")


def baseline_item(
    statements: Statements, baselines: list[str], rivals: list[str], *, has_hardware: bool
) -> Item:
    """Look for what the baseline is, and for its hardware.

    `baselines` are the names of the tables' baselines. `rivals` are the systems that the tables
    time side by side, which show at least that there was a comparison.
    """
    in_tables, in_prose = _find_in_tables(statements, baselines), _comparisons(statements)
    named = [
        *statements.find(_DEFINED),
        *(cell for cell in in_tables if not _GENERIC.match(cell.match[0])),
        *(than for than in in_prose if than.is_specific and not _VAGUE.match(than.match["name"])),
        *_typical_baselines(statements),
    ]
    compared = named or in_tables or in_prose or _find_in_tables(statements, rivals)
    if not compared:
        return Item(status="missing")

    if statements.find(_OTHER_HARDWARE, _OF_BASELINE):
        hardware = []
    elif same := statements.find(_SAME_HARDWARE):
        hardware = sorted(same, key=lambda mention: not _OF_BASELINE.search(mention.text))
    else:
        # Unless the page says otherwise, its one setup is the baseline's too.
        hardware = named if has_hardware else []
    parts = {"what the baseline is": named, "its hardware": hardware}
    return statements.item(parts, hints=compared)


def baseline_in_prose(statements: Statements) -> str | None:
    """Return the baseline's name, as the page's sentences give it."""
    names = [mention.match["name"] for mention in statements.find(_DEFINED)]
    for comparison in _comparisons(statements):
        # The words after "than" are a name only if they look like one.
        if match := _LIKE_A_NAME.match(comparison.match["name"]):
            names.append(match[0])
    exact = next((name.strip(".:") for name in names if name and not _VAGUE.match(name)), None)
    if exact:
        return exact
    return next((mention.match[0] for mention in _typical_baselines(statements)), None)


def _find_in_tables(statements: Statements, names: list[str]) -> list[Mention]:
    """Find the names in headers and rows, by their first two words."""
    if not names:
        return []
    starts = sorted({re.escape(" ".join(name.split()[:2])) for name in names[:_MAX_TABLE_NAMES]})
    mentions = statements.find(re.compile("|".join(starts)))
    return [mention for mention in mentions if mention.sentence.kind in ("header", "row")]


def _comparisons(statements: Statements) -> list[Mention]:
    """Find what the page compares itself with, and put first the sentences that give a result."""
    mentions = [
        mention
        for mention in statements.find(_AGAINST)
        if mention.statement.is_result or OPERATION.search(mention.text)
    ]
    return sorted(mentions, key=lambda mention: not mention.statement.is_result)


def _typical_baselines(statements: Statements) -> list[Mention]:
    """Find "cold start" and the like in sentences that give two times or a time and a multiple."""
    return [
        mention
        for mention in statements.find(_TYPICAL_BASELINE)
        if mention.statement.is_result
        and not mention.statement.in_result_table
        and len(_TIME_OR_MULTIPLE.findall(mention.text)) > 1
    ]


def runs_item(statements: Statements) -> Item:
    """Look for the number of runs and for their spread."""
    counts = _several_runs(statements)
    plus_minus, other_spreads = statements.find(_PLUS_MINUS), statements.find(_SPREAD)
    if not counts:  # Then the spread may be of something other than the times.
        plus_minus = [sign for sign in plus_minus if sign.is_of_a_run or _TIMED.search(sign.text)]
        other_spreads = [spread for spread in other_spreads if _TIMED.search(spread.text)]
    spreads = plus_minus + other_spreads
    # A table with a row for each run gives both, and its last row the count.
    run_rows = [row for row in statements.find(_RUN_BY_RUN) if row.statement.in_result_table]
    if counts or spreads or run_rows:
        return statements.item(
            {"the number of runs": counts or run_rows[-1:], "their spread": spreads or run_rows}
        )
    if single := _single_run(statements):
        return statements.item({"a second run, and so a spread": []}, hints=single)
    averages = statements.find(_STATISTIC, _TIMED)
    return statements.item({"the number of runs and their spread": []}, hints=averages)


def run_count(statements: Statements) -> int | None:
    """Return the fewest runs that stand behind any figure."""
    if several := _several_runs(statements):
        return min(quantity(mention.match) for mention in several)
    return 1 if _single_run(statements) else None


def _several_runs(statements: Statements) -> list[Mention]:
    return [count for count in statements.find(_RUN_COUNT) if quantity(count.match) > 1]


def _single_run(statements: Statements) -> list[Mention]:
    """Find where the page says that it ran once, which "more than one run" does not say."""
    counted = [count for count in statements.find(_RUN_COUNT) if quantity(count.match) == 1]
    worded = [
        mention
        for mention in statements.find(_SINGLE_RUN)
        if not re.search(r"(?i)warm|first|than", mention.before(20))
    ]
    return counted + worded


def after_restore_item(statements: Statements) -> Item:
    """Look for the workload's performance after a restore. Without a figure it is partial."""
    mentions = [
        mention
        for mention in statements.find(_PERFORMANCE)
        if _AFTERWARDS.search(mention.text) or _AFTERWARDS.search(mention.sentence.section.title)
    ]
    measured = [mention for mention in mentions if _FIGURE.search(mention.text)]
    unchanged = [mention for mention in mentions if _UNCHANGED.search(mention.text)]
    return statements.item({"a measured figure": measured}, hints=measured or unchanged)
