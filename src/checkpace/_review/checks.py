"""Whether the save cost, the topology and the format are still the plan's."""

from collections.abc import Callable, Sequence
from typing import Any

from checkpace._core.documents.review import MedianTime, PlanCheck, Verdict
from checkpace._core.errors import quote
from checkpace._core.wording import counted, format_duration, format_job_size
from checkpace._review.basis import Basis
from checkpace._review.costs import ENOUGH_SAVES
from checkpace._runlogs.timeline import RunAttempt

_Fact = tuple[Callable[[RunAttempt], object], Callable[[Any], str]]
"""How to get it from an attempt, and how to word it."""
_FACTS: list[_Fact] = [
    (lambda each: each.gpus, lambda size: format_job_size(size, "gpus")),
    (lambda each: each.ranks, lambda size: counted(size, "rank")),
    (lambda each: each.layout, str),
]


def save_cost(save: MedianTime | None, planned_s: float | None, threshold: float) -> PlanCheck:
    if not save:
        verdict: Verdict = "too_early" if planned_s else "no_plan"
        return PlanCheck(name="save_cost", verdict=verdict, detail="No save was timed.")
    detail = f"The median of {counted(save.count, 'save')} is {format_duration(save.median_s)}"
    if save.low_s is not None and save.high_s is not None:
        detail += f" (95%: {format_duration(save.low_s)} to {format_duration(save.high_s)})"
    if not planned_s:
        return PlanCheck(name="save_cost", verdict="no_plan", detail=f"{detail}.")
    ratio = save.median_s / planned_s
    detail += f", {ratio:,.0%} of the plan's {format_duration(planned_s)}."
    if save.count < ENOUGH_SAVES:
        verdict = "too_early"
        detail += f" It takes {ENOUGH_SAVES - save.count} more to tell."
    elif abs(ratio - 1) <= threshold:
        verdict = "holds"
    elif (save.low_s or 0) <= planned_s <= (save.high_s or 0):
        verdict = "too_early"
        detail += " They vary too much to tell."
    else:
        verdict = "replan"
    return PlanCheck(name="save_cost", verdict=verdict, detail=detail, ratio=ratio)


def topology(attempts: Sequence[RunAttempt], basis: Basis, gpus: int | None) -> PlanCheck:
    """`gpus` is the user's word for the last attempt. The ratio is of sizes."""
    last = attempts[-1]
    size = gpus or last.gpus or last.ranks
    planned = _planned_gpus(basis)
    if planned and size and _ranks_tell(last, planned, gpus):
        if size == planned:
            return _changed(attempts, _FACTS[2:]) or _holds(format_job_size(size, "gpus"))
        detail = f"The plan is for {format_job_size(planned, 'gpus')}, and the run has {size:,}."
        return PlanCheck(name="topology", verdict="replan", detail=detail, ratio=size / planned)
    if changed := _changed(attempts, _FACTS):
        return changed
    if planned and last.ranks and last.ranks != planned:
        return _holds(
            f"{counted(last.ranks, 'rank')} throughout, taken to drive the plan's "
            f"{format_job_size(planned, 'gpus')}. If not, give --gpus"
        )
    known = [word(fact(last)) for fact, word in _FACTS if fact(last)]
    return _holds(f"{known[0]} throughout" if known else "The record shows no change")


def _planned_gpus(basis: Basis) -> int | None:
    if not (plan := basis.plan):
        return None
    per_node = plan.inputs.gpus_per_node or (plan.fit and plan.fit.gpus_per_node) or 0
    return plan.inputs.gpus or int((plan.inputs.nodes or 0) * per_node) or None


def _ranks_tell(last: RunAttempt, planned: int, gpus: int | None) -> bool:
    """A JAX process, or a lone one, may drive several GPUs."""
    if gpus or last.gpus or not last.ranks:
        return True
    may_share = last.ranks == 1 or last.format in ("own", "orbax")
    return not (may_share and last.ranks < planned and planned % last.ranks == 0)


def _changed(attempts: Sequence[RunAttempt], facts: Sequence[_Fact]) -> PlanCheck | None:
    for fact, word in facts:
        if (known := [value for value in map(fact, attempts) if value]) and known[0] != known[-1]:
            first, last = known[0], known[-1]
            ratio = last / first if isinstance(first, int) and isinstance(last, int) else None
            detail = f"The run went from {word(first)} to {word(last)}."
            return PlanCheck(name="topology", verdict="replan", detail=detail, ratio=ratio)
    return None


def _holds(detail: str) -> PlanCheck:
    return PlanCheck(name="topology", verdict="holds", detail=f"{detail}.")


def checkpoint_format(attempts: Sequence[RunAttempt]) -> PlanCheck:
    known = [each.format for each in attempts if each.format]
    if known and known[0] != known[-1]:
        detail = f"The checkpoints went from {quote(known[0])} to {quote(known[-1])}."
        return PlanCheck(name="format", verdict="replan", detail=detail)
    detail = f"{quote(known[0])} throughout." if known else "The record shows no change."
    return PlanCheck(name="format", verdict="holds", detail=detail)
