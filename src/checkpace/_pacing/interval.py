"""The interval to follow, as measured costs come in."""

import math
from bisect import bisect
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from statistics import median_low
from typing import NamedTuple

from checkpace._core import intervals
from checkpace._core.documents.plan import Costs, Limits, Plan
from checkpace._core.findings import Finding, FindingLog
from checkpace._core.ledger import Cost, Pacing
from checkpace._core.wording import span
from checkpace._planning.constraints import Constraints

REMEMBERED = 5
_TOLERANCE = 0.005
_LEAST_COST_S = 1e-6


class _Sample(NamedTuple):
    added_s: float
    lag_s: float


class Interval:
    def __init__(self, pacing: Pacing, plan: Plan | None, findings: FindingLog) -> None:
        self.steady_s = pacing.interval_s
        """None until a cost is known, or if saves go by steps."""
        self.longest_s = math.inf
        self._pacing, self._findings = pacing, findings
        self._limits = plan.inputs if plan else Limits()
        self._samples: deque[_Sample] = deque(maxlen=REMEMBERED)
        self._constraints: Constraints | None = None
        self._tolerance = plan.inputs.tolerance if plan else _TOLERANCE
        self._restore_s = plan.inputs.restore_s if plan else 0
        self._downtime_s = (plan and plan.downtime_s) or 0
        # An interruption that a notice rescues loses no work.
        rescued = min(plan.notices.share, 0.999) if plan and plan.notices else 0
        self._mtbf_s = (pacing.mtbf_s or 0) / (1 - rescued)
        self._scale = 1.0
        schedule, save_s = pacing.schedule_s or (), pacing.save_s or 0
        self._ends = [end - save_s for end in accumulate(each + save_s for each in schedule)]
        self._middles = [end - each / 2 for end, each in zip(self._ends, schedule, strict=True)]
        if pacing.save_s:
            # Twice, so that one save cannot outvote it.
            self._samples.extend([_Sample(pacing.save_s, pacing.lag_s or 0)] * 2)
        if plan and self.steady_s:
            # The plan's model can be richer than this one. At the plan's own costs, it stands.
            self._tolerance = max(self._tolerance, self._excess(self.steady_s)[0] + 1e-9)
        self._revise()

    @property
    def knows_cost(self) -> bool:
        return bool(self._samples)

    @property
    def slowest_s(self) -> float:
        """Of the recent saves, until durable."""
        return max(map(sum, self._samples), default=0)

    def guess(self, blocked_s: float) -> None:
        """From a first save, until its whole cost is known."""
        if self._mtbf_s and not self._samples:
            self.steady_s = intervals.exact(max(blocked_s, _LEAST_COST_S), self._mtbf_s)

    def learn(self, added_s: float, lag_s: float, size: int | None) -> None:
        if self._mtbf_s and not self._samples:
            self.steady_s = None
        self._note(added_s, lag_s, size)
        self._revise()

    def recall(self, costs: Sequence[Cost], *, same_pacing: bool) -> None:
        for cost in costs:
            self._note(cost.added_s, cost.lag_s, cost.bytes)
        if costs and same_pacing and self._mtbf_s and costs[-1].interval_s:
            self._move(costs[-1].interval_s)
        self._revise()

    def next_s(self, age_s: float) -> float | None:
        """The interval that begins when training has run for `age_s` since the launch."""
        schedule = self._pacing.schedule_s
        if not (schedule and self._constraints):
            return self.steady_s
        place = bisect(self._middles, age_s)
        if place < len(schedule) and self._scale == 1:
            # By age, so that late saves do not add up and carry one past a lifetime cap.
            wanted = self._ends[place] - age_s
        else:
            wanted = schedule[min(place, len(schedule) - 1)] * self._scale
        return _within(self._constraints, wanted)

    def _note(self, added_s: float, lag_s: float, size: int | None) -> None:
        self._samples.append(_Sample(max(added_s, _LEAST_COST_S), lag_s))
        if size and size != self._limits.size_bytes:
            self._limits = self._limits.model_copy(update={"size_bytes": size})

    def _revise(self) -> None:
        if not (self._mtbf_s and self._samples):
            return
        excess, best_s, self._constraints = self._excess(self.steady_s or self._mtbf_s)
        self.longest_s = _longest(self._constraints)
        broken = self._constraints.rejected_by(self.steady_s or best_s)
        if self.steady_s is None or broken or excess > self._tolerance:
            self._move(best_s)
        if not self._constraints.feasible:
            self._findings.once(
                Finding(
                    code="limits_broken",
                    message=f"At the measured cost, no interval meets all of the plan's limits. "
                    f"Saving every {span(best_s)} breaks: "
                    f"{', '.join(self._constraints.rejected_by(best_s))}. Plan again.",
                )
            )

    def _move(self, interval_s: float) -> None:
        self.steady_s = interval_s
        if (
            self._pacing.schedule_s
            and self._pacing.save_s
            and interval_s != self._pacing.interval_s
        ):
            # At every age, the best interval grows as the root of the cost.
            self._scale = math.sqrt(self._typical().added_s / self._pacing.save_s)

    def _typical(self) -> _Sample:
        return _Sample(*map(median_low, zip(*self._samples, strict=True)))

    def _excess(self, interval_s: float) -> tuple[float, float, Constraints]:
        """Its loss over that of the best feasible interval, with that one and the constraints."""
        save_s, lag_s = self._typical()
        constraints = Constraints(self._limits, Costs(save_s=save_s, lag_s=lag_s))
        mtbf_s = self._mtbf_s
        best_s = _within(constraints, intervals.exact(save_s, mtbf_s))
        survives = math.exp(-(self._restore_s + lag_s) / mtbf_s) / (mtbf_s + self._downtime_s)

        def goodput(work_s: float) -> float:
            return work_s * survives / math.expm1(min((work_s + save_s) / mtbf_s, 700))

        return goodput(best_s) - goodput(interval_s), best_s, constraints


def _within(constraints: Constraints, interval_s: float) -> float:
    floor = max(each for each in constraints.floors.values() if each < math.inf)
    return max(min(interval_s, _longest(constraints)), floor)


def _longest(constraints: Constraints) -> float:
    """A recovery point that cannot be met is given up. Chasing it would leave no time to train."""
    reachable = constraints.longest_s > 0 and not constraints.rejected_by(constraints.longest_s)
    return constraints.longest_s if reachable else math.inf
