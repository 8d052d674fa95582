"""The plan that a run is held against: the one given, or the one that its ledger names."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from checkpace._core.documents.logs import LogInputs
from checkpace._core.documents.plan import Costs, Plan
from checkpace._core.documents.review import Predicted, RunCosts
from checkpace._core.errors import InputError
from checkpace._core.findings import Finding
from checkpace._core.ledger import Pacing
from checkpace._planning.losses import LossModel
from checkpace._planning.survival import Survival
from checkpace._runlogs.timeline import Timeline

_WIDTH = 2 * 1.96
_SHORTEST_S = 1e-6


@dataclass(frozen=True)
class Basis:
    pacing: Pacing
    plan: Plan | None
    first: int
    """The attempt from which the run has followed it."""
    is_followed: bool
    """Whether the run's ledger names it."""
    findings: list[Finding] = field(default_factory=list)

    @property
    def counting(self) -> LogInputs:
        """Says what an interruption is."""
        return self.plan.inputs if self.plan else LogInputs()

    @property
    def error(self) -> float:
        """Of the planned rate's logarithm."""
        mtbf = self.plan and self.plan.mtbf
        return (
            math.log(mtbf.high_s / mtbf.low_s) / _WIDTH
            if mtbf and mtbf.high_s and mtbf.low_s
            else 0
        )

    @property
    def dispersion(self) -> float:
        """How bursty the plan's own log was."""
        causes = self.plan.fit.causes.values() if self.plan and self.plan.fit else ()
        incidents = sum(each.incidents for each in causes)
        bursts = sum(
            each.incidents
            * (each.calendar.dispersion if each.calendar and each.calendar.bursts else 1)
            for each in causes
        )
        return max(bursts / incidents, 1) if incidents else 1


def find_basis(timeline: Timeline, path: str | None) -> Basis:
    pacings = [each.pacing for each in timeline.attempts]
    own = next(filter(None, reversed(pacings)), Pacing())
    plan, findings = Plan._load(path) if path else _named(own), []
    pacing = _pacing_of(plan) if plan else own
    if plan and not (pacing.interval_s and pacing.mtbf_s):
        raise InputError(f"{path}: has no feasible interval, so no run follows it. Give another.")
    if not plan and own.plan:
        findings.append(
            Finding(
                code="plan_not_found",
                message=f"The run followed {own.plan}, which is not here or has changed. Its "
                "numbers came from the ledger, without its limits or its uncertainty, which "
                "makes a false alarm likelier. Give it: --plan FILE",
            )
        )
    first = 0
    if _is_same(own, pacing):
        others = (at for at, each in enumerate(pacings, 1) if each and not _is_same(each, pacing))
        first = max(others, default=0)
    return Basis(pacing, plan, first, _is_same(own, pacing), findings)


def _named(pacing: Pacing) -> Plan | None:
    with suppress(InputError, OSError, ValueError):
        if pacing.plan and Path(pacing.plan).is_file():
            plan = Plan._load(pacing.plan)
            return plan if _is_same(_pacing_of(plan), pacing) else None
    return None


def _pacing_of(plan: Plan) -> Pacing:
    return Pacing(
        interval_s=plan.interval_s,
        mtbf_s=(plan.mtbf.mtbf_s or plan.mtbf.low_s) if plan.mtbf else None,
        save_s=plan.inputs.save_s,
        lag_s=plan.inputs.lag_s,
    )


def _is_same(one: Pacing, other: Pacing) -> bool:
    keys = ("interval_s", "interval_steps", "mtbf_s", "save_s")
    return all(getattr(one, key) == getattr(other, key) for key in keys)


def predicted(basis: Basis, costs: RunCosts) -> Predicted | None:
    """The plan's own figures. Without its file, what it lacks is taken from the run."""
    pacing = basis.pacing
    if basis.plan and (expected := basis.plan.expected):
        parts = [expected.save_loss, expected.rework_loss, expected.restart_loss]
    else:
        save_s = pacing.save_s or (costs.save and costs.save.median_s)
        interval_s = pacing.interval_s or (costs.interval and costs.interval.median_s)
        if not (pacing.mtbf_s and save_s and interval_s):
            return None
        known = Costs(
            save_s=save_s,
            lag_s=pacing.lag_s or (costs.lag.median_s if costs.lag else 0),
            restore_s=costs.restore.median_s if costs.restore else 0,
            downtime_s=costs.downtime_s,
        )
        model = LossModel("exact", known, pacing.mtbf_s, Survival.constant(pacing.mtbf_s))
        parts = [float(each[0]) for each in model.fixed(np.array([max(interval_s, _SHORTEST_S)]))]
    save, rework, restart = parts
    return Predicted(
        goodput=1 - sum(parts), save_loss=save, rework_loss=rework, restart_loss=restart
    )
