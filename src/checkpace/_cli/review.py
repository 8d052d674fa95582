from typing import Annotated, Any

import typer

import checkpace
from checkpace._cli import flags
from checkpace._cli.flags import Flag
from checkpace._cli.output import answer

_JUDGING = [
    Flag("plan", str, "FILE", "The plan to hold the run against. Default: the ledger's own."),
    Flag("threshold", str, "PERCENT", "How far a rate or a cost may move. Default: 20."),
    Flag("since", str, "DATE", "Judge the plan from here, like 2026-03-30 or now-30d."),
]
_SCHEDULER = [
    Flag("scheduler_log", list[str], "FILE", "sacct's export, for causes and time in the queue."),
    flags.TREAT,
]
_TABLE = [
    Flag(
        "column",
        list[str],
        "FIELD=COLUMN",
        "The column that holds a field of a table of events: time, event, step, cause or gpus.",
    ),
    flags.DATE_FORMAT,
]
_COMPUTE = [
    Flag("gpus", int, "N", "The job's size in GPUs. Default: the scheduler's, or the ranks."),
    Flag("step_flops", str, "FLOPS", "Of one step of the whole job, like 2.4e18. For the MFU."),
    Flag("peak_flops", str, "FLOPS", "Of one GPU in a second, like 989T."),
]
_METRICS = Flag("prometheus", str, "FILE", "Also write metrics, for a textfile collector.")
_SOURCES = typer.Argument(
    metavar="LEDGER...",
    help="A run's folder or its ledger, here or on an object store; or its logs, or a table of "
    "its events.",
)


@flags.with_flags(
    {
        "The plan": _JUDGING,
        "Reading the run": [*_SCHEDULER, *flags.RUN_LOG, *_TABLE],
        "Compute": _COMPUTE,
        "Output": [*flags.OUTPUT, _METRICS],
    }
)
def review(sources: Annotated[list[str], _SOURCES], **given: Any) -> None:
    """Show where a run's time went, and whether its plan holds.

    The exit status is 1 when it is time to plan again.

    \b
    checkpace review runs/llama --scheduler-log jobs.txt
    checkpace review slurm-*.out --plan plan.json
    """
    from checkpace._report.terminal import render

    if answer(checkpace.review, render, sources, given).replan:
        raise typer.Exit(1)
