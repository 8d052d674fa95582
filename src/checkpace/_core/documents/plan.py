"""The documents of `checkpace plan` and `checkpace replay`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal, Self

from checkpace._core import units, values
from checkpace._core.documents.base import Document, Record, require_plausible
from checkpace._core.documents.fit import Fit, Mtbf, Reading
from checkpace._core.documents.logs import LogInputs, Rows
from checkpace._core.documents.shared_options import GRACE, PROGRESS, SAVED
from checkpace._core.errors import InputError, quote
from checkpace._core.findings import Finding
from checkpace._core.options import Group, Option
from checkpace._core.values import Pairs, ValueType
from checkpace._core.vocabulary import MODELS, Model
from checkpace._core.wording import format_exact_duration, listing

ScenarioName = Literal["low", "high", "half", "double", "without_crashes"]
_MOST_CANDIDATES = 1000


class RestoreTier(Record):
    """Gives a restore time for checkpoints up to an age, or for a share of all restores."""

    restore_s: float
    up_to_age_s: float | None = None
    share: float | None = None


def _read_restore_tiers(given: Pairs, flag: str) -> tuple[RestoreTier, ...]:
    tiers = []
    for when, time in values.read_pairs(given, flag, "AGE=TIME or SHARE%=TIME, like 30m=20s"):
        restore_s = units.duration(time, flag, zero=True)
        if when.endswith("%"):
            tiers.append(RestoreTier(restore_s=restore_s, share=units.share(when, flag)))
        else:
            tiers.append(RestoreTier(restore_s=restore_s, up_to_age_s=units.duration(when, flag)))
    if sum(tier.share or 0 for tier in tiers) > 1 + 1e-9:
        raise InputError(f"The shares of {flag} add up to more than 100%. Lower them.")
    return tuple(tiers)


def _write_restore_tiers(tiers: Sequence[RestoreTier]) -> list[str]:
    texts = []
    for tier in tiers:
        if tier.up_to_age_s:
            when = values.write_duration(tier.up_to_age_s)
        else:
            when = f"{values.write_percent(tier.share or 0)}%"
        texts.append(f"{when}={values.write_duration(tier.restore_s)}")
    return texts


def _read_candidates(given: str | Sequence[units.Duration], flag: str) -> tuple[float, ...]:
    intervals = values.read_list(given)
    if not 0 < len(intervals) <= _MOST_CANDIDATES:
        raise InputError(f"{flag} takes 1 to {_MOST_CANDIDATES:,} intervals, like 2h,4h.")
    return tuple(sorted({units.duration(interval, flag) for interval in intervals}))


def _write_candidates(intervals_s: Sequence[float]) -> list[str]:
    return [",".join(map(values.write_duration, intervals_s))] if intervals_s else []


def _read_load_risk(given: str | float, flag: str) -> float:
    risk = units.share(given, flag)
    if risk > 0.5:
        raise InputError(f"{flag} {quote(given)} is over the limit of 50%. Write 1% as 1% or 0.01.")
    return risk


def _show_points(share: float) -> str:
    return "1 point" if share == 0.01 else f"{100 * share:g} points"


_RESTORE_TIERS = ValueType(
    "WHEN=TIME",
    accepts=Pairs,
    read=_read_restore_tiers,
    write=_write_restore_tiers,
    show=lambda tiers: listing(_write_restore_tiers(tiers)),
    repeatable=True,
)
_INTERVALS = ValueType(
    "LIST",
    accepts=str | Sequence[units.Duration],
    read=_read_candidates,
    write=_write_candidates,
    show=lambda intervals_s: listing(map(format_exact_duration, intervals_s), 50),
    repeatable=True,
)
_POINTS = ValueType(
    "POINTS",
    accepts=str | float,
    read=lambda given, flag: values.read_percent(given, flag, most=50) / 100,
    write=lambda share: [values.write_percent(share)],
    show=_show_points,
)
_LOAD_RISK = replace(values.SHARE, read=_read_load_risk)
_RATIO = values.number("RATIO", least=1, most=1000)
_PRICE = values.number("PRICE")
_CANDIDATES = Option(
    "--candidates", _INTERVALS, Group.CHOICE, "The intervals to compare, like 2h,4h."
)


class MeasuredCosts(Record):
    """Says where `--costs` found the inputs that are named in `used`."""

    file: str
    source: str
    runs: int
    """It is 0 for a claim that does not say."""
    bytes: int | None
    scale: float
    """The factor by which the measured times were scaled to `--size`."""
    used: tuple[str, ...]
    save_low_s: float | None
    save_high_s: float | None
    """With `save_low_s`, it bounds the scaled save cost. That is the range of a benchmark's runs,
    or the 95% interval of the median of a training run's saves."""
    saves: int | None = None
    """How many of a training run's saves were timed."""


