"""Extract a claim from a parsed page, by rules for English.

`claim.from_page` runs the steps in order:

1. `tables` reads each table's cells as figures, and `table_ratios` checks the ratios in them.
2. `statements` keeps what the page states of its runs. With `clauses`, it masks whatever is only
   denied, promised or advertised, so that no later rule takes a mention for a disclosure.
3. `workload`, `machine`, `clocks` and `method` find the nine items, with the patterns in `names`.
4. `prose_ratios` checks the ratios in sentences, and looks in `table_pairs` for missing operands.
5. `timings` collects the rows, and `setup` the facts on which claims are compared.

A page may be hostile, so every repeat in a pattern is bounded, and so is the work for each table
and each ratio. The time then grows in proportion to the page, which `benchmarks/audit.py` checks.
"""
