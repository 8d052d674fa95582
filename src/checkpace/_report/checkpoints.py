"""A location's checkpoints, for the terminal."""

from collections.abc import Iterator

from checkpace._core.documents.checkpoints import Checkpoints
from checkpace._core.wording import counted, volume
from checkpace._report.layout import Row, page, paragraph, table


def render(document: Checkpoints) -> str:
    listed = table(rows(document), left=["Status", "Folder"])
    return page(paragraph(" ".join(headline(document))), listed)


def rows(document: Checkpoints) -> list[Row]:
    return [
        {
            "Step": f"{each.step:,}",
            "Saved (UTC)": f"{each.saved_at:%Y-%m-%d %H:%M}" if each.saved_at else "",
            "Size": volume(each.bytes),
            "Ranks": f"{each.world_size:,}" if each.world_size else "",
            "Status": each.status,
            "Folder": each.folder,
        }
        for each in document.checkpoints
    ]


def headline(document: Checkpoints) -> Iterator[str]:
    if made := document.exported:
        yield (
            f"Exported {made.part} at step {made.step:,} to {made.file}: "
            f"{counted(made.tensors, 'tensor')}, {volume(made.bytes)}."
        )
    committed = [each for each in document.checkpoints if each.status != "incomplete"]
    usable = [each for each in committed if each.status != "damaged"]
    if not committed:
        yield f"{document.inputs.location} holds no checkpoint."
    elif not usable:
        yield "No checkpoint is sound, so a restore would fail."
    elif usable[-1].status == "newer":
        yield f"Step {usable[-1].step:,} cannot be read. {usable[-1].problem}."
    elif document.inputs.step is not None:
        yield f"Step {usable[-1].step:,} is {usable[-1].status}."
    else:
        yield f"A restore would take step {usable[-1].step:,}."
    if damaged := len(committed) - len(usable):
        yield f"Damaged: {damaged:,} of {counted(len(committed), 'checkpoint')}."
    if any(each.status == "complete" for each in usable):
        yield "Only sizes were checked; --verify reads every byte."
    if len(committed) < len(document.checkpoints):
        yield "An incomplete one is being written or removed, or the next save will clear it."
