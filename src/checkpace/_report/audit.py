"""An audit, for the terminal."""

import re
from collections import Counter
from collections.abc import Iterator

from checkpace._core.documents.audit import (
    Audit,
    AuditComparison,
    Audited,
    CheckedRatio,
    Item,
    Names,
    Row,
    Trend,
)
from checkpace._core.wording import counted, format_bytes, format_number, format_seconds, listing
from checkpace._report import audit_comparison
from checkpace._report.audit_common import clipped, numbered, tally
from checkpace._report.layout import notes, page, paragraph, table

_MOST_RATIOS = 20
_MOST_ROWS = 10
_MOST_WORSE = 5
_LONGEST_QUOTE = 200
VERDICTS = {
    "does_not_reproduce": "DOES NOT reproduce",
    "no_operands": "no pair of numbers",
    "within_rounding": "within rounding",
    "reproduces": "reproduces",
}
_FOLLOWS = {
    "bytes": "Restore time follows the bytes.",
    "parameters": "Restore time follows the parameter count.",
    "both": "Restore time rises with bytes and parameters alike, and these rows cannot part them.",
    "neither": "Restore time follows neither the bytes nor the parameters.",
}


def render(audit: Audit | AuditComparison) -> str:
    if isinstance(audit, AuditComparison):
        return audit_comparison.render(audit)
    if not audit.inputs.files:
        return paragraph(f"Wrote {audit.inputs.write_claim}. Fill it in, and then audit it.")
    target = audit.inputs.write_claim
    wrote = [f"Wrote {target}. Correct it, and then audit it."] if target else []
    return page(
        "\n".join(map(paragraph, [*headline(audit), *wrote])),
        "\n".join(_item(key, item) for key, item in audit.items),
        _timings(audit.rows),
        _ratios(audit.ratios),
        notes(remarks(audit) if audit.has_benchmark else []),
        paragraph(rebuilding(audit)) + "\nQuestions to send:\n" + numbered(audit.questions),
    )


def headline(audit: Audited) -> Iterator[str]:
    if not audit.has_benchmark:
        yield f"No benchmark was found in {audit.name}."
    else:
        yield f"{audit.name} discloses {tally(audit)}."
        counts = Counter[str](each.verdict for each in audit.ratios)
        parts = {
            "reproduces": ("reproduces", "reproduce"),
            "within_rounding": ("is within rounding", "are within rounding"),
            "does_not_reproduce": ("does not reproduce", "do not reproduce"),
            "no_operands": ("has no pair of numbers", "have no pair of numbers"),
        }
        said = [f"{n:,} {words[n > 1]}" for key, words in parts.items() if (n := counts[key])]
        total = counted(len(audit.ratios), "ratio")
        yield f"Of its {total}, {listing(said)}." if said else "It claims no ratio."
    if audit.machine_read:
        yield "Machine-read: rules found all this, so check it against the quoted lines."


def _item(key: str, item: Item) -> str:
    indent = " " * 11
    lacks = f"Lacks {item.lacks}. " * bool(item.lacks)
    gap = f": {lacks}{item.hides}" if item.hides else ""
    quotes = (
        paragraph(clipped(each.text, _LONGEST_QUOTE), f"{each.line:>8} | ", f"{'':>8} | ")
        for each in item.evidence
    )
    return "\n".join([paragraph(key + gap, item.status.ljust(len(indent)), indent), *quotes])


def timing_row(row: Row, width: int) -> dict[str, str]:
    return {
        "Line": str(row.line),
        "Timed": clipped(", ".join(filter(None, (row.model, row.system))), width),
        "Size": format_bytes(row.bytes) if row.bytes else "",
        "Clock": row.clock,
        "Time": format_seconds(row.time_s),
        "Baseline": format_seconds(row.baseline_s) if row.baseline_s else "",
    }


def _timings(rows: tuple[Row, ...]) -> str:
    shown = [timing_row(each, 34) for each in rows[:_MOST_ROWS]]
    more = len(rows) - _MOST_ROWS
    return table(shown, left=["Timed", "Clock"]) + f"\n{more:,} more are in --json." * (more > 0)


def worst_ratios(ratios: tuple[CheckedRatio, ...], most: int) -> list[CheckedRatio]:
    worst = sorted(ratios, key=lambda each: list(VERDICTS).index(each.verdict))[:most]
    return sorted(worst, key=lambda each: each.line)


