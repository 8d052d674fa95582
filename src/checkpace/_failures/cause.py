"""The whole fit of one cause."""

from dataclasses import dataclass, replace

import numpy as np

from checkpace._core.documents.fit import (
    AgeFit,
    BadNode,
    CalendarFit,
    CauseFit,
    Drift,
    Period,
    Rate,
)
from checkpace._core.vocabulary import Cause, SizeUnit
from checkpace._failures import age, calendar, size
from checkpace._failures.bad_nodes import find_bad_nodes
from checkpace._failures.events import Events, find_events
from checkpace._failures.expected import Expected
from checkpace._failures.fleet_jobs import as_jobs
from checkpace._failures.periods import fit_periods
from checkpace._failures.pieces import Pieces, fit_pieces
from checkpace._failures.rates import job_mtbf, rate
from checkpace._failures.sample import Sample
from checkpace._failures.subject import Subject

_MOST_DRIFTS = 3


@dataclass(frozen=True)
class _Patterns:
    age: AgeFit | None = None
    calendar: CalendarFit | None = None
    bad_nodes: tuple[BadNode, ...] = ()
    periods: tuple[Period, ...] = ()
    widening: float = 1.0
    """For the whole log's rates, beyond what the incidents account for."""
    burst_widening: float = 1.0
    """The same for bursts alone, which the job's rate always allows for."""


@dataclass(frozen=True)
class _Stretch:
    """The attempts and events that a job's rate is taken from."""

    sample: Sample
    events: Events
    patterns: _Patterns

    @property
    def widening(self) -> float:
        return self.events.dispersion * max(self.patterns.widening, self.patterns.burst_widening)


def fit_cause(
    subject: Subject, cause: Cause, *, in_full: bool, drift: Drift | None = None
) -> tuple[CauseFit, size.JobExposure | None]:
    events = find_events(subject.attempts, cause, subject.burn_in_s)
    proportional = cause == "hardware" or subject.fleet is not None
    exponent = size.PROPORTIONAL if proportional else size.UNKNOWN
    patterns, exposure, unit, widening = _Patterns(), None, subject.unit, events.dispersion
    if basis := subject.basis(cause, events):
        sample, job = basis
        unit, sized = sample.unit, events.within(sample)
        counts, time = sample.count(sized.rows), sample.total_past(sized.from_age_s)
        if not proportional:
            exponent = size.fit_exponent(sample.sizes, counts, time, sized.dispersion)
        if len(sized) and time.any():
            patterns = _patterns(subject, cause, sample, sized, exponent, job, in_full)
        if not proportional and patterns.widening > 1:
            exponent = size.fit_exponent(
                sample.sizes, counts, time, sized.dispersion * patterns.widening
            )
        if drift:
            steady = CalendarFit(
                dispersion=sized.dispersion,
                bursts=False,
                drift=None,
                time_of_day=None,
                maintenance=None,
            )
            by_date = (patterns.calendar or steady).model_copy(update={"drift": drift})
            patterns = replace(patterns, calendar=by_date)
        whole = _Stretch(sample, sized, patterns)
        present, patterns = _present(subject, cause, whole, exponent, job, in_full)
        widening = present.widening
        if job:
            # Sizes that ran only before a drift still show how the rate grows with size.
            time = np.zeros(len(sample.sizes))
            known = sample.sizes.searchsorted(present.sample.sizes)
            time[known] = present.sample.total_past(sized.from_age_s)
            exposure = size.job_exposure(
                sample.sizes, time, job, exponent, len(present.events), widening
            )

    def per(unit: SizeUnit) -> Rate | None:
        if (sample := subject.samples.get(unit)) is None:
            return None
        sized = events.within(sample)
        exposure_s = float(sample.sizes @ sample.total_past(sized.from_age_s))
        return rate(len(sized), exposure_s, sized.dispersion * patterns.widening)

    fit = CauseFit(
        events=len(events),
        incidents=events.incidents,
        largest_incident=int(events.incident_sizes.max(initial=0)),
        widening=widening,
        size_unit=unit,
        size_exponent=exponent.value,
        size_exponent_low=exponent.low,
        size_exponent_high=exponent.high,
        per_gpu=per("gpus"),
        per_node=per("nodes"),
        mtbf=job_mtbf([exposure]) if exposure else None,
        age=patterns.age,
        calendar=patterns.calendar,
        bad_nodes=patterns.bad_nodes,
        periods=patterns.periods,
    )
    return fit, exposure


