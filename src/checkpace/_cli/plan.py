from typing import Any

import typer

import checkpace
from checkpace._cli import flags
from checkpace._cli.flags import Flag
from checkpace._cli.output import answer

_RATE = [
    Flag("mtbf", str, "TIME", "The job's mean time between interruptions, in place of a log."),
    Flag("gpu_mtbf", str, "TIME", "The same for one GPU; needs --gpus."),
]
_CHOICE = [
    Flag("current", str, "TIME", "The interval that you use now."),
    flags.CANDIDATES,
    Flag(
        "tolerance",
        str,
        "POINTS",
        "Percentage points of goodput to give up for a longer interval. Default: 0.5.",
    ),
    Flag(
        "model",
        str,
        "NAME",
        "first-order, exact or empirical. Default: exact, or empirical if the log rejects a "
        "constant hazard.",
        choices=("first-order", "exact", "empirical"),
    ),
    Flag("fixed", bool, None, "Give one fixed interval, never a schedule."),
    Flag("time_limit", str, "TIME", "The job's time limit. Default: the one that the log shows."),
]
_PRICES = [
    Flag("gpu_price", float, "PRICE", "For one GPU-hour."),
    Flag("storage_price", float, "PRICE", "For one GB held for a month."),
    Flag("io_price", float, "PRICE", "For one GB written."),
]


@flags.with_flags(
    {
        "The job and its failure rate": [*flags.JOB, *_RATE],
        "Costs": flags.COSTS,
        "Costs that were measured": flags.MEASURED,
        "The choice": _CHOICE,
        "Storage and limits": flags.LIMITS,
        "Notices and restores": flags.RISKS,
        "Prices": _PRICES,
        "Reading the log": [flags.BY, *flags.LOG],
        "Output": flags.OUTPUT,
    }
)
def plan(logs: flags.Logs = None, **given: Any) -> None:
    """Choose how often to checkpoint.

    Times and sizes carry a unit: 17s, 1h30m, 01:30:00, 800GB. The exit status is 1 when no
    interval is feasible.

    \b
    checkpace plan jobs.txt --gpus 64 --save 90s --restore 5m
    checkpace plan --mtbf 72h --save 6m --size 800GB --keep 2
    """
    from checkpace._report.terminal import render

    if answer(checkpace.plan, render, logs, given).interval_s is None:
        raise typer.Exit(1)
