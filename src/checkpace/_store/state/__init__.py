"""A training state as tagged JSON and a table of tensors, and back."""
