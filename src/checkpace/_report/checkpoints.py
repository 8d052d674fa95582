"""A location's checkpoints, for the terminal."""

from collections.abc import Iterator

from checkpace._core.documents.checkpoints import Checkpoint, Checkpoints
from checkpace._core.wording import counted, format_bytes
from checkpace._report.layout import Row, page, paragraph, table


def render(document: Checkpoints) -> str:
    listed = table(rows(document), left=["Status", "Folder"])
    return page(paragraph(" ".join(headline(document))), listed)


def rows(document: Checkpoints) -> list[Row]:
    return [
        {
            "Step": f"{each.step:,}",
            "Saved (UTC)": f"{each.saved_at:%Y-%m-%d %H:%M}" if each.saved_at else "",
            "Size": format_bytes(each.bytes),
            "Ranks": f"{each.world_size:,}" if each.world_size else "",
            "Status": _status(each),
            "Folder": each.folder,
        }
        for each in document.checkpoints
    ]


def _status(checkpoint: Checkpoint) -> str:
    if checkpoint.pinned:
        return f"{checkpoint.status}, pinned"
    return f"{checkpoint.status}, milestone" if checkpoint.milestone else checkpoint.status


def headline(document: Checkpoints) -> Iterator[str]:
    yield from _what_was_done(document)
    inputs, listed = document.inputs, document.checkpoints
    committed = [found for found in listed if found.status != "incomplete"]
    sound = [found for found in committed if found.status != "damaged"]
    usable = [found for found in sound if found.status not in ("diverged", "rolled_back")]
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
    for found in sound:
        if found.status == "diverged":
            yield f"Training had diverged by step {found.step:,}: {found.problem}."
    if damaged := len(committed) - len(sound):
        yield f"Damaged: {damaged:,} of {counted(len(committed), 'checkpoint')}."
    if any(found.status == "complete" for found in usable):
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
    if made := document.exported:
        yield (
            f"Exported {made.part} at step {made.step:,} to {made.file}: "
            f"{counted(made.tensors, 'tensor')}, {format_bytes(made.bytes)}."
        )
