"""Shows a location's checkpoints, and which of them a restore would take."""

from collections.abc import Iterator

from checkpace._core.documents.checkpoints import Checkpoint, Checkpoints
from checkpace._core.wording import counted, format_bytes
from checkpace._report.view import DataTable, Row, View


def view(document: Checkpoints) -> View:
    """Give the view of a listing of checkpoints."""
    checkpoints = document.checkpoints
    table = DataTable(
        "Checkpoints",
        [_row(checkpoint) for checkpoint in checkpoints],
        left=["Status", "Folder"],
        importance=range(len(checkpoints)),
        when_cut="The newest are shown.",
    )
    is_damaged = any(checkpoint.status == "damaged" for checkpoint in checkpoints)
    return View(
        title="Which checkpoints there are",
        headline=[*_what_was_done(document), *_what_is_there(document)],
        one_paragraph=True,
        parts=[table],
        tone="bad" if is_damaged else None,
        method=[
            "A complete checkpoint has all of its files, at their sizes. A verified one has also "
            "had every byte read against its checksum."
        ],
    )


def _row(checkpoint: Checkpoint) -> Row:
    status: str = checkpoint.status
    if checkpoint.pinned:
        status += ", pinned"
    elif checkpoint.milestone:
        status += ", milestone"
    return {
        "Step": f"{checkpoint.step:,}",
        "Saved (UTC)": f"{checkpoint.saved_at:%Y-%m-%d %H:%M}" if checkpoint.saved_at else "",
        "Size": format_bytes(checkpoint.bytes),
        "Ranks": f"{checkpoint.world_size:,}" if checkpoint.world_size else "",
        "Status": status,
        "Folder": checkpoint.folder,
    }


def _what_is_there(document: Checkpoints) -> Iterator[str]:
    inputs, listed = document.inputs, document.checkpoints
    committed = [checkpoint for checkpoint in listed if checkpoint.status != "incomplete"]
    sound = [checkpoint for checkpoint in committed if checkpoint.status != "damaged"]
    usable = [
        checkpoint for checkpoint in sound if checkpoint.status not in ("diverged", "rolled_back")
    ]
    if not committed:
        yield f"{inputs.location} holds no checkpoint."
    elif inputs.step is not None and sound and sound[-1].status != "newer":
        yield f"Step {sound[-1].step:,} is {sound[-1].status.replace('_', ' ')}."
    elif not usable:
        yield f"No checkpoint is {'good' if sound else 'sound'}, so a restore would fail."
    elif usable[-1].status == "newer":
        yield f"Step {usable[-1].step:,} cannot be read. {usable[-1].problem}."
    else:
        yield f"A restore would take step {usable[-1].step:,}."
    for checkpoint in sound:
        if checkpoint.status == "diverged":
            yield f"Training had diverged by step {checkpoint.step:,}: {checkpoint.problem}."
    if damaged := len(committed) - len(sound):
        yield f"Damaged: {damaged:,} of {counted(len(committed), 'checkpoint')}."
    if any(checkpoint.status == "complete" for checkpoint in usable):
        yield "Only sizes were checked; --verify reads every byte."
    if len(committed) < len(listed):
        yield "An incomplete one is being written or removed, or the next save will clear it."


def _what_was_done(document: Checkpoints) -> Iterator[str]:
    inputs = document.inputs
    also = f", here and in {inputs.mirror}" if inputs.mirror else ""
    if inputs.pin is not None:
        yield f"Pinned step {inputs.pin:,}{also}."
    if inputs.rollback is not None:
        yield (
            f"Rolled back to step {inputs.rollback:,}{also}. Nothing was deleted. A job that is "
            "still running stops at its next save."
        )
    if exported := document.exported:
        yield (
            f"Exported {exported.part} at step {exported.step:,} to {exported.file}: "
            f"{counted(exported.tensors, 'tensor')}, {format_bytes(exported.bytes)}."
        )
