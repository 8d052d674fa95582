"""Measure what saves and loads cost, from the ledgers or else from the pauses between steps."""

from collections.abc import Sequence

from checkpace._core import ledger, samples
from checkpace._core.documents.drill import SaveCosts
from checkpace._drill.reference import Reference
from checkpace._drill.watching.trace import LaunchTrace


def save_costs(traces: Sequence[LaunchTrace], reference: Reference) -> SaveCosts | None:
    """Summarise the saves of every launch. With no ledger, only the reference's are timed."""
    if costs := [cost for trace in traces for cost in trace.records_of(ledger.Cost)]:
        sizes = [cost.bytes for cost in costs if cost.bytes]
        return SaveCosts(
            added_s=samples.summary(cost.added_s for cost in costs),
            lag_s=samples.summary(cost.lag_s for cost in costs),
            bytes=sizes[-1] if sizes else None,
        )
    if pauses := _pauses_s(reference):
        added_s = samples.summary(pauses)
        return SaveCosts(added_s=added_s, lag_s=None, bytes=reference.checkpoint_bytes)
    return None


def median_load_s(traces: Sequence[LaunchTrace]) -> float | None:
    """Give the median time to read a checkpoint, which only a ledger tells."""
    restores = [restore for trace in traces for restore in trace.records_of(ledger.Restore)]
    loads_s = [restore.load_s for restore in restores if restore.step and restore.load_s]
    return samples.summary(loads_s).median if loads_s else None


def slowest_save_s(traces: Sequence[LaunchTrace], reference: Reference) -> float | None:
    """Give the longest time that a save took from its beginning until it was durable."""
    if saves := [saved for trace in traces for saved in trace.records_of(ledger.Saved)]:
        return max(saved.durable_s for saved in saves)
    durations = _pauses_s(reference)
    # A save in the background makes a short pause, but is announced long after its step.
    for run in reference.runs:
        for save in run.saves:
            step_shown_at = run.steps.seen.get(reference.step_of(save))
            if step_shown_at is not None:
                durations.append(save.at - step_shown_at)
    return max(durations, default=None)


def _pauses_s(reference: Reference) -> list[float]:
    """Give how much longer than usual the steps around each of the reference's saves took."""
    pauses = []
    for run in reference.runs:
        seen = run.steps.seen
        save_steps = {save.shown for save in run.saves} if run.saves else reference.write_steps(run)
        for step in sorted(save_steps):
            following = reference.step_after(step)
            if following is not None and step in seen and following in seen:
                usual_s = (following - step) * reference.step_s
                pauses.append(max(seen[following] - seen[step] - usual_s, 0))
    return pauses
