"""From a log's fit and its attempts to what the job faces."""

from dataclasses import dataclass, replace

import numpy as np

from checkpace._core import intervals
from checkpace._core.documents.fit import CauseFit, Estimate, Mtbf
from checkpace._core.documents.plan import PlanInputs, TimeLimit
from checkpace._core.findings import Finding
from checkpace._core.vocabulary import Model
from checkpace._core.wording import counted, format_duration
from checkpace._failures.estimate import Fitted
from checkpace._failures.lives import Lives, lives_like
from checkpace._failures.rates import rate
from checkpace._failures.subject import Subject
from checkpace._planning import lived
from checkpace._planning.outlook import Outlook
from checkpace._planning.survival import Floats, Survival

_LEAST_HAZARD = 0.05
"""As a share of the mean rate. A log has too few old attempts to show that any age is safer."""
_ENOUGH_INTERVALS = 10
"""Attempts that ran for less than this many intervals in all say little about a long job."""
_ENOUGH_ATTEMPTS = 30
_MAIN_CAUSE = 1 / 3


def outlook_of(fitted: Fitted, inputs: PlanInputs, downtime_s: float | None) -> Outlook:
    """`downtime_s` stands in where these attempts show none."""
    estimate = fitted.estimate
    assert estimate.mtbf
    subject = _at_present(fitted.subject, estimate)
    similar = lives_like(subject, subject.inputs.job)
    own = _Own.find(subject, estimate, similar)
    mtbf, findings = own.mtbf(estimate.mtbf) if own else (estimate.mtbf, [])

    name, interrupted = _by_age(estimate, mtbf, own, inputs.model)
    if inputs.model == "empirical" and name != "empirical":
        findings.append(
            Finding(
                code="empirical_unavailable",
                message="There are too few incidents to fit a hazard by age, so the exact model "
                "was used in place of the empirical one. Export a longer period.",
            )
        )
    enough_s = intervals.young(inputs.save_s, mtbf.planning_s) + inputs.restore_s
    enough_s *= _ENOUGH_INTERVALS
    replays = _telling(similar, enough_s)
    guide = replays[-1] if replays else None
    if name == "empirical" and guide is None:
        guide = next(iter(_telling(lives_like(subject, None), enough_s)), None)
    downtime_s = downtime_s if estimate.downtime_s is None else estimate.downtime_s
    if downtime_s is None and similar:
        # Where every relaunch gets a new id, only those after the limit show the queue.
        downtime_s = similar.wait_s
    limit = _time_limit(inputs, similar, downtime_s)
    survival, limit = _with_ends(interrupted, guide if name == "empirical" else None, limit)
    if inputs.time_limit_s:
        replays = [lives.cut_at(inputs.time_limit_s) for lives in replays]
    outlook = Outlook(
        name, mtbf, survival, limit, estimate, downtime_s, fitted.reading, replays, None, findings
    )
    return replace(outlook, without_crashes=_without_crashes(outlook, estimate))


def _at_present(subject: Subject, estimate: Estimate) -> Subject:
    """Leave out the attempts from before a drift in a cause that matters to the job."""
    assert estimate.mtbf
    drifted: dict[float, list[CauseFit]] = {}
    for cause in estimate.causes.values():
        if cause.calendar and cause.calendar.drift:
            drifted.setdefault(cause.calendar.drift.from_s, []).append(cause)
    dates = []
    for date_s, causes in drifted.items():
        share_of_events = sum(cause.events for cause in causes) / estimate.events
        share_of_rate = sum(map(_rate, causes)) * estimate.mtbf.planning_s
        if max(share_of_events, share_of_rate) >= _MAIN_CAUSE:
            dates.append(date_s)
    return subject.since(max(dates)) if dates else subject


def _rate(cause: CauseFit) -> float:
    return 1 / cause.mtbf.mtbf_s if cause.mtbf and cause.mtbf.mtbf_s else 0.0


def _telling(similar: Lives | None, enough_s: float) -> list[Lives]:
    """Give the attempts near the job's size, and then those of its size, where they are enough."""
    if similar is None or similar.length_s.sum() < enough_s:
        return []
    same = similar.same_size
    are_enough = len(same) >= _ENOUGH_ATTEMPTS or same.interrupted.sum() >= lived.FEWEST_EVENTS
    if are_enough and len(same) < len(similar) and same.length_s.sum() >= enough_s:
        return [similar, same]
    return [similar]


