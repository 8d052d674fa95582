"""Write the findings about a plan and about the costs that it was given."""

import math
from collections.abc import Iterator, Sequence

from checkpace._core.documents.plan import Candidate, Decision, Sensitivity, TimeLimit
from checkpace._core.documents.plan_inputs import PlanInputs
from checkpace._core.findings import Finding
from checkpace._core.wording import format_bytes, format_duration, format_duration_for_flag, listing
from checkpace._planning.constraints import Constraints
from checkpace._planning.losses import LossModel

_WORTH_SAYING = 0.005
_FIRST_ORDER_LOSS = 0.2
_LOW_GOODPUT = 0.5
_ADJUSTABLE = {"bandwidth", "capacity", "rpo"}


def check_inputs(inputs: PlanInputs) -> Iterator[Finding]:
    size, bandwidth = inputs.size_bytes, inputs.bandwidth_bytes_per_s
    if size and bandwidth and size / bandwidth > 1.01 * (inputs.save_s + inputs.lag_s):
        yield Finding(
            code="save_outruns_bandwidth",
            message=f"Writing {format_bytes(size)} at {format_bytes(bandwidth)}/s takes "
            f"{format_duration(size / bandwidth)}, longer than --save and --lag together, so the "
            "loss is understated. If the save is asynchronous: "
            f"--lag {format_duration_for_flag(size / bandwidth - inputs.save_s)}",
        )
    if inputs.capacity_bytes and not (inputs.keep or inputs.retain_s):
        yield Finding(
            code="retention_assumed",
            message="--capacity was checked against the least that can be held: one checkpoint "
            "and the one being written. A Run keeps more only while there is room. If you must "
            "keep more: --keep or --retain",
        )


def check_decision(decision: Decision, inputs: PlanInputs, model: LossModel) -> Iterator[Finding]:
    if not (decision.expected and decision.interval_s):
        return
    loss = decision.expected.total_loss
    if decision.model == "first-order" and loss > _FIRST_ORDER_LOSS:
        yield Finding(
            code="first_order_inaccurate",
            message=f"The first-order model holds only for small losses, and this one is "
            f"{loss:.0%}. Use --model exact.",
        )
    elif 1 - loss < _LOW_GOODPUT:
        yield Finding(
            code="low_goodput",
            message=f"Even so, {loss:.0%} of the time is lost, which no interval can mend. "
            "Make saves and restarts faster, or the job smaller.",
        )
    if decision.load_risk and decision.load_risk.keep == 1:
        yield Finding(
            code="no_fallback",
            message="With one checkpoint kept, a failed load loses the whole run, and the losses "
            "shown assume an older one to fall back on. Keep another: --keep 2",
        )
    if model.cap_s:
        yield Finding(
            code="near_a_cliff",
            message=f"Many attempts are interrupted at about {format_duration(model.cap_s)} after "
            "their launch, as at a cap on a machine's lifetime. An interval that saves just before "
            "that age loses far more once it runs late or the cap moves, so each choice was "
            "judged by its worst loss within 5% of it.",
        )
    if decision.expected.added_loss > _WORTH_SAYING:
        yield Finding(
            code="held_to_replay",
            message="Replayed on the log's attempts of about the job's size, this plan loses "
            f"{decision.expected.replayed_loss:.1%}, where the model gives "
            f"{loss - decision.expected.added_loss:.1%}. The goodput shown goes by the replay, "
            "which also pays for a restore at every short job's launch. To leave such jobs out: "
            "--where",
        )
    if inputs.logs and inputs.tolerance and decision.sensitivity:
        yield from _check_settled(decision, decision.sensitivity)
    if decision.time_limit:
        yield from _check_time_limit(decision, decision.time_limit, inputs)


def _check_settled(decision: Decision, sensitivity: Sensitivity) -> Iterator[Finding]:
    if sensitivity.holds:
        return
    regrets = [case.regret for case in sensitivity.scenarios if case.name != "without_crashes"]
    regrets += [reading.regret for reading in decision.readings]
    if decision.readings:
        remedy = f"Say which reading is right, as with {decision.readings[0].flags}"
    else:
        remedy = "A longer log of jobs of this size would settle it."
    yield Finding(
        code="not_settled",
        message="No interval is within the tolerance at every failure rate that the log allows. "
        f"The one adopted risks least: at most {max(regrets) * 100:.1f} points more than the best. "
        f"{remedy}",
    )


