"""A claim, as the rules read it from a page."""

from pathlib import PurePath

from checkpace._audit.pages.page import Page
from checkpace._audit.reading import machine, method, subject
from checkpace._audit.reading.clocks import clocks
from checkpace._audit.reading.overheads import overheads
from checkpace._audit.reading.pool import Pool
from checkpace._audit.reading.prose_ratios import prose_ratios
from checkpace._audit.reading.rows import CLOCKS, baseline_name, prose_rows, rival_names, table_rows
from checkpace._audit.reading.setup import setup, worse
from checkpace._audit.reading.sheets import Sheet, sheets
from checkpace._audit.reading.statements import Statements, statements
from checkpace._audit.reading.table_ratios import table_ratios
from checkpace._core.documents.audit import Claim, Item, Items, Row

_MOST_NOTES = 3


def from_page(page: Page, path: str, read_as: str) -> Claim:
    tables = {each: list(table_ratios(each)) for each in sheets(page)}
    with_speedups = {
        sheet
        for sheet, stated in tables.items()
        if any(each.ratio.operands and each.ratio.form == "multiple" for each in stated)
    }
    timed = [each for each in tables if each.timed or each in with_speedups]
    said = statements(page, [each.table for each in timed], has_speedups=bool(with_speedups))
    base = {"file": path, "read_as": read_as, "name": PurePath(path).name, "machine_read": True}
    if not said.has_benchmark:
        nothing = dict.fromkeys(Items.model_fields, Item(status="missing"))
        return Claim.model_validate(base | {"has_benchmark": False, "items": nothing})
    ratios = [each.ratio for stated in tables.values() for each in stated]
    ratios += prose_ratios(said.every, Pool(tables.items()))
    rows = [each for each in _rows(timed, said) if each.line not in page.shifted]
    baseline = next(filter(None, map(baseline_name, timed)), None)
    facts, asserted = setup(said, rows, baseline or method.baseline_in_prose(said))
    found = {
        "has_benchmark": True,
        "items": _items(page, said, timed, system_level=facts.capture == "system-level"),
        "ratios": sorted(ratios, key=lambda each: each.line),
        "setup": facts,
        "rows": rows,
        "overheads": list(overheads(said, facts)),
        "asserted": asserted,
        "worse": worse(said),
        "notes": page.unread[:_MOST_NOTES],
    }
    return Claim.model_validate(base | found)


def _rows(timed: list[Sheet], said: Statements) -> list[Row]:
    usual = max(CLOCKS, key=lambda clock: sum(1 for _ in said.find(CLOCKS[clock])))
    rows = [row for each in timed for row in table_rows(each, usual)]
    rows = rows or [row for each in said.scoped if each.result for row in prose_rows(each)]
    # A page about one checkpoint gives its size once, and not in each row.
    sizes = {size for _, size in subject.sizes(said)}
    if len(sizes) == 1 and len({(each.model, each.parameters) for each in rows}) == 1:
        rows = [each.model_copy(update={"bytes": each.bytes or min(sizes)}) for each in rows]
    return sorted(rows, key=lambda each: each.line)


def _items(page: Page, said: Statements, timed: list[Sheet], *, system_level: bool) -> Items:
    arms = list(dict.fromkeys(filter(None, map(baseline_name, timed))))
    rivals = [name for each in timed for name in rival_names(each)]
    hardware = machine.hardware(said)
    return Items(
        model=subject.model(said).item(page),
        checkpoint_size=subject.checkpoint_size(said, system_level=system_level).item(page),
        hardware=hardware.item(page),
        engine=machine.engine(said).item(page),
        clocks=clocks(said).item(page),
        baseline=method.baseline(said, arms, rivals, hardware=bool(hardware.hits)).item(page),
        storage=machine.storage(said, arms).item(page),
        runs=method.runs(said).item(page),
        after_restore=method.after_restore(said).item(page),
    )
