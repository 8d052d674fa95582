"""A location's checkpoints, for the page."""

from checkpace._core.documents.checkpoints import Checkpoints
from checkpace._report import checkpoints as worded
from checkpace._report.html.parts import View, figures


def of_checkpoints(document: Checkpoints) -> View:
    rows = worded.rows(document)[::-1]
    return View(
        title="Which checkpoints there are",
        decision=list(worded.headline(document)),
        tone="bad" if any(each.status == "damaged" for each in document.checkpoints) else None,
        details=[figures("Checkpoints, newest first", rows, left=["Status", "Folder"])],
        method=[
            "A complete checkpoint has all of its files, at their sizes. A verified one has also "
            "had every byte read against its checksum."
        ],
    )
