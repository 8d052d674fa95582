"""The PyTorch checkpoint store. docs/format.md specifies what it writes."""
