"""An audit and a comparison of claims, for the page."""

from collections.abc import Iterator, Sequence

from checkpace._core.documents.audit import (
    Audit,
    AuditComparison,
    Audited,
    CheckedRatio,
    Item,
    Status,
)
from checkpace._report import audit as worded
from checkpace._report import audit_comparison as compared
from checkpace._report.audit_common import tally
from checkpace._report.html.parts import (
    MOST_ROWS,
    Block,
    Cell,
    Listing,
    Table,
    Tile,
    Tone,
    View,
    figures,
    some_of,
)

ITEM_NAMES = {
    "model": "Model",
    "checkpoint_size": "Checkpoint size",
    "hardware": "Hardware",
    "engine": "Engine",
    "clocks": "Clocks",
    "baseline": "Baseline",
    "storage": "Storage",
    "runs": "Runs",
    "after_restore": "After the restore",
}
_TONES: dict[str, Tone] = {
    **dict.fromkeys(["disclosed", "reproduces", "same", "comparable"], "good"),
    "within_rounding": "unsure",
    **dict.fromkeys(["partial", "no_operands", "unknown", "comparable_with_caveats"], "unsure"),
    **dict.fromkeys(["missing", "does_not_reproduce", "differs", "not_comparable"], "bad"),
}
_ABREAST = 3
_LONGEST_NAME = 80
_METHOD = (
    "A checkpoint benchmark can be rebuilt only if it states nine things. An audit says which of "
    "them a claim states, with the lines that do, and works out each ratio again from the claim's "
    "own numbers. It measures nothing, so it cannot say that the numbers are true."
)


def status_mark(status: Status) -> tuple[str, Tone]:
    return status, _TONES[status]


def of_audit(audit: Audit, among: Sequence[Audit]) -> View:
    """The items of all the page's audits stand side by side, under the first."""
    wrong = list(_wrong(audit))
    return View(
        title="What the claim discloses",
        decision=[*worded.headline(audit), *wrong, worded.rebuilding(audit).replace("_", " ")],
        tone="bad" if wrong else "good" if audit.rebuildable else "unsure",
        pictures=[_items(among[each]) for each in _groups(among) if audit is among[0]],
        details=list(_details(audit)),
        notes=worded.remarks(audit) if audit.has_benchmark else (),
        method=[_METHOD],
    )


def of_comparison(found: AuditComparison) -> View:
    groups = _groups(found.claims)
    read_by_rules = any(each.machine_read for each in found.claims)
    return View(
        title="Whether the claims can be compared",
        decision=[
            compared.HEADLINES[found.verdict],
            *(found.reasons or found.caveats),
            *(sentence for each in found.claims for sentence in _wrong(each)),
            *(f"{each.name}: {each.notes[0]}" for each in found.claims if each.notes),
            "The nine items are what a benchmark must state for someone else to repeat it.",
            *["Rules read the pages, so check what they found against the quoted lines."]
            * read_by_rules,
        ],
        tone=_TONES[found.verdict],
        tiles=[
            Tile(f"{each.name} discloses", tally(each), f"ratios: {compared.ratios_held(each)}")
            for each in found.claims
        ],
        pictures=[
            figures("Fastest first", compared.ranking_rows(found, _LONGEST_NAME), compared.WORDS),
            *(_aspects(found, each) for each in groups),
            *(_items(found.claims[each]) for each in groups),
        ],
        details=[
            *(block for each in found.claims for block in _details(each)),
            Listing(compared.SETTLING, found.commands, True),
        ],
        notes=[(each.name, compared.caveats_of(each)) for each in found.claims],
        method=[_METHOD, "Claims are ranked only where they timed the same thing in the same way."],
    )


def _wrong(claim: Audited) -> Iterator[str]:
    """The first ratio that its own figures do not give."""
    wrong = [each for each in claim.ratios if each.verdict == "does_not_reproduce"]
    for each in wrong[:1]:
        values = " to ".join(worded.computed(each, value) for value in each.computed)
        claims = f"{claim.name} claims {each.claimed} on line {each.line}"
        yield f"{claims}, but its figures give {values}."


def _groups(claims: Sequence[Audited]) -> list[slice]:
    return [slice(at, at + _ABREAST) for at in range(0, len(claims), _ABREAST)]


def _aspects(found: AuditComparison, group: slice) -> Table:
    rows = [
        [
            Cell(each.name.capitalize(), (each.agreement, _TONES[each.agreement])),
            *map(Cell, compared.stated(each)[group]),
        ]
        for each in found.aspects
    ]
    return Table("What each measured", ["", *(each.name for each in found.claims[group])], rows)


def _items(claims: Sequence[Audited]) -> Table:
    rows = [
        [Cell(name), *(_item(getattr(each.items, key)) for each in claims)]
        for key, name in ITEM_NAMES.items()
    ]
    columns = ["", *(each.name for each in claims)]
    return Table("The nine items", columns, rows)


def _item(item: Item) -> Cell:
    text = f"Lacks {item.lacks}. " * bool(item.lacks) + (item.hides or "")
    return Cell(text, status_mark(item.status), item.evidence)


def _details(claim: Audited) -> Iterator[Block | None]:
    worst = worded.worst_ratios(claim.ratios, MOST_ROWS)
    yield Table(
        f"Ratios in {claim.name}",
        ["Line", "Claimed", "Computed", "From", "Verdict"],
        list(map(_ratio, worst)),
        caption=some_of(len(worst), len(claim.ratios)),
    )
    rows = [worded.timing_row(each, _LONGEST_NAME) for each in claim.rows[:MOST_ROWS]]
    yield figures(f"Timings in {claim.name}", rows, ["Timed", "Clock"], of=len(claim.rows))
    yield Listing(f"Questions to send about {claim.name}", claim.questions)


def _ratio(ratio: CheckedRatio) -> list[Cell]:
    doubts = ["from a rounded figure"] * ratio.rounded + [
        "found elsewhere on the page"
    ] * ratio.searched
    return [
        Cell(str(ratio.line)),
        Cell(ratio.claimed),
        Cell(", ".join(worded.computed(ratio, each) for each in ratio.computed)),
        Cell("; ".join([*(" / ".join(pair) for pair in ratio.operands), *doubts])),
        Cell(mark=(worded.VERDICTS[ratio.verdict].lower(), _TONES[ratio.verdict])),
    ]
