from typing import Annotated, Any

import typer

import checkpace
from checkpace._cli import flags
from checkpace._cli.flags import Flag
from checkpace._cli.output import answer

_FLAGS = [
    Flag("verify", bool, None, "Read every byte against its checksum."),
    Flag("step", int, "N", "Only the checkpoint of this step."),
    Flag("export", str, "FILE", "Write the newest model as one safetensors file."),
    Flag("part", str, "NAME", "The model to export. Default: the only one, or 'model'."),
    Flag("rollback", int, "STEP", "Make the next launch go on from this step. Deletes nothing."),
    Flag("pin", int, "STEP", "Keep the checkpoint of this step for good."),
]
_LOCATION = typer.Argument(
    metavar="LOCATION", help="The folder that the run saves in, s3://... or gs://..."
)


@flags.with_flags({"What to do": _FLAGS, "Output": flags.OUTPUT})
def checkpoints(location: Annotated[str, _LOCATION], **given: Any) -> None:
    """List, verify, export, pin or roll back the checkpoints in a location.

    The exit status is 1 when one is damaged.

    \b
    checkpace checkpoints runs/llm --verify
    checkpace checkpoints runs/llm --rollback 12000
    checkpace checkpoints s3://bucket/llm --export model.safetensors
    """
    from checkpace._report.terminal import render

    document = answer(checkpace.checkpoints, render, [location], given)
    if any(each.status == "damaged" for each in document.checkpoints):
        raise typer.Exit(1)
