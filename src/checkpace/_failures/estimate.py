"""Fit logs: whole, by segment, and under each reading."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from checkpace._core.documents.fit import CauseFit, Drift, Estimate, Fit, FitSegment, Mtbf, Reading
from checkpace._core.documents.logs import LogInputs
from checkpace._core.endings import AttemptEnd
from checkpace._core.vocabulary import CAUSES, Cause, Progress, SizeUnit
from checkpace._failures import checks, readings
from checkpace._failures.calendar import FEWEST_INCIDENTS
from checkpace._failures.cause import fit_cause
from checkpace._failures.downtime import downtimes, with_gaps
from checkpace._failures.events import interrupted
from checkpace._failures.pattern_findings import pattern_findings
from checkpace._failures.rates import job_mtbf
from checkpace._failures.size import JobExposure
from checkpace._failures.subject import Subject
from checkpace._schedulers.history import History
from checkpace._schedulers.read import read_history
from checkpace._tables import columns

_WORTH_THREADS = 200_000
_MOST_TO_POOL = 300
_WORTH_A_DRIFT = 1.25
_CLEAR_DRIFT = 2.0
_WORTH_A_READING = 1.05
"""Two readings count as one unless their mean times differ by this factor."""

_CauseFits = Mapping[Cause, tuple[CauseFit, JobExposure | None]]


@dataclass(frozen=True)
class Fitted:
    """Some attempts as one reading takes them, with their fit."""

    subject: Subject
    estimate: Estimate
    reading: Reading | None = None


@dataclass(frozen=True)
class Part:
    """The whole log, or one segment of it."""

    estimate: Estimate
    """Under the usual reading."""
    readings: Sequence[Fitted]
    """At least one. The first has the shortest mean time."""


def read_subject(inputs: LogInputs, progress: Progress | None) -> Subject:
    history = read_history(inputs, progress)
    return Subject(replace(history, attempts=with_gaps(history.attempts)), inputs)


def fit_logs(inputs: LogInputs, progress: Progress | None) -> Fit:
    subject = read_subject(inputs, progress)
    history, whole = subject.history, fit_whole(subject).estimate
    # Its sorted copies of a large table would otherwise stay beside the segments.
    del subject
    segments = [segment for segment, _ in fit_segments(history, inputs, whole)]
    return as_document(history, inputs, whole, segments)


def fit_whole(subject: Subject) -> Part:
    subject.require_job_size()
    return _fit(subject, in_full=True)


def fit_segments(
    history: History, inputs: LogInputs, whole: Estimate
) -> Iterator[tuple[FitSegment, Part]]:
    # A segment of small jobs runs on the same nodes as the rest.
    shared = inputs.model_copy(
        update={"gpus_per_node": inputs.gpus_per_node or whole.gpus_per_node}
    )
    unit = _unit_of_by(history, inputs)
    for labels, attempts in history.segments(inputs.by):
        size = _own_size(attempts, unit) if unit else {}
        subject = Subject(replace(history, attempts=attempts), shared.model_copy(update=size))
        part = _fit(subject, in_full=False)
        yield FitSegment._extending(part.estimate, labels=labels, **size), part


def as_document(
    history: History, inputs: LogInputs, whole: Estimate, segments: Sequence[FitSegment]
) -> Fit:
    return Fit._extending(
        whole,
        findings=whole.findings + history.findings,
        inputs=inputs,
        rows=history.rows,
        segments=tuple(segments),
    )


def _unit_of_by(history: History, inputs: LogInputs) -> SizeUnit | None:
    """Give the unit of the size column that `--by` names, if it names one."""
    if history.fleet:
        return None
    fields = set()
    for name in map(columns.key, inputs.by):
        fields.add(name)
        for source in history.rows.sources:
            fields |= {f for f, column in source.columns.items() if columns.key(column) == name}
    own = inputs.job[1] if inputs.job else "gpus"
    if own in fields or fields & {"tres", "gres"}:
        return own
    if "gpus" in fields:
        return "gpus"
    return "nodes" if "nodes" in fields else None


def _own_size(attempts: pl.DataFrame, unit: SizeUnit) -> dict[str, int | None]:
    """Give a segment's size as inputs. Jobs with no GPU have none in GPUs, and get no rate."""
    usual = attempts[unit].median()
    size = max(round(usual), 1) if isinstance(usual, float) and usual else None
    return {"gpus": None, "nodes": None, unit: size}


def _fit(subject: Subject, *, in_full: bool) -> Part:
    fits = _fit_causes(subject, subject.inputs.causes, in_full=in_full)
    fits = _with_shared_drift(subject, fits, in_full=in_full)
    usual = _estimate(subject, fits)
    found = _readings(Fitted(subject, usual), fits)
    usual = usual.model_copy(update={"readings": tuple(f.reading for f in found if f.reading)})
    findings = list(checks.check(subject, usual, found[0].estimate))
    for cause, fit in usual.causes.items():
        findings += pattern_findings(cause, fit)
    update = {"findings": tuple(findings)}
    found = [replace(f, estimate=f.estimate.model_copy(update=update)) for f in found]
    return Part(usual.model_copy(update=update), found)


def _fit_causes(subject: Subject, causes: Sequence[Cause], *, in_full: bool) -> _CauseFits:
    fit_one = partial(fit_cause, subject, in_full=in_full)
    if len(subject.attempts) <= _WORTH_THREADS:
        return {cause: fit_one(cause) for cause in causes}
    with ThreadPoolExecutor(2) as workers:
        return dict(zip(causes, workers.map(fit_one, causes), strict=True))


