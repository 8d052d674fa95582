"""When the ranks agree, and on what. No rank's clock decides when a round is held."""

import math
from typing import NamedTuple

from checkpace._core.errors import InputError
from checkpace._pacing.agreement import Agreement, Pending

_ROUND_S = 0.25
_MOST_STEPS = 16


class Vote(NamedTuple):
    """Each field is agreed as its maximum over the ranks."""

    due: float = 0
    notice: float = 0
    """The source's place among all sources, from 1."""
    waited_s: float = 0
    failed: float = 0
    """A save has failed, and may succeed if it is tried again."""
    fatal: float = 0
    """A save has failed in a way that ends the job."""
    overdue: float = 0
    """More work is unsaved than the job may risk."""
    step_s: float = 0
    interval_s: float = 0


def steps_between(step_s: float) -> int:
    return min(_MOST_STEPS, math.ceil(_ROUND_S / step_s)) if step_s else 1


class Rounds:
    def __init__(self, agreement: Agreement) -> None:
        self._agreement = agreement
        self.every = 1
        """Steps between rounds. A notice waits for at most one more than this."""
        self.next_call = 1
        """The next step, counted from the launch, at which there is something to do."""
        self._pending: Pending | None = None

    def read(self, call: int) -> Vote | None:
        """The result of the round that began on the step before, if one did."""
        if not (pending := self._pending):
            return None
        self._pending = None
        *fields, highest, lowest = pending()
        if highest != -lowest:
            raise InputError(
                f"The ranks are at different steps, from {-lowest:.0f} to {highest:.0f}. Resume "
                "them all from one checkpoint, and call should_save on each rank at each step."
            )
        agreed = Vote(*fields)
        self.every = steps_between(agreed.step_s)
        self.next_call = call - 1 + self.every
        return agreed

    def agree_now(self, vote: Vote) -> Vote:
        """Hold a round and wait for it, before the first step."""
        return Vote(*self._agreement.start([*map(float, vote), 0.0, 0.0])()[:-2])

    def start(self, call: int, step: int, vote: Vote) -> None:
        self._pending = self._agreement.start([*map(float, vote), float(step), -float(step)])
        self.next_call = call + 1
