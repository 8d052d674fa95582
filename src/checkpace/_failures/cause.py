"""The whole fit of one cause."""

from dataclasses import dataclass

import numpy as np

from checkpace._core.documents.fit import AgeFit, BadNode, CalendarFit, CauseFit, Period, Rate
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


@dataclass(frozen=True)
class _Patterns:
    age: AgeFit | None = None
    calendar: CalendarFit | None = None
    bad_nodes: tuple[BadNode, ...] = ()
    periods: tuple[Period, ...] = ()
    widening: float = 1.0
    """Beyond what the incidents account for."""


def fit_cause(
    subject: Subject, cause: Cause, *, in_full: bool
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
        widening = sized.dispersion * patterns.widening
        if not proportional and patterns.widening > 1:
            exponent = size.fit_exponent(sample.sizes, counts, time, widening)
        if job:
            exposure = size.job_exposure(sample.sizes, time, job, exponent, len(sized), widening)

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
    by_date, widening = calendar.fit_calendar(expected, subject.start, events) or (None, 1.0)
    if pieces:
        if cause == "preemption":
            # Batches of spot machines meet their early risk and their cap together. The age
            # model plans for that, and the finding on bursts gives the wider interval.
            widening = 1.0
        widening *= max(_spread_of_lives(steady, events), 1.0)
    bad_nodes = find_bad_nodes(expected, events) if cause == "hardware" and in_full else ()
    periods = fit_periods(expected, subject.start, events) if in_full else ()
    return _Patterns(by_age, by_date, bad_nodes, periods, widening)


def _spread_of_lives(steady: Expected, events: Events) -> float:
    """The sandwich variance of d/E over a Poisson's: lives that vary more tell less."""
    residual = steady.by_attempt()
    residual[events.rows] -= 1
    return float(residual @ residual) / len(events)
