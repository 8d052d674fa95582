from typing import Annotated, Any

import typer

import checkpace
from checkpace._cli import flags
from checkpace._cli.output import answer

_FLAGS = [
    flags.flag("verify", bool, None, "Read every byte against its checksum."),
    flags.flag("step", int, "N", "Only the checkpoint of this step."),
    flags.flag("export", str, "FILE", "Write the newest model as one safetensors file."),
    flags.flag("part", str, "NAME", "The model to export. Default: the only one, or 'model'."),
]
_LOCATION = typer.Argument(
    metavar="LOCATION", help="A Store's folder, s3://... or gs://...", show_default=False
)


@flags.with_flags(_FLAGS, flags.OUTPUT)
def checkpoints(location: Annotated[str, _LOCATION], **given: Any) -> None:
    """List, verify or export the checkpoints in a location. Exits 1 if one is damaged.

    \b
    checkpace checkpoints runs/llm/checkpoints --verify
    checkpace checkpoints s3://bucket/llm --export model.safetensors
    """
    from checkpace._report.checkpoints import render

    document = answer(checkpace.checkpoints, render, [location], given)
    if any(each.status == "damaged" for each in document.checkpoints):
        raise typer.Exit(1)
