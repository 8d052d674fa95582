"""Describe how a job fails, apart from what its checkpoints cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from checkpace._core.documents.fit import Estimate, Mtbf, Reading
from checkpace._core.documents.plan import Plan, TimeLimit
from checkpace._core.documents.plan_inputs import PlanInputs
from checkpace._core.findings import Finding
from checkpace._core.vocabulary import Model
from checkpace._planning import risks
from checkpace._planning.losses import LossModel
from checkpace._planning.survival import Survival

if TYPE_CHECKING:
    # This import loads Polars, which a plan from --mtbf must not wait for.
    from checkpace._failures.lifetimes import Lifetimes


@dataclass(frozen=True)
class FailureModel:
    """How the job's attempts end, going by `--mtbf` or by one reading of a log."""

    name: Model
    mtbf: Mtbf
    survival: Survival
    time_limit: TimeLimit | None = None
    estimate: Estimate | None = None
    downtime_s: float | None = None
    reading: Reading | None = None
    replay_on: Sequence["Lifetimes"] = ()
    """The sets of logged attempts whose replay bounds the goodput that a plan may promise."""
    without_crashes: "FailureModel | None" = None
    findings: Sequence[Finding] = ()

    @classmethod
    def typed(cls, mtbf_s: float, inputs: PlanInputs) -> "FailureModel":
        """Make the model of a constant hazard, for a mean time that the user gave."""
        survival, limit = Survival.constant(mtbf_s), None
        if inputs.time_limit_s:
            survival = survival.until(inputs.time_limit_s)
            limit = TimeLimit(limit_s=inputs.time_limit_s, from_log=False, wait_s=0.0)
        return cls(inputs.model or "exact", Mtbf(mtbf_s=mtbf_s), survival, limit)

    def with_costs(self, inputs: PlanInputs) -> LossModel:
        costs, limit = risks.effective_costs(inputs, inputs, self.downtime_s), self.time_limit
        if limit and inputs.downtime_s is not None:
            limit = limit.model_copy(update={"wait_s": inputs.downtime_s})
        return LossModel(self.name, costs, self.mtbf.planning_s, self.survival, limit)


def stored_model(plan: Plan) -> LossModel:
    """Build again the model that a stored plan's numbers came from."""
    assert plan.mtbf
    mtbf_s = plan.mtbf.planning_s
    survival = Survival.constant(mtbf_s)
    if plan.ages:
        survival = Survival.of_ages(plan.ages)
    elif plan.model == "empirical" and plan.fit:
        # The first release stored no `ages`, and planned from the fit's hazards as they stood.
        causes = plan.fit.causes.values()
        depends_on_age = any(cause.age and cause.age.best != "constant" for cause in causes)
        survival = Survival.of_causes(causes, force=not depends_on_age) or survival
    elif plan.time_limit:
        survival = survival.until(plan.time_limit.limit_s)
    costs = risks.effective_costs(plan.inputs, plan.inputs, plan.downtime_s)
    return LossModel(plan.model or "exact", costs, mtbf_s, survival, plan.time_limit)