def _ratios(ratios: tuple[CheckedRatio, ...]) -> str:
    shown = worst_ratios(ratios, _MOST_RATIOS)
    rows = [row for each in shown for row in _ratio_rows(each)]
    legend = ['~ from a rounded or "about" figure.'] * any(each.rounded for each in shown)
    legend += ["* the pair was looked for elsewhere on the page."] * any(e.searched for e in shown)
    if more := len(ratios) - len(shown):
        legend.append(f"{more:,} more, none of them worse, are in --json.")
    blocks = [table(rows, left=["From", "Verdict"]), paragraph(" ".join(legend))]
    return "\n".join(filter(None, blocks))


def _ratio_rows(ratio: CheckedRatio) -> Iterator[dict[str, str]]:
    first = {
        "Line": str(ratio.line),
        "Claimed": clipped(_short(ratio.claimed), 14),
        "Computed": "",
        "From": "",
        "Verdict": VERDICTS[ratio.verdict] + " " + "~" * ratio.rounded + "*" * ratio.searched,
    }
    if not ratio.operands:
        yield first
    pairs = [f"{above} / {below}".replace("seconds", "s") for above, below in ratio.operands]
    if ratio.form == "mean":
        pairs = [f"the mean of {counted(len(pairs), 'pair')}"] * len(ratio.computed)
    for pair, value in zip(pairs, ratio.computed, strict=True):
        source = clipped(pair.replace("about ", "~"), 23)
        yield first | {"Computed": computed(ratio, value), "From": source}
        first = dict.fromkeys(first, "")


def computed(ratio: CheckedRatio, value: float) -> str:
    return (
        f"{format_number(value * 100)}%"
        if ratio.form in ("change", "share")
        else f"{format_number(value)}x"
    )


def _short(claimed: str) -> str:
    text = re.sub(r"(?<=[\dx%]) (?:to|and) ", "-", claimed.removeprefix("between "))
    return re.sub(r"(?<=\d) times", "x", text.replace(" percent", "%"))


def _names(names: Names) -> Iterator[str]:
    for kind, found in names:
        if found:
            yield f"{kind.capitalize()}: {listing(found)}."


def remarks(audit: Audited) -> list[tuple[str, Iterator[str] | list[str]]]:
    setup = audit.setup
    timed = Names(hardware=setup.hardware, engines=setup.engines, models=setup.models)
    scope = [
        setup.capture,
        setup.saves and f"saving {setup.saves}",
        setup.purpose and f"for {setup.purpose}",
    ]
    return [
        ("Capture", [f"{', '.join(filter(None, scope)) or 'not stated'}.".capitalize()]),
        ("Timed", _names(timed)),
        ("Asserted", _names(audit.asserted)),
        ("Scaling", _scaling(audit)),
        ("Worse", _worse(audit.worse)),
        ("Notes", list(audit.notes)),
        ("Source", [audit.source or ""]),
    ]


def _worse(said: tuple[str, ...]) -> Iterator[str]:
    yield from (clipped(each, _LONGEST_QUOTE) for each in said[:_MOST_WORSE])
    if len(said) > _MOST_WORSE:
        yield f"{len(said) - _MOST_WORSE:,} more are in --json."


def _scaling(audit: Audited) -> Iterator[str]:
    found = audit.scaling
    yield _FOLLOWS.get(found.follows) or (
        f"Too few restores with a size or a count ({found.rows}) to tell whether their time "
        "follows bytes or parameters."
    )

    def line(trend: Trend, each: float, unit: str) -> str:
        slope = f"{'-+'[trend.slope_s >= 0]} {format_number(abs(trend.slope_s) * each)}s"
        p = f"p = {trend.p_value:.2g}" if trend.p_value >= 0.001 else "p < 0.001"
        return f"{trend.intercept_s:.3g}s {slope} {unit} ({counted(trend.rows, 'row')}, {p})."

    if found.by_bytes:
        yield f"By size: {line(found.by_bytes, 2**30, 'a GiB')}"
    if found.by_parameters:
        yield f"By parameters: {line(found.by_parameters, 1e9, 'a billion')}"
    if bool(found.by_bytes) != bool(found.by_parameters):
        yield f"Too few rows give {'parameters' if found.by_bytes else 'a size'} to test that."
    rates = [e.bytes / e.time_s for e in audit.rows if e.bytes and e.clock != "save"]
    if rates:
        ends = dict.fromkeys(f"{format_bytes(each)}/s" for each in (min(rates), max(rates)))
        yield f"The rows imply {' to '.join(ends)}."


def rebuilding(audit: Audited) -> str:
    if audit.rebuildable:
        return "The run can be rebuilt from what is stated."
    gaps = [key for key, item in audit.items if item.status != "disclosed"]
    return f"The run cannot be rebuilt from what is stated: it needs {listing(gaps, 9)}."
