"""Whether the choice survives the uncertainty in the failure rate."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from checkpace._core.documents.fit import Mtbf
from checkpace._core.documents.plan import PlanInputs, Scenario, ScenarioName, Sensitivity
from checkpace._core.solve import boundary
from checkpace._planning.choice import Choice, choose
from checkpace._planning.constraints import Constraints
from checkpace._planning.losses import LossModel

_FARTHEST = 100.0
_ROUNDING = 1e-9


def sensitivity(
    model: LossModel,
    mtbf: Mtbf,
    without_crashes: LossModel | None,
    adopted_loss: Callable[[LossModel], float],
    constraints: Constraints,
    inputs: PlanInputs,
    *,
    in_full: bool,
    exposure_helps: bool,
) -> Sensitivity:
    """The plan holds at a rate if it is within the tolerance of the best candidate there."""

    def judge(name: ScenarioName, other: LossModel) -> tuple[Scenario, Choice]:
        choice = choose(other, constraints, inputs)
        loss = adopted_loss(other)
        regret = max(loss - choice.lowest_loss, 0.0)
        scenario = Scenario(
            name=name,
            mtbf_s=other.mtbf_s,
            interval_s=choice.interval_s or other.optimum_s,
            total_loss=loss,
            regret=regret,
            holds=regret <= inputs.tolerance + _ROUNDING,
        )
        return scenario, choice

    def holds(mtbf_s: float) -> bool:
        return judge("low", model.at_mtbf(mtbf_s))[0].holds

    def edge(factor: float) -> float | None:
        far_s = model.mtbf_s * factor
        return boundary(holds, model.mtbf_s, far_s, 10) if in_full and not holds(far_s) else None

    ends: dict[ScenarioName, float | None] = {"low": mtbf.low_s, "high": mtbf.high_s}
    if mtbf.low_s is None:
        ends = {"half": model.mtbf_s / 2, "double": model.mtbf_s * 2}
    models = {name: model.at_mtbf(mtbf_s) for name, mtbf_s in ends.items() if mtbf_s}
    judged = [judge(name, other) for name, other in models.items()]
    scenarios = [scenario for scenario, _ in judged]
    held = all(scenario.holds for scenario in scenarios)
    edges = edge(1 / _FARTHEST), edge(_FARTHEST)
    robust_s = None
    if not held:
        choices = [
            (other, choice) for other, (_, choice) in zip(models.values(), judged, strict=True)
        ]
        choices.append((model, choose(model, constraints, inputs)))
        robust_s = _robust(choices, constraints, inputs.tolerance)
    if without_crashes:
        scenarios.append(judge("without_crashes", without_crashes)[0])
    return Sensitivity(
        scenarios=tuple(scenarios),
        holds=held,
        holds_from_mtbf_s=edges[0],
        holds_to_mtbf_s=edges[1],
        exposure_factor=_exposure_factor(mtbf, edges)
        if in_full and exposure_helps and not held
        else None,
        robust_interval_s=robust_s,
    )


def _robust(
    choices: Sequence[tuple[LossModel, Choice]], constraints: Constraints, tolerance: float
) -> float | None:
    feasible = [each for each in choices[-1][1].candidates_s if not constraints.rejected_by(each)]
    intervals_s = np.array(feasible)
    for model, choice in choices:
        intervals_s = intervals_s[model.fixed(intervals_s).total <= choice.lowest_loss + tolerance]
    return max(intervals_s.tolist(), default=None)


def _exposure_factor(mtbf: Mtbf, edges: tuple[float | None, float | None]) -> float | None:
    """On a log scale the interval narrows with the square root of the exposure."""
    if not (mtbf.mtbf_s and mtbf.low_s and mtbf.high_s):
        return None
    factor = 1.0
    for end_s, edge_s in zip((mtbf.low_s, mtbf.high_s), edges, strict=True):
        if edge_s == mtbf.mtbf_s:
            return None
        if edge_s:
            factor = max(
                factor, (math.log(end_s / mtbf.mtbf_s) / math.log(edge_s / mtbf.mtbf_s)) ** 2
            )
    return factor
