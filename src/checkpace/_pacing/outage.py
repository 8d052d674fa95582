"""Say how long training may go on while its saves fail, and when to try them again."""

import math

from checkpace._core.errors import SaveError
from checkpace._core.findings import Finding, FindingLog
from checkpace._core.wording import format_duration

INTERVALS_AT_RISK = 5
"""The job stops when this many intervals of work are unsaved, unless its plan has an RPO."""
_LONGEST_PAUSE_S = 300
_UNKNOWN_INTERVAL_S = 120
"""This stands in for an interval that is still unknown, because no save has succeeded."""


class Outage:
    """The rules for failing storage. Unsaved work counts from the last durable save."""

    def __init__(self, every_steps: int | None, rpo_s: float | None, log: FindingLog) -> None:
        self.retry_at = math.inf
        self._every_steps, self._rpo_s, self._log = every_steps, rpo_s, log

    def is_too_long(self, steps: int, seconds: float, interval_s: float | None) -> bool:
        """Tell whether this much unsaved work is more than the job may risk."""
        if self._rpo_s:
            return seconds > self._rpo_s
        if self._every_steps:
            return steps >= INTERVALS_AT_RISK * self._every_steps
        return seconds >= INTERVALS_AT_RISK * (interval_s or _UNKNOWN_INTERVAL_S)

    def try_again(self, error: BaseException, now: float, interval_s: float | None) -> None:
        """Set the time of the next try, after a periodic save has failed."""
        pause_s = min((interval_s or _UNKNOWN_INTERVAL_S) / 4, _LONGEST_PAUSE_S)
        self.retry_at = now + pause_s
        self._log.add(
            Finding(
                code="save_failed",
                message=f"{error} Training goes on, and the save is tried again in "
                f"{format_duration(pause_s)}. The job stops if {self._limit} is unsaved.",
            )
        )

    def report_past(self, error: BaseException) -> None:
        """Report a failed save that a later one has already made up for."""
        self._log.add(Finding(code="save_failed", message=f"{error} A later save has succeeded."))

    def final_error(self, error: BaseException | None, durable_step: int | None) -> SaveError:
        """Make the error that stops the job when too much is unsaved."""
        since = "the start" if durable_step is None else f"step {durable_step}"
        return SaveError(
            f"No save has succeeded since {since}, and {self._limit} is unsaved, so the job stops. "
            f"Repair the storage, and launch it again. {error or 'Rank 0 has the last error.'}"
        )

    @property
    def _limit(self) -> str:
        if self._rpo_s:
            return f"more than the plan's recovery point of {format_duration(self._rpo_s)}"
        return f"the work of {INTERVALS_AT_RISK} intervals"
