"""The notice budget: what a save on a notice needs, against the shortest grace period."""

import math
from collections.abc import Sequence

from checkpace._core.documents.drill import Budget, Grace
from checkpace._core.wording import seconds, span
from checkpace._drill.chain import Link
from checkpace._drill.judging.outcome import Outcome
from checkpace._drill.reference import Reference
from checkpace._pacing.voting import steps_between

_MARGIN = 1.5


def work_out(
    links: Sequence[Link], reference: Reference, save_s: float | None, notices_s: Sequence[float]
) -> Budget:
    step_s = reference.step_s
    agrees = reference.has_ledger and (reference.ranks or 1) > 1
    agreement_s = steps_between(step_s) * step_s if agrees else 0
    summed = [] if save_s is None else [step_s + agreement_s + save_s]
    needed_s = max([*summed, *notices_s], default=None)
    chain = tuple(
        Grace(
            source=each.source,
            grace_s=each.grace_s,
            remedy=each.remedy(math.ceil(_MARGIN * needed_s))
            if needed_s and needed_s > each.grace_s
            else None,
        )
        for each in links
    )
    return Budget(
        chain=chain,
        grace_s=links[0].grace_s,
        step_s=step_s,
        agreement_s=agreement_s,
        save_s=save_s,
        needed_s=needed_s,
    )


def judge(budget: Budget) -> Outcome:
    has = f"The shortest grace period is {span(budget.grace_s)}, from {budget.chain[0].source}."
    if budget.needed_s is None:
        return Outcome("inconclusive", f"{has} No save was timed. Give --saved, or --notice TERM.")
    parts = {"a step": budget.step_s, "agreement": budget.agreement_s, "a save": budget.save_s}
    summed = " + ".join(f"{name} {seconds(value)}" for name, value in parts.items() if value)
    timed = budget.needed_s > sum(filter(None, parts.values())) * (1 + 1e-9)
    needs = f"A notice needs {seconds(budget.needed_s)} ({'as timed; ' * timed}{summed})."
    remedies = [each.remedy for each in budget.chain if each.remedy]
    if remedies:
        return Outcome("failed", f"{has} {needs} To fix it: {'; '.join(remedies)}")
    return Outcome("passed", f"{has} {needs}")
