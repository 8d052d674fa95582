"""Work out what an interval asks of storage, and which of the user's limits it breaks."""

import math
from dataclasses import dataclass
from functools import cached_property

from checkpace._core.documents.plan import Outcome
from checkpace._core.documents.plan_inputs import Costs, Limits
from checkpace._core.vocabulary import DAY, HOUR

_ROUNDING = 1 + 1e-9


def checkpoints_held_by_default(interval_s: float) -> int:
    """Count the most checkpoints that a Run with no `keep` holds at once.

    It holds the last two and the one being written. Its history is the first checkpoint of the
    current and of the previous hour of training, and likewise of the day.
    """
    held = 3
    for period_s in (HOUR, DAY):
        # A period's first checkpoint is one of the last two until two more have followed it.
        if 2 * interval_s < period_s:
            held += 2
        elif interval_s < period_s:
            held += 1
    return held


@dataclass(frozen=True)
class Constraints:
    """The limits on the interval, for a checkpoint with these costs."""

    limits: Limits
    costs: Costs

    @property
    def stored_bytes(self) -> float:
        """The space that one checkpoint takes."""
        limits = self.limits
        replicated = (limits.size_bytes or 0) * limits.replication
        return replicated / limits.compression / limits.deduplication

    @property
    def has_retention(self) -> bool:
        return bool(self.limits.keep or self.limits.retain_s)

    def retained(self, interval_s: float) -> float | None:
        """Give the larger of what --keep and --retain hold, or else what a Run holds by default.

        That is never less than one checkpoint and the next one, which must be written before the
        first can go.
        """
        limits = self.limits
        if not limits.size_bytes:
            return None
        if self.has_retention:
            held = max((limits.keep or 1) + 1, (limits.retain_s or 0) / interval_s)
            return self.stored_bytes * held
        held = checkpoints_held_by_default(interval_s)
        if limits.capacity_bytes:
            # A Run gives up its history when space is short, so that never breaks the limit.
            room = math.floor(limits.capacity_bytes * _ROUNDING / self.stored_bytes)
            held = max(min(held, room), 2)
        return self.stored_bytes * held

    @cached_property
    def floors(self) -> dict[str, float]:
        """The shortest interval that each limit allows."""
        limits = self.limits
        # One save is in flight at a time, and one can follow only a whole step.
        floors = {"lag": self.costs.lag_s, "step_time": limits.step_time_s or 0}
        if limits.size_bytes and limits.bandwidth_bytes_per_s:
            floors["bandwidth"] = limits.size_bytes / limits.bandwidth_bytes_per_s
        if limits.capacity_bytes:
            fits = (self.retained(math.inf) or 0) <= limits.capacity_bytes * _ROUNDING
            by_age = self.stored_bytes * (limits.retain_s or 0) / limits.capacity_bytes
            floors["capacity"] = by_age if fits else math.inf
        return floors

    @property
    def shortest_s(self) -> float:
        return max(self.floors.values())

    @property
    def longest_s(self) -> float:
        return (self.limits.rpo_s or math.inf) - self.costs.save_s - self.costs.lag_s

    @property
    def feasible(self) -> bool:
        """Whether any interval meets all the limits."""
        return (
            self.longest_s > 0
            and self.shortest_s < math.inf
            and not self.rejected_by(self.longest_s)
        )

    def nearest(self, interval_s: float) -> float:
        """Return the feasible interval nearest to this one."""
        return min(max(interval_s, self.shortest_s), self.longest_s)

    def rejected_by(self, interval_s: float) -> tuple[str, ...]:
        """Name the limits that an interval breaks, as it stands or once it is in whole steps."""
        return self._broken(interval_s) or self._broken(self.in_steps(interval_s))

    def in_steps(self, interval_s: float) -> float:
        """Round an interval to whole steps, if the step's time is known."""
        step_s = self.limits.step_time_s
        if not step_s or interval_s == math.inf:
            return interval_s
        return (self.steps(interval_s) or 1) * step_s

    def _broken(self, interval_s: float) -> tuple[str, ...]:
        names = [name for name, floor in self.floors.items() if interval_s * _ROUNDING < floor]
        return (*names, "rpo") if interval_s > self.longest_s * _ROUNDING else tuple(names)

    def outcome(self, interval_s: float, save: float, rework: float, restart: float) -> Outcome:
        """Put an interval's three losses together with what it asks of storage."""
        size = self.limits.size_bytes
        return Outcome(
            save_loss=save,
            rework_loss=rework,
            restart_loss=restart,
            total_loss=save + rework + restart,
            saves_per_day=DAY / interval_s,
            bytes_per_day=None if size is None else size * DAY / interval_s,
            bytes_retained=self.retained(interval_s),
            rejected_by=self.rejected_by(interval_s),
        )

    def steps(self, interval_s: float) -> int | None:
        """Give the nearest whole number of steps, or the next nearest if only that is feasible."""
        if not (step_s := self.limits.step_time_s):
            return None
        exact = interval_s / step_s
        options = {max(math.floor(exact), 1), math.ceil(exact)}
        return min(options, key=lambda n: (bool(self._broken(n * step_s)), abs(n - exact)))
