"""The run's own failure rate, against the plan's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from checkpace._core.documents.fit import Rate
from checkpace._core.documents.review import PlanCheck, RateEvidence, Verdict
from checkpace._core.solve import boundary
from checkpace._core.wording import counted, format_duration, format_number, format_timestamp
from checkpace._review import drift
from checkpace._review.accounting import Spent
from checkpace._review.basis import Basis

_TAIL = 0.025


@dataclass(frozen=True)
class Judged:
    check: PlanCheck
    evidence: RateEvidence
    moved: Rate | None = None
    """The rate since it moved."""


def judge_rate(spent: Sequence[Spent], basis: Basis, threshold: float, since_s: float) -> Judged:
    record, from_s = _record(spent, basis, since_s)
    observed = rate(len(record.incidents), float(record.exposure[-1]))
    seen = f"{counted(observed.events, 'interruption')} in {format_duration(observed.exposure_s)}"
    if not (mtbf_s := basis.pacing.mtbf_s):
        none = RateEvidence(from_s=from_s, observed=observed)
        return Judged(PlanCheck(name="failure_rate", verdict="no_plan", detail=f"{seen}."), none)
    found = drift.weigh(record, mtbf_s, basis.error, basis.dispersion)
    side, moved = found.stronger, None
    ratio = observed.events * mtbf_s / observed.exposure_s if observed.exposure_s else None
    verdict: Verdict = "too_early" if found.more_exposure_s else "holds"
    detail = f"{seen}, where the plan expects {format_number(observed.exposure_s / mtbf_s)}."
    if side.strength >= 1 and side.exposure_s:
        ratio, verdict = side.incidents * mtbf_s / side.exposure_s, "holds"
        if abs(ratio - 1) > threshold:
            moved, verdict = rate(side.incidents, side.exposure_s), "replan"
        detail = (
            f"{counted(side.incidents, 'interruption')} in {format_duration(side.exposure_s)} "
            f"since {format_timestamp(from_s + side.from_s)[:10]}, where the plan expects "
            f"{format_number(side.exposure_s / mtbf_s)}"
            f"{f': {format_number(ratio)} times the rate' if ratio else ''}"
            f"{'' if moved else ', which is within the threshold'}."
        )
    evidence = RateEvidence(
        from_s=from_s,
        observed=observed,
        risen=found.risen.strength,
        fallen=found.fallen.strength,
        dispersion=side.dispersion,
        more_exposure_s=found.more_exposure_s if verdict == "too_early" else None,
    )
    ended = sum(bool(each.attempt.cause) and each.attempt.end_s >= from_s for each in spent)
    if (others := ended - observed.events) > 0:
        detail += f" A plan leaves out {others:,} more, by cause or as a crash at start-up."
    check = PlanCheck(name="failure_rate", verdict=verdict, detail=detail, ratio=ratio)
    return Judged(check, evidence, moved)


def _record(spent: Sequence[Spent], basis: Basis, since_s: float) -> tuple[drift.Record, float]:
    """With the interruptions that the plan's own fit would count, and the time of its zero."""
    counting = basis.counting
    from_s = min(max(spent[0].start_s, since_s), spent[-1].attempt.end_s)
    now_s = spent[0].start_s - spent[0].wait_s - from_s
    clock, exposure, incidents = [0.0], [0.0], []
    for each in spent:
        attempt, began_s = each.attempt, max(now_s + each.wait_s, 0)
        now_s += each.wall_s
        if now_s < 0:
            continue
        clock += [began_s, now_s]
        exposure += [exposure[-1], exposure[-1] + now_s - began_s]
        is_early = attempt.cause == "crash" and each.wall_s - each.wait_s <= counting.burn_in_s
        if attempt.cause in counting.causes and not is_early:
            incidents.append(now_s)
    return drift.Record(np.array(incidents), np.array(clock), np.array(exposure)), from_s


def rate(events: int, exposure_s: float) -> Rate:
    """With Garwood's exact 95% interval, as in a fit, but without the wait to import SciPy."""
    counts = np.arange(events + 1)
    factorials = np.log(np.maximum(counts, 1)).cumsum()

    def up_to(most: int, mean: float) -> float:
        return float(np.exp(counts * math.log(mean) - mean - factorials)[: most + 1].sum())

    far = 10.0 * (events + 1)
    most = boundary(lambda mean: up_to(events, mean) > _TAIL, 1e-3, far, 40)
    least = boundary(lambda mean: up_to(events - 1, mean) > 1 - _TAIL, 1e-3, far, 40)
    return Rate(
        events=events,
        exposure_s=exposure_s,
        mtbf_s=exposure_s / events if events else None,
        low_s=exposure_s / most,
        high_s=exposure_s / least if events else None,
    )
