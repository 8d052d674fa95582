"""Whether the choice survives the uncertainty in the failure rate."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from checkpace._core.documents.fit import Mtbf
from checkpace._core.documents.plan import PlanInputs, Scenario, ScenarioName, Sensitivity
from checkpace._core.solve import boundary
from checkpace._planning.choice import Case, choose
from checkpace._planning.constraints import Constraints
from checkpace._planning.losses import LossModel
from checkpace._planning.outlook import Outlook
from checkpace._planning.replay import Schedule

_FARTHEST = 100.0
_ROUNDING = 1e-9


def case_of(model: LossModel, inputs: PlanInputs) -> Case:
    return Case(model, choose(model, Constraints(inputs, model.costs), inputs))


def ends_of(model: LossModel, mtbf: Mtbf, inputs: PlanInputs) -> dict[ScenarioName, Case]:
    """Give the ends of the rate's 95% interval, or half and twice a typed mean time."""
    ends: dict[ScenarioName, float | None] = {"low": mtbf.low_s, "high": mtbf.high_s}
    if mtbf.low_s is None:
        ends = {"half": model.mtbf_s / 2, "double": model.mtbf_s * 2}
    return {name: case_of(model.at_mtbf(end_s), inputs) for name, end_s in ends.items() if end_s}


def sensitivity(
    outlook: Outlook,
    central: Case,
    ends: Mapping[ScenarioName, Case],
    readings: Sequence[Case],
    adopted: Schedule,
    added_loss: float,
    inputs: PlanInputs,
    *,
    in_full: bool,
) -> Sensitivity:
    """The plan holds at a rate if it is within the tolerance of the best candidate there."""
    model = central.model

    def holds(case: Case) -> bool:
        return case.excess(adopted) <= inputs.tolerance + _ROUNDING

    def holds_at(mtbf_s: float) -> bool:
        return holds(case_of(model.at_mtbf(mtbf_s), inputs))

    def edge(factor: float) -> float | None:
        far_s = model.mtbf_s * factor
        return None if holds_at(far_s) else boundary(holds_at, model.mtbf_s, far_s, 10)

    def scenario(name: ScenarioName, case: Case) -> Scenario:
        regret = max(case.excess(adopted), 0.0)
        return Scenario(
            name=name,
            mtbf_s=case.model.mtbf_s,
            interval_s=case.choice.interval_s or case.model.optimum_s,
            total_loss=float(case.model.scheduled(adopted)[0].total[0]) + added_loss
            if len(adopted) > 1
            else case.model.total(adopted[0]) + added_loss,
            regret=regret,
            holds=regret <= inputs.tolerance + _ROUNDING,
        )

    scenarios = [scenario(name, case) for name, case in ends.items()]
    holds_at_ends = all(end.holds for end in scenarios)
    holds_as_read = all(map(holds, (central, *readings)))
    if outlook.without_crashes:
        case = case_of(outlook.without_crashes.model(inputs), inputs)
        scenarios.append(scenario("without_crashes", case))
    edges: tuple[float | None, float | None] = (None, None)
    exposure_factor = robust_s = None
    # Under the empirical model each rate takes a search, so this waits until it is of use.
    is_wanted = model.name != "empirical" or not holds_at_ends
    if in_full and is_wanted and holds(central):
        edges = edge(1 / _FARTHEST), edge(_FARTHEST)
        if holds_as_read and not holds_at_ends and not _size_is_the_doubt(outlook):
            exposure_factor = _exposure_factor(outlook.mtbf, edges)
    if not (holds_at_ends or inputs.logs):
        robust_s = _robust([*ends.values(), central], inputs)
    return Sensitivity(
        scenarios=tuple(scenarios),
        holds=holds_at_ends and holds_as_read,
        holds_from_mtbf_s=edges[0],
        holds_to_mtbf_s=edges[1],
        exposure_factor=exposure_factor,
        robust_interval_s=robust_s,
    )


def _size_is_the_doubt(outlook: Outlook) -> bool:
    """Then more of the same log would settle nothing: it needs attempts of the job's size."""
    findings = outlook.estimate.findings if outlook.estimate else ()
    return any(finding.code == "job_larger_than_log" for finding in findings)


def _robust(cases: Sequence[Case], inputs: PlanInputs) -> float | None:
    """Find the longest of the last case's candidates that holds in every case."""
    constraints = Constraints(inputs, cases[-1].model.costs)
    candidates = np.array(
        [t for t in cases[-1].choice.candidates_s if not constraints.rejected_by(t)]
    )
    excess = np.max([c.model.steady(candidates) - c.choice.lowest_loss for c in cases], axis=0)
    return max(candidates[excess <= inputs.tolerance].tolist(), default=None)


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
