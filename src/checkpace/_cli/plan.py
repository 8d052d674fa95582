from typing import Any

import typer

import checkpace
from checkpace._cli import flags
from checkpace._cli.flags import flag
from checkpace._cli.output import answer

_RATE = [
    flag("mtbf", str, "TIME", "The job's mean time between interruptions, in place of a log."),
    flag("gpu_mtbf", str, "TIME", "The same for one GPU; needs --gpus."),
]
_DECISION = [
    flag("current", str, "TIME", "The interval that you use now."),
    flag("tolerance", float, "POINTS", "Loss to give up for a longer interval. Default: 0.5."),
    flag(
        "model",
        str,
        "NAME",
        "first-order, exact or empirical. Default: exact, or empirical if the log rejects a "
        "constant hazard.",
    ),
    flag("fixed", bool, None, "Give one fixed interval, never a schedule."),
    flag("time_limit", str, "TIME", "The job's time limit, to place the last save."),
]
_PRICES = [
    flag("gpu_price", float, "PRICE", "For one GPU-hour."),
    flag("storage_price", float, "PRICE", "For one GB held for a month."),
    flag("io_price", float, "PRICE", "For one GB written."),
]


@flags.with_flags(
    flags.JOB,
    _RATE,
    flags.COSTS,
    _DECISION,
    flags.LIMITS,
    _PRICES,
    flags.BY,
    flags.LOG,
    flags.OUTPUT,
)
def plan(logs: flags.Logs = None, **given: Any) -> None:
    """Choose how often to checkpoint.

    Times and sizes carry a unit: 17s, 1h30m, 01:30:00, 800GB. The exit status is 1 when no
    interval is feasible.

    \b
    checkpace plan jobs.txt --gpus 64 --save 90s --restore 5m
    checkpace plan --mtbf 72h --save 6m --size 800GB --keep 2
    """
    from checkpace._report.plan import render

    if answer(checkpace.plan, render, logs, given).interval_s is None:
        raise typer.Exit(1)
