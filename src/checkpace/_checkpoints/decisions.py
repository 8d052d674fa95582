"""Roll a run back, or pin a checkpoint, from outside the job."""

from collections.abc import Sequence

from checkpace._checkpoints import marks
from checkpace._checkpoints.layout import Entry, Layout
from checkpace._checkpoints.marks import Marks
from checkpace._checkpoints.retention import Retention
from checkpace._checkpoints.writer import Writer, take_generation
from checkpace._core.errors import InputError
from checkpace._core.findings import FindingLog
from checkpace._core.wording import listing


def roll_back(layouts: Sequence[Layout], step: int) -> None:
    """Make the next launch go on from `step`. The layouts hold copies of one run.

    It shuts out a job that is still running, whose next saves would undo the rollback.
    """
    target = _usable(layouts, step, "roll back to")
    if target.status == "diverged":
        raise InputError(
            f"Step {step} had diverged: {target.problem}. Roll back to an earlier step."
        )
    generation = take_generation(*layouts)
    for layout in layouts:
        Writer(layout, generation, Retention(None), FindingLog()).roll_back(target.name.order)
        layout.location.delete([marks.opened(generation)])
    # The job may have pruned it before it was shut out.
    _usable(layouts, step, "roll back to")


def pin(layouts: Sequence[Layout], step: int) -> None:
    """Keep the checkpoint of `step` for good, in each of these copies of one run."""
    target = _usable(layouts, step, "pin")
    for layout in layouts:
        marks.write(layout.location, marks.pin(target.name.order))
    # A running job may have pruned it meanwhile.
    _usable(layouts, step, "pin")


def _usable(layouts: Sequence[Layout], step: int, action: str) -> Entry:
    """Find the checkpoint of a step. Of several, it takes a good one, and then the newest."""
    known = Marks.read(*(layout.location for layout in layouts))
    entries = [entry for layout in layouts for entry in layout.entries(known)]
    usable = [e for e in entries if e.is_good or e.status in ("rolled_back", "diverged")]
    if found := [entry for entry in usable if entry.name.step == step]:
        return max(found, key=lambda entry: (entry.is_good, entry.status != "diverged", entry.name))
    problem = next((e.problem for e in entries if e.name.step == step and e.problem), None)
    steps = sorted({e.name.step for e in usable if e.status != "diverged"}, reverse=True)
    raise InputError(
        f"Cannot {action} step {step}: {problem or 'there is no complete checkpoint of it'}. "
        f"{layouts[0].location.url} has: {listing(map(str, steps), most=20) or 'none'}."
    )