def _present(
    subject: Subject,
    cause: Cause,
    whole: _Stretch,
    exponent: size.Exponent,
    job: float | None,
    in_full: bool,
) -> tuple[_Stretch, _Patterns]:
    """Find the stretch since the rate last changed, and the patterns to report with it.

    The hazard by age is fitted again there, as a mixture of two rates looks like a falling one.
    """
    present, since_s = whole, None
    for _ in range(_MOST_DRIFTS):
        if not (present.patterns.calendar and (drift := present.patterns.calendar.drift)):
            break
        since = subject.since(drift.from_s)
        sample = since.sample_like(whole.sample)
        events = find_events(since.attempts, cause, since.burn_in_s).within(sample)
        if not sample.total_past(events.from_age_s).any():
            break
        found = _Patterns()
        if len(events):
            found = _patterns(since, cause, sample, events, exponent, job, in_full)
        # A short stretch may be too short to show the bursts that the whole log has.
        bursts = max(found.burst_widening, present.patterns.burst_widening)
        present = _Stretch(sample, events, replace(found, burst_widening=bursts))
        since_s = drift.from_s
    by_date = whole.patterns.calendar
    if not (by_date and by_date.drift):
        return whole, whole.patterns
    drift = None
    if since_s is not None:
        ratio = _rate_ratio(whole, present, exponent)
        drift = by_date.drift.model_copy(update={"from_s": since_s, "ratio": ratio})
    by_date = by_date.model_copy(update={"drift": drift})
    return present, replace(whole.patterns, age=present.patterns.age, calendar=by_date)


def _rate_ratio(whole: _Stretch, present: _Stretch, exponent: size.Exponent) -> float:
    """Give the present rate over the earlier one. A stretch with no event counts half of one."""
    in_all, since = (
        float(part.sample.sizes**exponent.value @ part.sample.total_past(part.events.from_age_s))
        for part in (whole, present)
    )
    earlier_events = max(len(whole.events) - len(present.events), 0.5)
    return max(len(present.events), 0.5) / since * max(in_all - since, 0) / earlier_events


def _patterns(
    subject: Subject,
    cause: Cause,
    sample: Sample,
    events: Events,
    exponent: size.Exponent,
    job: float | None,
    in_full: bool,
) -> _Patterns:
    by_age: AgeFit | None
    pieces: Pieces | None = None
    if subject.fleet:
        # A node's age is not a job's, so the test runs on the jobs that the fleet could hold.
        nodes = int(job or subject.fleet.nodes)
        jobs = Sample(as_jobs(subject.attempts, subject.fleet, nodes), "nodes")
        hits = find_events(jobs.attempts, cause, 0.0)
        by_age = age.fit_age(jobs, hits, exponent, nodes, in_full=in_full)[0] if len(hits) else None
    else:
        usual = float(sample.sizes[sample.total_past(0).argmax()])
        by_age, pieces = age.fit_age(sample, events, exponent, job or usual, in_full=in_full)

    if not in_full and not pieces and events.incidents < calendar.FEWEST_INCIDENTS:
        return _Patterns(by_age)
    steady = Expected(sample, fit_pieces(sample, events, exponent.value, np.empty(0)))
    expected = Expected(sample, pieces) if pieces else steady
    found = calendar.fit_calendar(expected, subject.start, events)
    by_date, widening, burst_widening = found or (None, 1.0, 1.0)
    if pieces:
        if cause == "preemption":
            # Batches of spot machines meet their early risk and their cap together, so their
            # bursts say little about the rate for one machine, and widen only the job's.
            widening = 1.0
        widening *= max(_spread_of_lives(steady, events), 1.0)
    bad_nodes = find_bad_nodes(expected, events) if cause == "hardware" and in_full else ()
    periods = fit_periods(expected, subject.start, events) if in_full else ()
    return _Patterns(by_age, by_date, bad_nodes, periods, widening, burst_widening)


def _spread_of_lives(steady: Expected, events: Events) -> float:
    """The sandwich variance of d/E over a Poisson's: lives that vary more tell less."""
    residual = steady.by_attempt()
    residual[events.rows] -= 1
    return float(residual @ residual) / len(events)