def _check_time_limit(
    decision: Decision, limit: TimeLimit, inputs: PlanInputs
) -> Iterator[Finding]:
    if decision.last_save_s is None:
        yield Finding(
            code="time_limit_too_short",
            message=(
                f"A time limit of {format_duration(limit.limit_s)} leaves no safe time for a "
                "restore, a step and a save. Ask for a longer one."
            ),
        )
        return
    relaunch_s = inputs.save_s + inputs.restore_s + limit.wait_s
    share = relaunch_s / (limit.limit_s + limit.wait_s)
    if limit.from_log or share > _WORTH_SAYING:
        seen = f"The time limit is {format_duration(limit.limit_s)}."
        remedy = "A longer limit would lower that."
        if limit.from_log:
            seen = (
                "Jobs of this size in the log end at a time limit of "
                f"{format_duration(limit.limit_s)}."
            )
            remedy = "If your job's limit differs: --time-limit"
        wait = (
            f"a wait of {format_duration(limit.wait_s)}" if limit.wait_s else "no wait (--downtime)"
        )
        yield Finding(
            code="time_limit_loss",
            message=f"{seen} The goodput counts a last save, a restore and {wait} for each "
            f"relaunch, which cost up to {share:.1%}. {remedy}",
        )
    if inputs.restore_s + (decision.interval_s or 0) >= decision.last_save_s:
        yield Finding(
            code="only_last_save",
            message="The time limit comes before the first periodic save, so the last save "
            "is the only one. Without it the job never advances: make sure that it happens.",
        )


def explain_infeasible(
    constraints: Constraints, candidates: Sequence[Candidate], optimum_s: float
) -> Finding:
    """Say which limits leave no candidate, and what values of them would do."""
    floors = {name: floor for name, floor in constraints.floors.items() if 0 < floor < math.inf}
    shortest_s, longest_s = max(floors.values(), default=0.0), constraints.longest_s
    binding = [
        f"--{name.replace('_', '-')} needs an interval of at least "
        f"{format_duration(floor, up=True)}"
        for name, floor in floors.items()
        if floor > longest_s or (constraints.feasible and floor == shortest_s)
    ]
    if constraints.floors.get("capacity") == math.inf:
        kept = constraints.limits.keep or 1
        binding.append(f"--capacity cannot hold the {kept} kept and the one being written")
    if longest_s <= 0:
        binding.append("--rpo leaves no time beyond one save and its lag")
    elif longest_s < math.inf and (constraints.feasible or longest_s < shortest_s):
        binding.append(f"--rpo allows an interval of at most {format_duration(longest_s)}")

    if not binding:
        binding.append(
            f"no whole number of steps lies between {format_duration(shortest_s)} and "
            f"{format_duration(longest_s)}"
        )

    if constraints.feasible:
        # Then the limits agree with each other, and only the user's candidates miss them.
        nearest = min(
            candidates, key=lambda c: max(shortest_s / c.interval_s, c.interval_s / longest_s)
        )
        ways = ["leaving out --candidates", _flags_to_admit(constraints, nearest.interval_s)]
    elif 0 < longest_s < shortest_s:
        ways = [_flags_to_admit(constraints, shortest_s), _flags_to_admit(constraints, longest_s)]
    else:
        best_s = min(max(optimum_s, shortest_s), longest_s if longest_s > 0 else math.inf)
        ways = [_flags_to_admit(constraints, best_s)]
    return Finding(
        code="infeasible",
        message=f"No candidate is feasible: {listing(binding)}. "
        f"What would do: {', or '.join(dict.fromkeys(filter(None, ways)))}",
    )


def _flags_to_admit(constraints: Constraints, interval_s: float) -> str | None:
    """Give the limits that would admit this interval, if all that it breaks can be changed."""
    interval_s = constraints.in_steps(interval_s)
    rejected_by = constraints.rejected_by(interval_s)
    if not _ADJUSTABLE.issuperset(rejected_by):
        return None
    costs, size = constraints.costs, constraints.limits.size_bytes or 1
    needed = {
        "bandwidth": f"{format_bytes(size / interval_s, up=True)}/s",
        "capacity": format_bytes(constraints.retained(interval_s) or 1, up=True),
        "rpo": format_duration_for_flag(interval_s + costs.save_s + costs.lag_s),
    }
    return " ".join(f"--{name} {needed[name]}" for name in rejected_by)