def _with_shared_drift(subject: Subject, fits: _CauseFits, *, in_full: bool) -> _CauseFits:
    """Test all interruptions together for a drift, which each cause may have too few to show."""
    seen = {cause: fit for cause, (fit, _) in fits.items() if fit.events}
    steady = [cause for cause, fit in seen.items() if not _drift_of(fit)]
    incidents = sum(fit.incidents for fit in seen.values())
    if len(seen) < 2 or not steady or not FEWEST_INCIDENTS <= incidents <= _MOST_TO_POOL:
        return fits
    if subject.attempts["start"].null_count() == len(subject.attempts):
        return fits
    hit = np.any([interrupted(subject.attempts, c, subject.burn_in_s) for c in seen], axis=0)
    ended = np.where(hit, AttemptEnd.PREEMPTION, AttemptEnd.CENSORED).astype(np.uint8)
    attempts = subject.attempts.with_columns(ended=pl.Series(ended))
    pooled = Subject(replace(subject.history, attempts=attempts), subject.inputs)
    shared = _drift_of(fit_cause(pooled, "preemption", in_full=False)[0])
    if shared is None:
        return fits
    least = _WORTH_A_DRIFT if len(steady) == len(seen) else _CLEAR_DRIFT
    refitted = dict(fits)
    for cause in steady:
        fit, exposure = fit_cause(subject, cause, in_full=in_full, drift=shared)
        if own := _drift_of(fit):
            moved = own.ratio if shared.ratio > 1 else 1 / own.ratio
            if moved > least:
                refitted[cause] = fit, exposure
    return refitted


def _drift_of(fit: CauseFit) -> Drift | None:
    return fit.calendar.drift if fit.calendar else None


def _estimate(subject: Subject, fits: _CauseFits) -> Estimate:
    exposures = {cause: exposure for cause, (_, exposure) in fits.items() if exposure}
    mtbf = job_mtbf(list(exposures.values()))
    if mtbf and not mtbf.mtbf_s and (others := [c for c in CAUSES if c not in fits]):
        # The causes that --causes left out may say more than this bound does.
        more = _fit_causes(subject, others, in_full=False).values()
        every = [*exposures.values(), *(exposure for _, exposure in more if exposure)]
        mtbf = _no_shorter(mtbf, job_mtbf(every))
    without_crashes = None
    if "crash" in exposures:
        rest = [exposure for cause, exposure in exposures.items() if cause != "crash"]
        without_crashes = _no_shorter(job_mtbf(rest), mtbf)
    gaps = downtimes(subject.attempts)
    return Estimate(
        attempts=len(subject.attempts),
        causes={cause: fit for cause, (fit, _) in fits.items()},
        mtbf=mtbf,
        mtbf_without_crashes=without_crashes,
        downtime_s=float(gaps.mean()) if len(gaps) else None,
        downtime_median_s=float(np.median(gaps)) if len(gaps) else None,
        downtime_gaps=len(gaps),
        gpus_per_node=subject.gpus_per_node,
    )


def _no_shorter(some: Mtbf | None, every: Mtbf | None) -> Mtbf | None:
    """Keep the mean time for some causes from falling below the mean time for all of them."""
    if not (some and some.low_s and every and every.low_s):
        return some
    if not (some.mtbf_s and some.high_s):
        # With no events the bound is all that a plan has to go by.
        return Mtbf(mtbf_s=None, low_s=max(some.low_s, every.planning_s))
    low_s, high_s = max(some.low_s, every.low_s), max(some.high_s, every.high_s or 0)
    return Mtbf(mtbf_s=some.mtbf_s, low_s=low_s, high_s=high_s)


def _readings(usual: Fitted, fits: _CauseFits) -> list[Fitted]:
    """Fit the readings that matter to the job's rate, from the most interruptions to the fewest."""
    if (mtbf := usual.estimate.mtbf) is None:
        return [usual]

    def refit(doubt: readings.Doubt | None) -> Fitted | None:
        if doubt is None or doubt.subject.unit not in doubt.subject.samples:
            return None
        changed = _fit_causes(doubt.subject, doubt.causes, in_full=False)
        refitted = _with_shared_drift(doubt.subject, {**fits, **changed}, in_full=False)
        return Fitted(doubt.subject, _estimate(doubt.subject, refitted))

    def ratio(other: Fitted) -> float:
        return other.estimate.mtbf.planning_s / mtbf.planning_s if other.estimate.mtbf else 1.0

    more, fewer = readings.unclear_ends(usual.subject), readings.without_crash_source(usual.subject)
    worse, better = refit(more), refit(fewer)
    if not (worse and ratio(worse) < 1 / _WORTH_A_READING):
        more = None
    if not (better and ratio(better) > _WORTH_A_READING):
        fewer = None
    if not (more or fewer):
        return [usual]
    # Each reading is named by its side of every doubt, so that its flags settle them all.
    usual_ends = (more.usual_assumes, more.usual_flags) if more else None
    usual_crashes = (fewer.usual_assumes, fewer.usual_flags) if fewer else None
    found = [_named(usual, usual_ends, usual_crashes)]
    if more and worse:
        found.insert(0, _named(worse, (more.assumes, more.flags), usual_crashes))
    if fewer and better:
        found.append(_named(better, usual_ends, (fewer.assumes, fewer.flags)))
    return found


def _named(fitted: Fitted, *sides: tuple[str, str] | None) -> Fitted:
    assert fitted.estimate.mtbf
    words, flags = zip(*filter(None, sides), strict=True)
    reading = Reading(
        assumes=" and ".join(words),
        flags=" ".join(flags),
        events=fitted.estimate.events,
        mtbf=fitted.estimate.mtbf,
    )
    return replace(fitted, reading=reading)
