"""What a launch can be seen to do: its output, its ledger and its files."""
