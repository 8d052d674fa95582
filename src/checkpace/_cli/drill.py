from functools import partial
from typing import Annotated, Any

import typer

import checkpace
from checkpace._cli import flags, progress
from checkpace._cli.flags import Flag
from checkpace._cli.output import answer

_INTERRUPTIONS = [
    Flag("kills", int, "N", "How many kills, every other one in mid-save. Default: 3."),
    Flag("damage", bool, None, "Also corrupt the newest checkpoint, and expect a fall back."),
    Flag("notice", str, "SIGNAL", "Also send this, like TERM, once for each kill; time the save."),
    Flag("seed", int, "N", "Chooses the moments. Default: 0."),
    Flag(
        "interrupt_command",
        str,
        "COMMAND",
        "Kills the job under another scheduler. It may hold {dir}, {pid} and {signal}.",
    ),
]
_PROGRESS = [
    Flag(
        "progress",
        str,
        "REGEX",
        "A step's line, with groups named step and loss; or trainer, lightning, megatron, "
        "torchtitan or plain. Default: checkpace's ledger, or the preset that fits.",
    ),
    flags.SAVED,
    Flag("log", str, "FILE", "Where those lines go, if not to the output. It may hold {dir}."),
]
_GRACE = [
    flags.GRACE,
    Flag("manifest", str, "FILE", "A Kubernetes manifest, for its grace period."),
    Flag("cloud", str, "NAME", "aws, gcp or azure, for a spot machine's grace period."),
]
_RUNS = [
    Flag("steps", int, "N", "End each run at this step. Default: its own end."),
    Flag("timeout", str, "TIME", "How long one launch may take. Default: 1h."),
    Flag("scratch", str, "FOLDER", "Where the scratch folder is made. Default: this folder."),
    Flag("keep_scratch", bool, None, "Leave it there, with each launch's output."),
]
_COMMAND = typer.Argument(metavar="-- COMMAND", help="Trains, and resumes from {dir} if it can.")


@flags.with_flags(
    {
        "Interruptions": _INTERRUPTIONS,
        "Reading its progress": _PROGRESS,
        "The grace period": _GRACE,
        "Runs": _RUNS,
        "Output": flags.OUTPUT,
    }
)
def drill(command: Annotated[list[str], _COMMAND], **given: Any) -> None:
    """Kill a training command, and check that it recovers.

    {dir} in the command becomes a scratch folder for its checkpoints. The exit status is 1 unless
    every check passes.

    \b
    checkpace drill -- python train.py --output-dir {dir}
    checkpace drill --steps 200 --notice TERM -- sbatch train.sbatch {dir}
    """
    from checkpace._report.terminal import render

    run = partial(checkpace.drill, command)
    if not answer(run, render, None, given, progress.stages).passed:
        raise typer.Exit(1)