class Costs(Record):
    """Says what a save and an interruption cost the job."""

    save_s: Annotated[
        float,
        Option(
            "--save",
            values.DURATION,
            Group.COSTS,
            "A save's whole cost, not only the time blocked: add the slowdown of the steps while "
            "it is written. An asynchronous save also needs --lag.",
        ),
    ]
    lag_s: Annotated[
        float,
        Option(
            "--lag",
            values.DURATION_OR_ZERO,
            Group.COSTS,
            "From training's resumption until the save is durable.",
        ),
    ] = 0.0
    restore_s: Annotated[
        float,
        Option(
            "--restore",
            values.DURATION_OR_ZERO,
            Group.COSTS,
            "From launch until training advances again.",
        ),
    ] = 0.0
    downtime_s: Annotated[
        float | None,
        Option(
            "--downtime",
            values.DURATION_OR_ZERO,
            Group.COSTS,
            "From an interruption to the next launch. Default: the log's.",
        ),
    ] = None
    notice_share: Annotated[
        float,
        Option(
            "--notice-share",
            values.SHARE,
            Group.RISKS,
            "Interruptions that end in a durable save, like 80%.",
        ),
    ] = 0.0
    grace_s: Annotated[float | None, GRACE] = None
    restore_tiers: Annotated[
        tuple[RestoreTier, ...],
        Option(
            "--restore-tier",
            _RESTORE_TIERS,
            Group.RISKS,
            "Another restore time, for checkpoints up to an age (30m=20s) or for a share of "
            "restores (80%=20s).",
        ),
    ] = ()
    load_risk: Annotated[
        float,
        Option(
            "--load-risk",
            _LOAD_RISK,
            Group.RISKS,
            "The chance that a checkpoint does not load, like 1%.",
        ),
    ] = 0.0
    costs: MeasuredCosts | None = None


class Limits(Record):
    """Says what a checkpoint takes in storage, and what bounds the interval."""

    size_bytes: Annotated[
        float | None, Option("--size", values.SIZE, Group.LIMITS, "One checkpoint, like 800GB.")
    ] = None
    keep: Annotated[
        int | None, Option("--keep", values.COUNT, Group.LIMITS, "How many checkpoints are kept.")
    ] = None
    retain_s: Annotated[
        float | None,
        Option(
            "--retain", values.DURATION, Group.LIMITS, "How long checkpoints are kept, like 7d."
        ),
    ] = None
    replication: Annotated[
        float,
        Option("--replication", _RATIO.named("N"), Group.LIMITS, "Copies that the storage holds."),
    ] = 1.0
    compression: Annotated[
        float, Option("--compression", _RATIO, Group.LIMITS, "Bytes before it over bytes after.")
    ] = 1.0
    deduplication: Annotated[
        float, Option("--deduplication", _RATIO, Group.LIMITS, "Bytes before it over bytes after.")
    ] = 1.0
    bandwidth_bytes_per_s: Annotated[
        float | None,
        Option(
            "--bandwidth",
            values.BYTE_RATE,
            Group.LIMITS,
            "Limit on sustained writing, like 500MB/s.",
        ),
    ] = None
    capacity_bytes: Annotated[
        float | None, Option("--capacity", values.SIZE, Group.LIMITS, "Limit on bytes held.")
    ] = None
    rpo_s: Annotated[
        float | None,
        Option(
            "--rpo", values.DURATION, Group.LIMITS, "Limit on work at risk: interval + save + lag."
        ),
    ] = None
    step_time_s: Annotated[
        float | None,
        Option(
            "--step-time",
            values.DURATION,
            Group.COSTS,
            "One training step, to give intervals in steps.",
        ),
    ] = None


class CostSource(Record):
    """Names a file that measured the costs. A document stores `MeasuredCosts` in its place."""

    costs_file: Annotated[
        str | None,
        Option(
            "--costs",
            values.INPUT_FILE,
            Group.MEASURED,
            "Take the costs from what checkpace bench or drill saved, a run's ledger or log, or a "
            "claim. --size scales them by bytes.",
        ),
    ] = None
    engine: Annotated[
        str | None,
        Option(
            "--engine",
            values.text("NAME"),
            Group.MEASURED,
            "Which of its engines. Default: checkpace, or the only one.",
        ),
    ] = None
    storage: Annotated[
        str | None,
        Option(
            "--storage",
            values.PATH.named("LOCATION"),
            Group.MEASURED,
            "Which of its storages, if it has several.",
        ),
    ] = None
    progress: Annotated[str | None, PROGRESS.in_group(Group.MEASURED)] = None
    saved: Annotated[str | None, SAVED.in_group(Group.MEASURED)] = None


