"""The documents of `checkpace plan` and `checkpace replay`."""

import os
from typing import Literal, Self

from checkpace._core.documents.base import Document, Record
from checkpace._core.documents.fit import Fit, Mtbf, Reading
from checkpace._core.documents.logs import LogInputs, Rows
from checkpace._core.documents.plausible import require_plausible
from checkpace._core.findings import Finding
from checkpace._core.vocabulary import Model

ScenarioName = Literal["low", "high", "half", "double", "without_crashes"]


class RestoreTier(Record):
    """A restore time for checkpoints up to an age, or for a share of all restores."""

    restore_s: float
    up_to_age_s: float | None = None
    share: float | None = None


class MeasuredCosts(Record):
    """Where `--costs` found the inputs named in `used`."""

    file: str
    source: str
    runs: int
    """0 for a claim that does not say."""
    bytes: int | None
    scale: float
    used: tuple[str, ...]
    save_low_s: float | None
    save_high_s: float | None
    """With `save_low_s`, the range of the runs, or the 95% interval of `saves`' median; scaled."""
    saves: int | None = None
    """How many of a training run's own were timed."""


class Costs(Record):
    save_s: float
    lag_s: float = 0.0
    restore_s: float = 0.0
    restore_tiers: tuple[RestoreTier, ...] = ()
    downtime_s: float | None = None
    notice_share: float = 0.0
    grace_s: float | None = None
    load_risk: float = 0.0
    costs: MeasuredCosts | None = None


class Limits(Record):
    """What a checkpoint takes in storage, and what bounds the interval."""

    size_bytes: float | None = None
    keep: int | None = None
    retain_s: float | None = None
    replication: float = 1.0
    compression: float = 1.0
    deduplication: float = 1.0
    bandwidth_bytes_per_s: float | None = None
    capacity_bytes: float | None = None
    rpo_s: float | None = None
    step_time_s: float | None = None


class PlanInputs(LogInputs, Costs, Limits):
    mtbf_s: float | None = None
    gpu_mtbf_s: float | None = None
    model: Model | None = None
    candidates_s: tuple[float, ...] = ()
    current_s: float | None = None
    tolerance: float = 0.005
    fixed: bool = False
    time_limit_s: float | None = None
    gpu_price: float | None = None
    storage_price: float | None = None
    io_price: float | None = None


class Outcome(Record):
    """What one way of checkpointing costs. The three losses add up to `total_loss`."""

    save_loss: float
    rework_loss: float
    restart_loss: float
    total_loss: float
    saves_per_day: float
    bytes_per_day: float | None
    bytes_retained: float | None
    rejected_by: tuple[str, ...] = ()
    replayed_loss: float | None = None
    """In a plan from a log, the loss on its attempts of about the job's size."""
    added_loss: float = 0.0
    """The part of `total_loss` that was added to the model's, to answer to that replay."""


class Candidate(Outcome):
    interval_s: float


class Scenario(Record):
    """The decision made again at another failure rate."""

    name: ScenarioName
    mtbf_s: float
    interval_s: float
    total_loss: float
    """Of the plan as adopted, should this rate be the true one."""
    regret: float
    holds: bool


class PlannedReading(Reading):
    total_loss: float
    """Of the plan as adopted, should this reading be the true one."""
    regret: float


class Sensitivity(Record):
    scenarios: tuple[Scenario, ...]
    holds: bool
    """Whether the plan is within the tolerance at both ends, and under every reading."""
    holds_from_mtbf_s: float | None
    holds_to_mtbf_s: float | None
    exposure_factor: float | None
    """How many times the present exposure would settle a choice that does not hold."""
    robust_interval_s: float | None
    """For a typed mean time, the longest candidate that holds at half and twice that, where the
    adopted one does not. A plan from a log adopts that candidate."""


class Bill(Record):
    """Compute lost each day, and money for each productive hour at the user's own prices."""

    gpu_hours_lost_per_day: float | None
    node_hours_lost_per_day: float | None
    tolerance_gpu_hours_per_day: float | None
    gained_gpu_hours_per_day: float | None
    gpu_cost_per_productive_hour: float | None
    storage_cost_per_productive_hour: float | None
    io_cost_per_productive_hour: float | None
    cost_per_productive_hour: float | None


class Notices(Record):
    needed_s: float
    fits: bool | None
    share: float
    """The share of interruptions that the plan counts as ending in a durable save."""


