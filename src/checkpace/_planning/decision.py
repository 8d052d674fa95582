"""From a failure rate and costs to the plan."""

from collections.abc import Sequence

import numpy as np

from checkpace._core import intervals
from checkpace._core.documents.fit import Estimate, Mtbf
from checkpace._core.documents.plan import Candidate, Decision, Outcome, PlanInputs
from checkpace._core.findings import Finding
from checkpace._core.vocabulary import Model
from checkpace._planning import checks, infeasible, risks
from checkpace._planning.bill import bill
from checkpace._planning.choice import choose, tolerated_range
from checkpace._planning.constraints import Constraints
from checkpace._planning.losses import LossModel
from checkpace._planning.schedule import best_schedule, in_whole_steps
from checkpace._planning.sensitivity import sensitivity
from checkpace._planning.survival import Survival

_SHORTEST_LISTED = 1 / 8
_LAST_SAVE_MARGIN = 2.0


def decide(
    mtbf: Mtbf, estimate: Estimate | None, inputs: PlanInputs, *, in_full: bool = True
) -> Decision:
    """Unless `in_full`, leave out the ranges that take a search."""
    model, findings = loss_model(mtbf, estimate, inputs)
    constraints = Constraints(inputs, model.costs)
    choice = choose(model, constraints, inputs)
    optimum_s, save_s = model.optimum_s, inputs.save_s
    listed = choice.candidates_s
    if not inputs.candidates_s:
        floor_s = min(min(optimum_s, choice.interval_s or optimum_s) * _SHORTEST_LISTED, listed[-3])
        listed = [each for each in listed if each >= floor_s or each == inputs.current_s]
    *candidates, optimum = _candidates(model, constraints, [*listed, optimum_s])
    from_s, to_s = tolerated_range(model, inputs.tolerance) if in_full else (None, None)
    decision = Decision(
        interval_s=choice.interval_s,
        model=model.name,
        mtbf=mtbf,
        downtime_s=constraints.costs.downtime_s,
        optimum_s=optimum_s,
        optimum=optimum,
        young_s=intervals.young(save_s, model.mtbf_s),
        daly_s=intervals.daly(save_s, model.mtbf_s),
        tolerance_from_s=from_s,
        tolerance_to_s=to_s,
        candidates=tuple(candidates),
        notices=risks.notices(inputs, inputs),
        last_save_s=_last_save(inputs),
    )
    if (adopted := decision.candidate(choice.interval_s)) is None:
        findings.insert(0, infeasible.explain(constraints, candidates, optimum_s))
        return decision.model_copy(update={"findings": tuple(findings)})

    expected, schedule = Outcome.model_validate(dict(adopted)), None
    if found := _schedule(model, constraints, inputs, choice.lowest_loss):
        schedule, expected = found

    def adopted_loss(other: LossModel) -> float:
        if schedule:
            return float(other.scheduled(schedule)[0].total[0])
        return other.total(adopted.interval_s)

    current = decision.candidate(inputs.current_s)
    gain = current.total_loss - expected.total_loss if current else None
    without_crashes = _without_crashes(model, estimate)
    decision = decision.model_copy(
        update={
            "interval_steps": constraints.steps(adopted.interval_s),
            "schedule_s": schedule,
            "schedule_steps": tuple(map(constraints.steps, schedule))
            if schedule and inputs.step_time_s
            else None,
            "expected": expected,
            "keeps_current": current is adopted and not schedule if current else None,
            "gain": gain,
            "sensitivity": sensitivity(
                model,
                mtbf,
                without_crashes,
                adopted_loss,
                constraints,
                inputs,
                in_full=in_full,
                exposure_helps=not (estimate and _size_is_the_doubt(estimate)),
            ),
            "bill": bill(
                expected,
                inputs,
                estimate.gpus_per_node if estimate else None,
                tolerated=max(expected.total_loss - choice.lowest_loss, 0),
                gained=gain,
            ),
            "load_risk": risks.load_risk(constraints, adopted.interval_s, model.mtbf_s),
        }
    )
    findings += checks.check_decision(decision, inputs)
    findings += checks.check_cliff(model, adopted)
    return decision.model_copy(update={"findings": tuple(findings)})


