"""Measurements behind the figures in docs/benchmarks.md and docs/validation.md."""
