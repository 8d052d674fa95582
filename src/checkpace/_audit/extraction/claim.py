"""Run the rules over a page, and gather what they find into a claim."""

from pathlib import PurePath

from checkpace._audit.extraction import clocks, machine, method, setup, timings, workload
from checkpace._audit.extraction.prose_ratios import prose_ratios
from checkpace._audit.extraction.statements import Statements, read_statements
from checkpace._audit.extraction.table_pairs import TablePairs
from checkpace._audit.extraction.table_ratios import TableRatio, table_ratios
from checkpace._audit.extraction.tables import NumericTable, numeric_tables
from checkpace._audit.pages.page import Page
from checkpace._core.documents.audit import Claim, Item, Items

_MAX_NOTES = 3


def from_page(page: Page, path: str, read_as: str) -> Claim:
    """Extract the claim of a page. `read_as` names the format that the page was parsed from."""
    by_table = {table: list(table_ratios(table)) for table in numeric_tables(page)}
    with_speedups = {table for table, ratios in by_table.items() if _has_speedup(ratios)}
    result_tables = [table for table in by_table if table.has_timings or table in with_speedups]
    statements = read_statements(page, result_tables)
    origin = {"file": path, "read_as": read_as, "name": PurePath(path).name, "machine_read": True}
    if not (with_speedups or statements.describes_benchmark):
        all_missing = dict.fromkeys(Items.model_fields, Item(status="missing"))
        return Claim.model_validate(origin | {"has_benchmark": False, "items": all_missing})

    ratios = [cell.ratio for cells in by_table.values() for cell in cells]
    ratios += prose_ratios(statements.all, TablePairs(by_table))
    rows = timings.rows(result_tables, statements)
    baselines = list(dict.fromkeys(filter(None, map(timings.baseline_name, result_tables))))
    baseline = baselines[0] if baselines else method.baseline_in_prose(statements)
    facts, asserted = setup.setup_and_asserted(statements, rows, baseline)
    found = {
        "has_benchmark": True,
        "items": _items(statements, result_tables, baselines, facts.capture == "system-level"),
        "ratios": sorted(ratios, key=lambda ratio: ratio.line),
        "setup": facts,
        "rows": rows,
        "overheads": list(setup.overheads(statements, facts)),
        "asserted": asserted,
        "worse": setup.worse_results(statements),
        "notes": page.notes[:_MAX_NOTES],
    }
    return Claim.model_validate(origin | found)


def _has_speedup(cells: list[TableRatio]) -> bool:
    return any(cell.ratio.operands and cell.ratio.form == "multiple" for cell in cells)


def _items(
    statements: Statements, tables: list[NumericTable], baselines: list[str], system_level: bool
) -> Items:
    rivals = [name for table in tables for name in timings.rival_names(table)]
    hardware = machine.hardware_item(statements)
    return Items(
        model=workload.model_item(statements),
        checkpoint_size=workload.size_item(statements, system_level=system_level),
        hardware=hardware,
        engine=machine.engine_item(statements),
        clocks=clocks.clocks_item(statements),
        baseline=method.baseline_item(
            statements, baselines, rivals, has_hardware=hardware.status != "missing"
        ),
        storage=machine.storage_item(statements, baselines),
        runs=method.runs_item(statements),
        after_restore=method.after_restore_item(statements),
    )
