"""When to save: the Pacer, its notices, and the ledger that it writes."""
