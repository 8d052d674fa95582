from typing import Annotated, Any

import typer

import checkpace
from checkpace._cli import flags, progress
from checkpace._cli.flags import Flag
from checkpace._cli.output import refusing, say, typed
from checkpace._core.wording import counted, format_bytes

_FLAGS = [
    Flag("output", str, "FILE", "Save the page.", required=True),
    Flag("title", str, "TEXT", "The page's heading. Default: Checkpoint report."),
]
_DOCUMENTS = typer.Argument(
    metavar="DOCUMENT...", help="What other commands saved with -o; - is stdin."
)


@flags.with_flags({"Output": _FLAGS})
def report(documents: Annotated[list[str], _DOCUMENTS], **given: Any) -> None:
    """Make one HTML page from saved documents.

    It works offline and prints well. The decision comes first, then the pictures, then the inputs
    and the method.

    \b
    checkpace report plan.json -o report.html
    checkpace report plan.json receipt.json review.json -o report.html
    """
    with refusing(), progress.reading() as shown:
        page = checkpace.report(documents, on_progress=shown, **typed(given))
    output, size = given["output"], format_bytes(len(page.encode()))
    say(
        f"Wrote {output} ({size}) from {counted(len(documents), 'document')}. Open it in a browser."
    )
