"""Shows a recovery receipt: whether the job recovered in a drill, check by check."""

from collections.abc import Iterable, Iterator

from checkpace._core.documents.drill import Receipt, Recovery, Verdict
from checkpace._core.wording import counted, format_bytes, format_duration, format_seconds, listing
from checkpace._report.view import (
    Chart,
    Charts,
    Checklist,
    ChecklistEntry,
    DataTable,
    Note,
    Notes,
    Quote,
    Row,
    Tile,
    VerdictMark,
    View,
)
from checkpace._report.views.measured import samples_tile
from checkpace._report.views.phrases import format_count

_MARKS: dict[Verdict, VerdictMark] = {
    "passed": VerdictMark("passed", "good"),
    "failed": VerdictMark("FAILED", "bad"),
    "inconclusive": VerdictMark("inconclusive", "unsure"),
}
_PROGRESS_SOURCES = {"ledger": "its ledger", "pattern": "--progress"}


def view(receipt: Receipt) -> View:
    """Give the view of a drill's receipt."""

    def draw() -> Iterable[Chart]:
        from checkpace._report.charts.drill import drill_charts

        return drill_charts(receipt)

    recoveries = [_recovery_row(recovery) for recovery in receipt.recoveries]
    return View(
        title="Whether the job recovers",
        headline=list(_headline(receipt)),
        parts=[
            _checks(receipt),
            Charts(draw),
            DataTable("Interruptions", recoveries, left=["Interruption"]),
            Notes([("Drilled", f"{receipt.started_at:%Y-%m-%d}.")], page_only=True),
            Notes.from_sentences(_notes(receipt)),
        ],
        tone=_MARKS[receipt.verdict].tone,
        tiles=list(_tiles(receipt)),
        method=[
            "The command ran without interruption, as a reference. It was then interrupted and "
            "launched again, and what followed was compared with the reference. This proves "
            "recovery for this command, on this machine and storage, at the moments tried."
        ],
    )


def _headline(receipt: Receipt) -> Iterator[str]:
    deciding = listing(check.name for check in receipt.checks if check.verdict == receipt.verdict)
    if receipt.passed:
        count = counted(len(receipt.recoveries), "interruption")
        yield f"The drill passed: the job recovered from {count}."
    elif receipt.verdict == "failed":
        yield f"The drill failed, on {deciding}."
    else:
        yield f"The drill is inconclusive, on {deciding}."

    if restores := receipt.restores_s:
        count = f"{len(restores.samples):,}"
        spread = f"{format_seconds(restores.min)} to {format_seconds(restores.max)} in {count}"
        if len(restores.samples) == 1:
            spread = "timed once"
        median = format_seconds(restores.median)
        yield f"A restore takes {median} through the first step ({spread})."


def _tiles(receipt: Receipt) -> Iterator[Tile]:
    passed = [check for check in receipt.checks if check.verdict == "passed"]
    yield Tile("Checks passed", f"{len(passed)} of {len(receipt.checks)}")
    if receipt.restores_s:
        yield samples_tile("A restore takes", receipt.restores_s)
    if notices := receipt.notices:
        spread = f"95%: {notices.low:.0%} to {notices.high:.0%}"
        yield Tile("Notices saved in time", f"{notices.saved} of {notices.sent}", spread)


def _checks(receipt: Receipt) -> Checklist:
    entries = []
    for check in receipt.checks:
        output = [Quote(line) for line in check.output]
        entries.append(ChecklistEntry(check.name, _MARKS[check.verdict], check.detail, output))
    columns = ("Check", "Verdict", "What was seen")
    return Checklist("The checks", entries, columns, mark_width=14, featured=True)


def _recovery_row(recovery: Recovery) -> Row:
    def time(time_s: float | None) -> str:
        return "" if time_s is None else format_seconds(time_s)

    return {
        "Interruption": "kill in a save" if recovery.in_save else recovery.kind,
        "At step": format_count(recovery.at_step),
        "Saved": format_count(recovery.saved_step),
        "Next": format_count(recovery.first_step) or "none",
        "Steps lost": format_count(recovery.lost_steps),
        "Restore": time(recovery.restore_s),
        "To durable": time(recovery.notice_s),
    }


def _notes(receipt: Receipt) -> Iterator[Note]:
    yield "Reference", _reference(receipt)
    yield "Saves", _saves(receipt)
    yield "Notices", _notices(receipt)
    yield "Command", [receipt.command]
    yield "Machine", _machine(receipt)
    if receipt.kept_scratch:
        yield "Scratch", [receipt.kept_scratch]


def _reference(receipt: Receipt) -> Iterator[str]:
    reference = receipt.reference
    ranks = f" on {counted(reference.ranks, 'rank')}" if reference.ranks else ""
    source = _PROGRESS_SOURCES.get(reference.progress, f"the {reference.progress} preset")
    yield (
        f"{reference.runs} runs to step {reference.last_step:,}{ranks}, at "
        f"{format_seconds(reference.step_s)} a step, read from {source}."
    )
    if reference.deterministic:
        yield "Their losses are identical."
    elif reference.noise:
        yield f"Their losses differ by {reference.noise:.2g} (root mean square)."


def _saves(receipt: Receipt) -> Iterator[str]:
    if saves := receipt.saves:
        size = f" of {format_bytes(saves.bytes)}" if saves.bytes else ""
        costs = "adds" if saves.lag_s else "pauses training for"
        added = saves.added_s
        yield (
            f"One{size} {costs} {format_seconds(added.median)} ({format_seconds(added.min)} to "
            f"{format_seconds(added.max)} in {len(added.samples):,})."
        )


def _notices(receipt: Receipt) -> Iterator[str]:
    if notices := receipt.notices:
        yield (
            f"{notices.saved} of {notices.sent} led to a save in time, so the share is "
            f"{notices.low:.0%} to {notices.high:.0%} at 95% confidence."
        )
    if budget := receipt.budget:
        periods = (f"{period.source} {format_duration(period.grace_s)}" for period in budget.chain)
        yield f"Grace periods: {listing(periods)}."
        if budget.needed_s:
            yield f"A notice needs {format_seconds(budget.needed_s)}."


def _machine(receipt: Receipt) -> Iterator[str]:
    machine = receipt.machine
    facts = [
        counted(machine.cores, "core"),
        f"{format_bytes(machine.memory_bytes)} of memory",
        *(f"{count} x {name}" for name, count in machine.accelerators.items()),
        machine.os,
        f"scratch on {receipt.storage.file_system}",
    ]
    yield f"{', '.join(facts)}."
    if receipt.reference.hosts:
        yield f"That is where it was submitted. It ran on {receipt.reference.hosts}."