class LoadRisk(Record):
    keep: int
    none_loads: float
    none_loads_with_one_more: float
    between_losses_s: float | None
    between_losses_with_one_more_s: float | None
    one_more_bytes: float | None


class AgePiece(Record):
    """The rates at which attempts end, from this age until the next piece."""

    from_s: float
    interruptions_per_s: float
    planned_ends_per_s: float


class Ages(Record):
    """How the job's attempts live, under the empirical model."""

    pieces: tuple[AgePiece, ...]
    until_s: float | None
    """Later ages carry no weight."""


class TimeLimit(Record):
    limit_s: float
    from_log: bool
    wait_s: float
    """From the limit until the next launch."""
    share: float = 1.0
    """The share of planned ends that lead to a relaunch."""


class Improvement(Record):
    """What the plan would gain from a change to the job."""

    name: Literal["asynchronous_save", "faster_restart", "notices"]
    assumes: str
    flags: str
    """The flags that plan for it."""
    gain: float
    gpu_hours_per_day: float | None
    node_hours_per_day: float | None


class Decision(Record):
    interval_s: float | None
    """The adopted fixed interval; None when no candidate is feasible."""
    interval_steps: int | None = None
    schedule_s: tuple[float, ...] | None = None
    schedule_steps: tuple[int, ...] | None = None
    expected: Outcome | None = None
    """Of the schedule where one is adopted, and otherwise of `interval_s`."""
    keeps_current: bool | None = None
    gain: float | None = None
    model: Model | None = None
    mtbf: Mtbf | None = None
    """Under the reading with the most interruptions, as are `expected` and `candidates`."""
    readings: tuple[PlannedReading, ...] = ()
    ages: Ages | None = None
    time_limit: TimeLimit | None = None
    downtime_s: float | None = None
    optimum_s: float | None = None
    optimum: Candidate | None = None
    young_s: float | None = None
    daly_s: float | None = None
    tolerance_from_s: float | None = None
    tolerance_to_s: float | None = None
    candidates: tuple[Candidate, ...] = ()
    sensitivity: Sensitivity | None = None
    bill: Bill | None = None
    last_save_s: float | None = None
    notices: Notices | None = None
    load_risk: LoadRisk | None = None
    findings: tuple[Finding, ...] = ()

    def candidate(self, interval_s: float | None) -> Candidate | None:
        return next((each for each in self.candidates if each.interval_s == interval_s), None)


class PlanSegment(Decision):
    labels: dict[str, str]
    gpus: int | None = None
    nodes: int | None = None
    """With `gpus`, the segment's own size, where `--by` names a column of sizes."""
    attempts: int
    events: int


class Plan(Decision, Document):
    kind: Literal["plan"] = "plan"
    inputs: PlanInputs
    improvements: tuple[Improvement, ...] = ()
    """The largest gain first."""
    segments: tuple[PlanSegment, ...] = ()
    fit: Fit | None = None

    @classmethod
    def _load(cls, path: str | os.PathLike[str]) -> Self:
        plan = super()._load(path)
        used = {k: getattr(plan.inputs, k) for k in (*Costs.model_fields, *Limits.model_fields)}
        used |= {"downtime_s": plan.downtime_s, "schedule_s": plan.schedule_s}
        used["interval_s"] = (plan.interval_s, *(each.interval_s for each in plan.candidates))
        rate = dict(plan.mtbf) if plan.mtbf else {}
        limit = dict(plan.time_limit) if plan.time_limit else {}
        for values in (used, rate, limit, *map(dict, plan.inputs.restore_tiers)):
            require_plausible(values, path)
        return plan


class Replayed(Candidate):
    """With `schedule_s`, `interval_s` is the schedule's mean interval in this replay."""

    schedule_s: tuple[float, ...] | None = None
    total_loss_low: float | None
    total_loss_high: float | None
    excess_low: float | None
    """With `excess_high`, the 95% range of this loss less the lowest feasible one."""
    excess_high: float | None


class ReplayInputs(LogInputs, Costs, Limits):
    candidates_s: tuple[float, ...] = ()
    plan: str | None = None


class Replay(Document):
    kind: Literal["replay"] = "replay"
    inputs: ReplayInputs
    attempts: int
    interruptions: int
    downtime_s: float
    candidates: tuple[Replayed, ...]
    planned_interval_s: float | None
    planned_loss: float | None
    rows: Rows
