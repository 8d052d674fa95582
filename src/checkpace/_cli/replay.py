from typing import Any

import checkpace
from checkpace._cli import flags
from checkpace._cli.flags import Flag
from checkpace._cli.output import answer

_PLAN = Flag("plan", str, "FILE", "A saved plan. Its costs and job apply unless you give others.")


@flags.with_flags(
    {
        "What to try": [_PLAN, flags.CANDIDATES],
        "The job": flags.JOB,
        "Costs": flags.COSTS,
        "Costs that were measured": flags.MEASURED,
        "Storage and limits": flags.LIMITS,
        "Notices and restores": flags.RISKS,
        "Reading the log": flags.LOG,
        "Output": flags.OUTPUT,
    }
)
def replay(logs: flags.Logs = None, **given: Any) -> None:
    """Try intervals, or a plan, on the attempts in a log.

    \b
    checkpace replay jobs.txt --gpus 64 --save 90s --candidates 30m,1h,2h
    checkpace replay jobs.txt --plan plan.json
    """
    from checkpace._report.terminal import render

    answer(checkpace.replay, render, logs, given)
