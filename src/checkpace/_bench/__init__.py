"""Measure what checkpoints cost, and state how they were measured.

There are two benchmarks. `training` is `checkpace bench`, and `serving` is `checkpace bench-serve`.
They are built alike: `rounds` runs the cases in turn and keeps the raw timings, `results` reduces
those to summaries and ratios, `findings` and `disclosure` put them into words, and `measure` makes
the document. Start reading at `measure`.

The modules at this level hold what the two share: `runs` orders the cases and writes the command
that repeats them, `ratios` has the statistics, and `findings` and `disclosure` have the sentences.
"""