class PlanInputs(Limits, Costs, LogInputs):
    """Holds the options of a plan, with their defaults and any measured costs filled in."""

    mtbf_s: Annotated[
        float | None,
        Option(
            "--mtbf",
            values.DURATION,
            Group.RATE,
            "The job's mean time between interruptions, in place of a log.",
        ),
    ] = None
    gpu_mtbf_s: Annotated[
        float | None,
        Option(
            "--gpu-mtbf",
            values.DURATION,
            Group.RATE,
            "The same for one GPU; needs --gpus.",
            carries_over=False,
        ),
    ] = None
    current_s: Annotated[
        float | None,
        Option(
            "--current",
            values.DURATION,
            Group.CHOICE,
            "The interval that you use now.",
            carries_over=False,
        ),
    ] = None
    candidates_s: Annotated[tuple[float, ...], _CANDIDATES] = ()
    tolerance: Annotated[
        float,
        Option(
            "--tolerance",
            _POINTS,
            Group.CHOICE,
            "Percentage points of goodput to give up for a longer interval.",
        ),
    ] = 0.005
    model: Annotated[
        Model | None,
        Option(
            "--model",
            values.choice(MODELS),
            Group.CHOICE,
            "first-order, exact or empirical. Default: exact, or empirical if the log rejects a "
            "constant hazard.",
        ),
    ] = None
    fixed: Annotated[
        bool,
        Option(
            "--fixed", values.SWITCH, Group.CHOICE, "Give one fixed interval, never a schedule."
        ),
    ] = False
    time_limit_s: Annotated[
        float | None,
        Option(
            "--time-limit",
            values.DURATION,
            Group.CHOICE,
            "The job's time limit. Default: the one that the log shows.",
        ),
    ] = None
    gpu_price: Annotated[
        float | None,
        Option("--gpu-price", _PRICE, Group.PRICES, "For one GPU-hour.", carries_over=False),
    ] = None
    storage_price: Annotated[
        float | None,
        Option(
            "--storage-price",
            _PRICE,
            Group.PRICES,
            "For one GB held for a month.",
            carries_over=False,
        ),
    ] = None
    io_price: Annotated[
        float | None,
        Option("--io-price", _PRICE, Group.PRICES, "For one GB written.", carries_over=False),
    ] = None


class PlanOptions(CostSource, PlanInputs):
    """Declares every option of `checkpace plan`."""


class ReplayInputs(Limits, Costs, LogInputs):
    """Holds the options of a replay, with what it took over from a plan filled in."""

    by: tuple[str, ...] = ()
    """It is always empty, as a replay has no segments."""
    plan: Annotated[
        str | None,
        Option(
            "--plan",
            values.INPUT_FILE,
            Group.PLAN,
            "A saved plan. Its costs and job apply unless you give others.",
        ),
    ] = None
    candidates_s: Annotated[tuple[float, ...], _CANDIDATES] = ()


class ReplayOptions(CostSource, ReplayInputs):
    """Declares every option of `checkpace replay`."""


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
        return next((row for row in self.candidates if row.interval_s == interval_s), None)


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
    def _parse(cls, text: str, path: str | os.PathLike[str]) -> Self:
        """Parse a plan, and check the numbers that a job, a replay or a review computes with."""
        plan = super()._parse(text, path)
        keys = [*Costs.model_fields, *Limits.model_fields]
        numbers = {key: getattr(plan.inputs, key) for key in keys}
        numbers |= {"downtime_s": plan.downtime_s, "schedule_s": plan.schedule_s}
        numbers["interval_s"] = (plan.interval_s, *(row.interval_s for row in plan.candidates))
        require_plausible(numbers, path)
        for record in (plan.mtbf, plan.time_limit, *plan.inputs.restore_tiers):
            if record:
                require_plausible(dict(record), path)
        return plan


class Replayed(Candidate):
    """With `schedule_s`, `interval_s` is the schedule's mean interval in this replay."""

    schedule_s: tuple[float, ...] | None = None
    total_loss_low: float | None
    total_loss_high: float | None
    excess_low: float | None
    """With `excess_high`, the 95% range of this loss less the lowest feasible one."""
    excess_high: float | None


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
