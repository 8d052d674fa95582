"""Set the time that a notice's save needs against the shortest grace period."""

import math
from collections.abc import Sequence

from checkpace._core.documents.drill import Budget, Grace
from checkpace._core.wording import format_duration, format_seconds
from checkpace._drill.grace import GracePeriod
from checkpace._drill.judging.judgement import Judgement
from checkpace._drill.reference import Reference
from checkpace._pacing.voting import steps_between

_MARGIN = 1.5
"""A remedy asks for this many times what is needed."""


def notice_budget(
    periods: Sequence[GracePeriod],
    reference: Reference,
    save_s: float | None,
    notices_s: Sequence[float],
) -> Budget:
    """Work out what a notice needs: a step, the ranks' agreement and a save.

    If one of the `notices_s` that were really timed took longer than that sum, it counts instead.
    """
    step_s = reference.step_s
    agreement_s = 0.0
    if reference.has_ledger and (reference.ranks or 1) > 1:
        agreement_s = steps_between(step_s) * step_s
    estimates = list(notices_s)
    if save_s is not None:
        estimates.append(step_s + agreement_s + save_s)
    needed_s = max(estimates, default=None)

    chain = []
    for period in periods:
        remedy = None
        if needed_s is not None and needed_s > period.grace_s:
            remedy = period.remedy(math.ceil(_MARGIN * needed_s))
        chain.append(Grace(source=period.source, grace_s=period.grace_s, remedy=remedy))
    return Budget(
        chain=tuple(chain),
        grace_s=periods[0].grace_s,
        step_s=step_s,
        agreement_s=agreement_s,
        save_s=save_s,
        needed_s=needed_s,
    )


def judge_budget(budget: Budget) -> Judgement:
    """Fail a budget in which any grace period is too short, and name each remedy."""
    allowed = (
        f"The shortest grace period is {format_duration(budget.grace_s)}, from "
        f"{budget.chain[0].source}."
    )
    if budget.needed_s is None:
        return Judgement(
            "inconclusive", f"{allowed} No save was timed. Give --saved, or --notice TERM."
        )
    parts = {"a step": budget.step_s, "agreement": budget.agreement_s, "a save": budget.save_s}
    known = {name: part_s for name, part_s in parts.items() if part_s}
    breakdown = " + ".join(f"{name} {format_seconds(part_s)}" for name, part_s in known.items())
    sum_s = sum(known.values())
    if budget.needed_s > sum_s and not math.isclose(budget.needed_s, sum_s):
        breakdown = f"as timed; {breakdown}"
    needed = f"A notice needs {format_seconds(budget.needed_s)} ({breakdown})."
    if remedies := [grace.remedy for grace in budget.chain if grace.remedy]:
        return Judgement("failed", f"{allowed} {needed} To fix it: {'; '.join(remedies)}")
    return Judgement("passed", f"{allowed} {needed}")