def _size_is_the_doubt(estimate: Estimate) -> bool:
    """Then more of the same log would settle nothing: it needs attempts of the job's size."""
    return any(each.code == "job_larger_than_log" for each in estimate.findings)


def _planning_mtbf(mtbf: Mtbf) -> float:
    """With no events there is only a bound, and it is the cautious end."""
    mtbf_s = mtbf.mtbf_s or mtbf.low_s
    assert mtbf_s
    return mtbf_s


def loss_model(
    mtbf: Mtbf, estimate: Estimate | None, inputs: PlanInputs
) -> tuple[LossModel, list[Finding]]:
    costs = risks.effective_costs(inputs, inputs, estimate.downtime_s if estimate else None)
    mtbf_s = _planning_mtbf(mtbf)
    causes = list(estimate.causes.values()) if estimate else []
    ages = [cause.age for cause in causes if cause.age]
    rejected = any(age.best != "constant" for age in ages)
    name: Model = inputs.model or ("empirical" if rejected else "exact")
    findings = []
    if name == "empirical" and not any(age.piecewise for age in ages):
        name = "exact"
        findings.append(
            Finding(
                code="empirical_unavailable",
                message="There are too few incidents to fit a hazard by age, so the exact model "
                "was used in place of the empirical one. Export a longer period.",
            )
        )
    by_age = Survival.of_causes(causes, force=not rejected) if name == "empirical" else None
    return LossModel(name, costs, mtbf_s, by_age or Survival.constant(mtbf_s)), findings


def _without_crashes(model: LossModel, estimate: Estimate | None) -> LossModel | None:
    if not (estimate and estimate.mtbf_without_crashes and estimate.causes["crash"].events):
        return None
    mtbf_s = _planning_mtbf(estimate.mtbf_without_crashes)
    others = (fit for cause, fit in estimate.causes.items() if cause != "crash")
    by_age = Survival.of_causes(others, force=False) if model.name == "empirical" else None
    return LossModel(model.name, model.costs, mtbf_s, by_age or Survival.constant(mtbf_s))


def _candidates(
    model: LossModel, constraints: Constraints, intervals_s: Sequence[float]
) -> list[Candidate]:
    losses = np.transpose(model.fixed(np.array(intervals_s))).tolist()
    return [
        Candidate._extending(constraints.outcome(interval_s, *parts), interval_s=interval_s)
        for interval_s, parts in zip(intervals_s, losses, strict=True)
    ]


def _schedule(
    model: LossModel, constraints: Constraints, inputs: PlanInputs, lowest_loss: float
) -> tuple[tuple[float, ...], Outcome] | None:
    """A schedule, if one beats the best fixed interval by more than the tolerance."""
    if model.name != "empirical" or inputs.fixed or inputs.candidates_s:
        return None
    ideal = best_schedule(model, constraints.shortest_s, constraints.longest_s)
    schedule = in_whole_steps(ideal, constraints) if ideal else ()
    if len(schedule) < 2:
        return None
    losses, mean_s = model.scheduled(schedule)
    outcome = constraints.outcome(mean_s, *(float(part[0]) for part in losses))
    # A limit can put the best fixed interval between two candidates.
    best_fixed = min(lowest_loss, model.total(constraints.nearest(model.optimum_s)))
    return (
        (schedule, outcome) if outcome.total_loss < best_fixed - inputs.tolerance - 1e-9 else None
    )


def _last_save(inputs: PlanInputs) -> float | None:
    """Early enough for the step under way, and for a save that takes twice its usual time."""
    if not inputs.time_limit_s:
        return None
    margin_s = _LAST_SAVE_MARGIN * (inputs.save_s + inputs.lag_s) + (inputs.step_time_s or 0)
    start_s = inputs.time_limit_s - margin_s
    return start_s if start_s > inputs.restore_s else None
