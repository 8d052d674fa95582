"""What the saves cost, from every launch's ledger or else from the pauses between steps."""

from collections.abc import Iterator, Sequence

from checkpace._core import ledger, samples
from checkpace._core.documents.drill import SaveCosts
from checkpace._drill.reference import Reference
from checkpace._drill.watching.trace import Trace


def save_costs(traces: Sequence[Trace], reference: Reference) -> SaveCosts | None:
    if costs := [each for trace in traces for each in trace.all(ledger.Cost)]:
        return SaveCosts(
            added_s=samples.summary(each.added_s for each in costs),
            lag_s=samples.summary(each.lag_s for each in costs),
            bytes=next((each.bytes for each in reversed(costs) if each.bytes), None),
        )
    added = samples.summary_if_any(
        each for run in reference.runs for each in _pauses(run, reference)
    )
    return SaveCosts(added_s=added, lag_s=None, bytes=reference.bytes) if added else None


def load_s(traces: Sequence[Trace]) -> float | None:
    restores = (each for trace in traces for each in trace.all(ledger.Restore))
    found = samples.summary_if_any(each.load_s for each in restores if each.step and each.load_s)
    return found.median if found else None


def slowest_save_s(traces: Sequence[Trace], reference: Reference) -> float | None:
    """From its beginning until it is durable."""
    found = [each.durable_s for trace in traces for each in trace.all(ledger.Saved)]
    for run in () if found else reference.runs:
        found += _pauses(run, reference)
        found += [
            each.at - run.steps.seen[step]
            for each in run.saves
            if (step := reference.saved_step(each)) in run.steps.seen
        ]
    return max(found, default=None)


def _pauses(run: Trace, reference: Reference) -> Iterator[float]:
    """By how much the steps around each save took longer than the same number of others."""
    seen = run.steps.seen
    busy = {each.shown for each in run.saves} or {shown for shown, _ in reference.writes(run)}
    for step in sorted(busy):
        if step in seen and (later := reference.after(step)) in seen:
            assert later is not None
            yield max(seen[later] - seen[step] - (later - step) * reference.step_s, 0)
