"""Where the benchmarks find their data, and how they report."""

from pathlib import Path

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
"""Public traces, which are kept beside the checkout and never in it."""


class Results:
    def __init__(self):
        self.missed = []

    def add(self, name, value, *, at_least=None, at_most=None):
        bounds = [f">= {at_least:g}"] if at_least is not None else []
        bounds += [f"<= {at_most:g}"] if at_most is not None else []
        met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
        verdict = f"{'met' if met else 'MISSED'}: {', '.join(bounds)}" if bounds else ""
        print(f"  {name:<66} {value:>8.3f}  {verdict}", flush=True)
        if not met:
            self.missed.append(name)

    def skip(self, name, reason):
        print(f"  {name}: skipped, as {reason}")
