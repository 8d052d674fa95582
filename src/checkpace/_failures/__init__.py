"""Failure rates, survival fits and their diagnostics."""
