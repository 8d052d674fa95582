from typing import Any

import checkpace
from checkpace._cli import flags
from checkpace._cli.output import answer

_PLAN = [
    flags.flag("plan", str, "FILE", "A saved plan. Its costs and job apply unless you give others.")
]


@flags.with_flags(_PLAN, flags.COSTS, flags.LIMITS, flags.JOB, flags.LOG, flags.OUTPUT)
def replay(logs: flags.Logs = None, **given: Any) -> None:
    """Try intervals, or a plan, on the attempts in a log.

    \b
    checkpace replay jobs.txt --gpus 64 --save 90s --candidates 30m,1h,2h
    checkpace replay jobs.txt --plan plan.json
    """
    from checkpace._report.replay import render

    answer(checkpace.replay, render, logs, given)
