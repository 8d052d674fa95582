"""Name the ways in which an attempt can end.

A scheduler's state and a run's own record both come down to an `AttemptEnd`. A run knows a little
more about itself than a scheduler does, so its record and its review use the finer `Ending`.
"""

from enum import IntEnum
from typing import Literal

from checkpace._core.vocabulary import Cause, Treatment


class AttemptEnd(IntEnum):
    """How an attempt ended. Where its records disagree, the lowest value is the one to believe."""

    HARDWARE = 0
    PREEMPTION = 1
    CRASH = 2
    COMPLETED = 3
    CENSORED = 4
    RESIZED = 5
    RUNNING = 6
    PENDING = 7

    @classmethod
    def of(cls, treatment: Cause | Treatment) -> "AttemptEnd":
        """Return the end that a cause, or a value of `--treat`, stands for."""
        return cls[treatment.upper()]


class StopReason(IntEnum):
    """Why a censored attempt stopped. From `REQUEUED` on, it may have been an interruption."""

    PLAIN = 0
    TIMEOUT = 1
    REQUEUED = 2
    VANISHED = 3
    DRAINED = 4


Ending = Literal[
    "finished", "stopped", "running", "hardware", "preemption", "crash", "signal", "silent"
]
"""How a run's attempt ended. `stopped` is a planned end short of the last step. After `signal` and
`silent` the cause is a guess: a signal from outside, or no word at all."""

END_OF_ENDING: dict[Ending, AttemptEnd] = {
    "finished": AttemptEnd.COMPLETED,
    "stopped": AttemptEnd.CENSORED,
    "running": AttemptEnd.RUNNING,
    "hardware": AttemptEnd.HARDWARE,
    "preemption": AttemptEnd.PREEMPTION,
    "crash": AttemptEnd.CRASH,
    "signal": AttemptEnd.PREEMPTION,
    "silent": AttemptEnd.HARDWARE,
}
ENDING_OF_END: dict[AttemptEnd, Ending] = {
    end: ending for ending, end in END_OF_ENDING.items() if ending not in ("signal", "silent")
}
CAUSE_OF_END: dict[AttemptEnd, Cause] = {
    AttemptEnd.HARDWARE: "hardware",
    AttemptEnd.PREEMPTION: "preemption",
    AttemptEnd.CRASH: "crash",
}