@dataclass(frozen=True)
class _Own:
    """Attempts that are like the job, and have enough interruptions to check the fit with."""

    lives: Lives
    weights: Floats
    """Each one's hazard over the job's."""
    dispersion: float
    """How many interruptions one incident causes."""
    widening: float
    ratio: float
    """Their rate over the fitted one, or 1 where chance explains the difference."""

    @classmethod
    def find(cls, subject: Subject, estimate: Estimate, similar: Lives | None) -> "_Own | None":
        causes = [cause for cause in estimate.causes.values() if _rate(cause)]
        if similar is None or subject.fleet or not causes:
            return None
        same = similar.same_size
        lives = same if same.interrupted.sum() >= lived.FEWEST_EVENTS else similar
        if (events := int(lives.interrupted.sum())) < lived.FEWEST_EVENTS:
            return None
        rates = [_rate(cause) for cause in causes]
        exponent = np.average([cause.size_exponent for cause in causes], weights=rates)
        widening = float(np.average([cause.widening for cause in causes], weights=rates))
        # Beyond the log's largest size the rate grows in proportion, as it does in the fit.
        assert subject.inputs.job
        seen = min(float(subject.samples[subject.unit].sizes[-1]) / subject.inputs.job[0], 1.0)
        weights = (lives.size_ratio / seen) ** exponent * seen
        expected = 0.0
        for cause, cause_rate in zip(causes, rates, strict=True):
            from_s = np.maximum(lives.entry_s, cause.age.from_s if cause.age else 0)
            expected += cause_rate * float(np.maximum(lives.exit_s - from_s, 0) @ weights)
        ratio = lived.rate_ratio(events, expected, widening)
        return cls(lives, weights, estimate.events / estimate.incidents, widening, ratio)

    def mtbf(self, fitted: Mtbf) -> tuple[Mtbf, list[Finding]]:
        """Give the job's mean time, which is these attempts' own where the fit misses it."""
        if self.ratio == 1:
            return fitted, []
        events, mtbf_s = int(self.lives.interrupted.sum()), fitted.planning_s / self.ratio
        own = rate(events, events * mtbf_s, self.widening)
        finding = Finding(
            code="like_sized_differ",
            message=f"The {counted(len(self.lives), 'attempt')} nearest to the job's size were "
            f"interrupted about every {format_duration(mtbf_s)}, where the trend over all sizes "
            f"gives {format_duration(fitted.planning_s)}. The plan goes by those attempts. To "
            "choose others: --where",
        )
        return Mtbf(mtbf_s=mtbf_s, low_s=own.low_s, high_s=own.high_s), [finding]


def _by_age(
    estimate: Estimate, mtbf: Mtbf, own: _Own | None, asked: Model | None
) -> tuple[Model, Survival]:
    """Choose the model, and give the hazard of an interruption at each age."""
    constant = Survival.constant(mtbf.planning_s)
    if asked and asked != "empirical":
        return asked, constant
    causes = list(estimate.causes.values())
    ages = [cause.age for cause in causes if cause.age]
    tested = any(age.best != "constant" for age in ages)
    forced = asked == "empirical" and any(age.piecewise for age in ages)
    fitted = Survival.of_causes(causes, force=forced and not tested, with_burn_in=False)
    if fitted is None:
        return "exact", constant
    shaped = lived.corrected(fitted, own.lives, own.weights, own.dispersion) if own else None
    if not (tested or forced or shaped):
        return "exact", constant
    if own and not shaped:
        longest_s = own.lives.exit_s.max(keepdims=True)
        due = float(lived.expected_before(fitted, own.lives, longest_s, own.weights)[0])
        fitted = fitted.scaled(lived.rate_ratio(own.lives.interrupted.sum(), due, own.dispersion))
    fitted = shaped or fitted
    hazards = np.maximum(fitted.hazards, _LEAST_HAZARD / mtbf.planning_s)
    if (crash := estimate.causes.get("crash")) and crash.age:
        # The log cannot show the crashes of a sound job within the burn-in, but it has them.
        hazards = hazards + np.where(fitted.edges < crash.age.from_s, _rate(crash), 0)
    return "empirical", Survival(fitted.edges, hazards)


def _time_limit(
    inputs: PlanInputs, similar: Lives | None, downtime_s: float | None
) -> TimeLimit | None:
    limit_s = inputs.time_limit_s or (similar.limit_s if similar else None)
    if not limit_s:
        return None
    wait_s = similar.wait_s if similar and similar.wait_s is not None else downtime_s
    return TimeLimit(limit_s=limit_s, from_log=not inputs.time_limit_s, wait_s=wait_s or 0.0)


def _with_ends(
    interrupted: Survival, guide: Lives | None, limit: TimeLimit | None
) -> tuple[Survival, TimeLimit | None]:
    """Add the planned ends: as the `guide` attempts had them, or at a typed time limit."""
    if guide is None:
        return interrupted.until(limit.limit_s) if limit else interrupted, limit
    if limit and not limit.from_log:
        # The log says nothing of later ages, so a longer limit gives them no weight either.
        until_s = min(limit.limit_s, float(guide.exit_s.max()))
        share = until_s / limit.limit_s
        return interrupted.until(until_s), limit.model_copy(update={"share": share})
    if limit:
        planned = ~guide.interrupted & ~guide.running
        share = float(guide.at_limit.sum() / max(planned.sum(), 1))
        limit = limit.model_copy(update={"share": share})
    return lived.with_planned_ends(interrupted, guide), limit


def _without_crashes(outlook: Outlook, estimate: Estimate) -> Outlook | None:
    mtbf = estimate.mtbf_without_crashes
    if not (mtbf and estimate.mtbf and estimate.causes["crash"].events):
        return None
    mtbf_s = max(mtbf.planning_s, outlook.mtbf.planning_s)
    others = [fit for cause, fit in estimate.causes.items() if cause != "crash"]
    by_age = Survival.of_causes(others, force=False) if outlook.name == "empirical" else None
    rest = by_age or Survival.constant(mtbf_s)
    edges = np.unique(np.r_[outlook.survival.edges, rest.edges])
    survival = outlook.survival.with_hazards(edges, rest.hazard(edges))
    return replace(outlook, mtbf=Mtbf(mtbf_s=mtbf_s), survival=survival)
