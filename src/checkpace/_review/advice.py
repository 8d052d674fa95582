"""What would shrink a run's largest loss."""

from collections.abc import Iterator, Sequence

from checkpace._core import intervals
from checkpace._core.documents.fit import Rate
from checkpace._core.documents.review import Loss, RunCosts
from checkpace._core.findings import Finding
from checkpace._core.vocabulary import MINUTE
from checkpace._core.wording import format_duration
from checkpace._review.accounting import Spent
from checkpace._review.basis import Basis

_FAR = 1.5
_WORTH_TELLING = 0.005
FEWEST_EVENTS = 3


def remedy(
    loss: Loss,
    costs: RunCosts,
    observed: Rate,
    planned_mtbf_s: float | None,
    spent: Sequence[Spent],
) -> str:
    half_s = sum(each.losses_s[loss] for each in spent) / 2
    mtbf_s = observed.mtbf_s if observed.events >= FEWEST_EVENTS else planned_mtbf_s
    interval_s = costs.interval.median_s if costs.interval else 0
    best_s = intervals.exact(costs.save.median_s, mtbf_s) if costs.save and mtbf_s else 0
    near_s = round(best_s / MINUTE) * MINUTE if best_s > 5 * MINUTE else best_s
    better = (
        f"It saves every {format_duration(interval_s)}, and the best interval is near "
        f"{format_duration(near_s)}"
    )
    # Within a plan's tolerance, the plan that the review proposes would keep the interval.
    excess = (interval_s - best_s) ** 2 / (2 * interval_s * mtbf_s) if interval_s and mtbf_s else 0
    best_s *= excess > _WORTH_TELLING
    if loss in ("save_blocked", "save_slowdown"):
        if 0 < _FAR * interval_s < best_s:
            return f"{better}: failures are too rare to pay for these saves."
        if loss == "save_slowdown":
            return (
                "The write competes with training. Leave it free cores and bandwidth, or find a "
                "lighter engine with checkpace bench."
            )
        if costs.lag and costs.lag.median_s:
            return "Shard the state over more ranks, or compare engines with checkpace bench."
        return "Save asynchronously, as checkpace.Run does, so that training waits only for a copy."
    if loss == "rework":
        if sum(map(_lost_at_a_stop, spent)) > half_s:
            return "Most of it was lost at a time limit or a cancellation. Save before a stop."
        if 0 < _FAR * best_s < interval_s:
            return f"{better}. Save more often, and on a notice."
        return "Save on a notice, and make saves cheaper, which allows a shorter interval."
    if loss == "restore":
        each = (
            f"Each launch takes {format_duration(costs.restore.median_s)}. "
            if costs.restore
            else ""
        )
        return (
            f"{each}Cache the image, the compiled kernels and the data's index, and keep a "
            "checkpoint on local disk."
        )
    if loss == "downtime":
        if sum(each.queue_s for each in spent) < half_s:
            return "Most of it passed before the job was ended. Shorten the timeouts for a hang."
        return "Requeue without a person in the loop, and keep spare nodes or a reservation."
    if sum(each.wait_s for each in spent if each.attempt.after_missing) > half_s:
        return "Most of it is an attempt that left no record. Give every attempt's."
    return "Steps stood still, as in an evaluation or a stall. Evaluate less often, or elsewhere."


def _lost_at_a_stop(spent: Spent) -> float:
    return spent.losses_s["rework"] * (spent.attempt.ended == "stopped")


def beyond_the_plan(spent: Sequence[Spent], costs: RunCosts, basis: Basis) -> Iterator[Finding]:
    """Why a run can fall short of a plan that holds."""
    planned_s, seen = basis.pacing.interval_s, costs.interval
    # A Pacer adapts its plan's interval on purpose.
    is_judged = seen and seen.count >= FEWEST_EVENTS and not basis.is_followed
    if is_judged and planned_s and seen and not 1 / _FAR <= seen.median_s / planned_s <= _FAR:
        yield Finding(
            code="plan_not_followed",
            message=f"The run saves every {format_duration(seen.median_s)}, and the plan says "
            f"{format_duration(planned_s)}. Change the run's interval, or the plan's goodput will "
            "not be its.",
        )
    lost_s = sum(map(_lost_at_a_stop, spent))
    if lost_s > _WORTH_TELLING * sum(each.wall_s for each in spent):
        yield Finding(
            code="stopped_unsaved",
            message=(
                f"{format_duration(lost_s)} of rework followed a time limit or a cancellation. A "
                "plan expects a save before each, so its goodput leaves this out. checkpace.Run "
                "saves before Slurm's limit; for another script, use sbatch --signal."
            ),
        )
