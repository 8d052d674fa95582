from typing import Any

import checkpace
from checkpace._cli import flags
from checkpace._cli.output import answer


@flags.with_flags(
    {
        "The job to predict": flags.JOB,
        "Reading the log": [flags.BY, *flags.LOG],
        "Output": flags.OUTPUT,
    }
)
def fit(logs: flags.Logs = None, **given: Any) -> None:
    """Fit the failure rate from a scheduler's log.

    \b
    checkpace fit jobs.txt --gpus 64
    checkpace fit faults.csv --fleet 400 --nodes 128
    """
    from checkpace._report.terminal import render

    answer(checkpace.fit, render, logs, given)
