"""A recovery receipt, for the terminal."""

from collections.abc import Iterator

from checkpace._core.documents.drill import Check, Receipt, Recovery
from checkpace._core.wording import counted, format_bytes, format_duration, format_seconds, listing
from checkpace._report.layout import Notes, notes, page, paragraph, table

_MARKS = {"passed": "passed", "failed": "FAILED", "inconclusive": "inconclusive"}
_SOURCES = {"ledger": "its ledger", "pattern": "--progress"}


def render(receipt: Receipt) -> str:
    return page(
        "\n".join(map(paragraph, headline(receipt))),
        "\n".join(map(_check, receipt.checks)),
        table(list(map(recovery_row, receipt.recoveries)), left=["Interruption"]),
        notes(remarks(receipt)),
    )


def remarks(receipt: Receipt) -> Notes:
    return [
        ("Reference", _reference(receipt)),
        ("Saves", _saves(receipt)),
        ("Notices", _notices(receipt)),
        ("Command", [receipt.command]),
        ("Machine", _machine(receipt)),
        ("Scratch", filter(None, [receipt.kept_scratch])),
    ]


def headline(receipt: Receipt) -> Iterator[str]:
    names = listing(each.name for each in receipt.checks if each.verdict == receipt.verdict)
    if receipt.passed:
        count = counted(len(receipt.recoveries), "interruption")
        yield f"The drill passed: the job recovered from {count}."
    elif receipt.verdict == "failed":
        yield f"The drill failed, on {names}."
    else:
        yield f"The drill is inconclusive, on {names}."
    if found := receipt.restores_s:
        spread = (
            f"{format_seconds(found.min)} to {format_seconds(found.max)} in {len(found.samples)}"
        )
        spread = spread if len(found.samples) > 1 else "timed once"
        yield f"A restore takes {format_seconds(found.median)} through the first step ({spread})."


def _check(check: Check) -> str:
    text = paragraph(f"{check.name}: {check.detail}", _MARKS[check.verdict].ljust(14), " " * 14)
    return "\n".join([text, *(paragraph(each, "  | ", "  |   ") for each in check.output)])


def recovery_row(row: Recovery) -> dict[str, str]:
    def step(value: int | None) -> str:
        return "" if value is None else f"{value:,}"

    def time(value: float | None) -> str:
        return "" if value is None else format_seconds(value)

    return {
        "Interruption": "kill in a save" if row.in_save else row.kind,
        "At step": step(row.at_step),
        "Saved": step(row.saved_step),
        "Next": step(row.first_step) or "none",
        "Steps lost": step(row.lost_steps),
        "Restore": time(row.restore_s),
        "To durable": time(row.notice_s),
    }


def _reference(receipt: Receipt) -> Iterator[str]:
    found = receipt.reference
    ranks = f" on {counted(found.ranks, 'rank')}" if found.ranks else ""
    source = _SOURCES.get(found.progress, f"the {found.progress} preset")
    yield (
        f"{found.runs} runs to step {found.last_step:,}{ranks}, at {format_seconds(found.step_s)} "
        f"a step, read from {source}."
    )
    if found.deterministic:
        yield "Their losses are identical."
    elif found.noise:
        yield f"Their losses differ by {found.noise:.2g} (root mean square)."


def _saves(receipt: Receipt) -> Iterator[str]:
    if saves := receipt.saves:
        size, added = f" of {format_bytes(saves.bytes)}" if saves.bytes else "", saves.added_s
        yield (
            f"One{size} {'adds' if saves.lag_s else 'pauses training for'} "
            f"{format_seconds(added.median)} ({format_seconds(added.min)} to "
            f"{format_seconds(added.max)} in {len(added.samples):,})."
        )


def _notices(receipt: Receipt) -> Iterator[str]:
    if found := receipt.notices:
        yield (
            f"{found.saved} of {found.sent} led to a save in time, so the share is {found.low:.0%} "
            f"to {found.high:.0%} at 95% confidence."
        )
    if budget := receipt.budget:
        chain = listing(f"{each.source} {format_duration(each.grace_s)}" for each in budget.chain)
        needs = f" A notice needs {format_seconds(budget.needed_s)}." if budget.needed_s else ""
        yield f"Grace periods: {chain}.{needs}"


def _machine(receipt: Receipt) -> Iterator[str]:
    machine = receipt.machine
    gpus = "".join(f", {count} x {name}" for name, count in machine.accelerators.items())
    yield (
        f"{counted(machine.cores, 'core')}, {format_bytes(machine.memory_bytes)} of memory{gpus}, "
        f"{machine.os}, scratch on {receipt.storage.file_system}."
    )
    if receipt.reference.hosts:
        yield f"That is where it was submitted. It ran on {receipt.reference.hosts}."
