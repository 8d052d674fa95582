"""Measure what checkpoints cost, and state how."""
