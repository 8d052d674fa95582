"""Several claims side by side, for the terminal."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from checkpace._core.documents.audit import Aspect, AuditComparison, Audited
from checkpace._core.wording import format_seconds
from checkpace._report.audit_common import clipped, numbered, tally
from checkpace._report.layout import WIDTH, Row, command, page, paragraph, table

HEADLINES = {
    "comparable": "Comparable.",
    "comparable_with_caveats": "Comparable, with these caveats:",
    "not_comparable": "Not comparable, so they are not ranked:",
}
_MACHINE_READ = "Pages are machine-read. To correct one, use --write-claim and audit that file."
_MARKS = {"same": "", "differs": " !", "unknown": " ?"}
_STOPS = {
    "returned": "stop when the call returns",
    "durable": "stop when it is safely stored",
    "loaded": "stop when the weights are in",
    "running": "stop when the process runs",
    "ready": "stop when ready to serve",
    "first-answer": "stop at the first answer",
    "first-step": "stop when training goes on",
}
SETTLING = (
    "To settle it, have an engineer measure them on your own hardware, with checkpace's bench "
    "extra. They fill in the capitals"
)
_LABEL_WIDTH = 14
_ABREAST = 3
_MOST_RANKED = 30
WORDS = ("Model", "Clock", "Fastest first", "System")
"""The columns of a ranking that hold no number."""


def render(found: AuditComparison) -> str:
    rows = [
        ("", [each.name for each in found.claims]),
        *((each.name + _MARKS[each.agreement], stated(each)) for each in found.aspects),
        ("disclosed", list(map(tally, found.claims))),
        ("ratios", list(map(ratios_held, found.claims))),
        ("read", ["machine-read" if e.machine_read else "as given" for e in found.claims]),
    ]
    blocks = (
        "\n".join(
            line for label, cells in rows for line in _lines(label, cells[at : at + _ABREAST])
        )
        for at in range(0, len(found.claims), _ABREAST)
    )
    why = (paragraph(each, "- ", "  ") for each in found.reasons or found.caveats)
    read_by_rules = any(each.machine_read for each in found.claims)
    return page(
        "\n".join([HEADLINES[found.verdict], *why, *[_MACHINE_READ] * read_by_rules]),
        "\n\n".join(blocks) + "\n! differs, ? not stated by all",
        *(
            paragraph(f"About {each.name}: {' '.join(said)}", rest="  ")
            for each in found.claims
            if (said := caveats_of(each))
        ),
        _ranking(found),
        _commands(found.commands),
        *(
            paragraph(f"Questions for {e.name}:") + "\n" + numbered(e.questions)
            for e in found.claims
        ),
    )


def _lines(label: str, cells: Sequence[str]) -> Iterator[str]:
    width = (WIDTH - _LABEL_WIDTH) // max(len(cells), 2) - 2
    wrapped = [textwrap.wrap(clipped(each, 150), width) for each in cells]
    for first, *parts in zip_longest([label], *wrapped, fillvalue=""):
        yield "  ".join([first.ljust(_LABEL_WIDTH), *(e.ljust(width) for e in parts)]).rstrip()


def ratios_held(claim: Audited) -> str:
    counts = Counter(each.verdict for each in claim.ratios)
    loose, wrong = counts["within_rounding"], counts["does_not_reproduce"]
    parts = [f"{counts['reproduces'] + loose} of {len(claim.ratios)} hold"]
    parts += [f"{loose} only by rounding"] * bool(loose) + [f"{wrong} wrong"] * bool(wrong)
    return ", ".join(parts) if claim.ratios else "none"


def stated(aspect: Aspect) -> list[str]:
    """Each claim's value, in words for someone who has not seen a claim file."""
    words = _STOPS if aspect.name == "clocks" else {}
    return [words.get(each, each) if each else "not stated" for each in aspect.values]


def caveats_of(claim: Audited) -> list[str]:
    """What whoever wrote the claim down would have its reader know."""
    worse = [f"Came out worse: {clipped(each, 200)}" for each in claim.worse[:3]]
    return [*claim.notes, *worse, *[f"Source: {claim.source}"] * bool(claim.source)]


def ranking_rows(found: AuditComparison, width: int) -> list[Row]:
    names = {each.file: each.name for each in found.claims}
    return [
        {
            "Model": clipped(ranking.model, width) * (not place),
            "Clock": ranking.clock * (not place),
            "Fastest first": clipped(names[each.file], width),
            "System": clipped(each.system or "", width - 4),
            "Time": format_seconds(each.time_s),
        }
        for ranking in found.rankings
        for place, each in enumerate(ranking.fastest_first)
    ]


def _ranking(found: AuditComparison) -> str:
    rows = ranking_rows(found, 20)
    more = f"\n... and {len(rows) - _MOST_RANKED:,} more, which --json lists." * (
        len(rows) > _MOST_RANKED
    )
    return table(rows[:_MOST_RANKED], left=WORDS) + more


def _commands(commands: Sequence[str]) -> str:
    return "\n".join([paragraph(f"{SETTLING}:"), *map(command, commands)]) if commands else ""
