"""Fit logs, whole and by segment."""

from dataclasses import replace

import numpy as np

from checkpace._core.documents.fit import Estimate, Fit, FitSegment
from checkpace._core.documents.logs import LogInputs
from checkpace._core.vocabulary import Progress
from checkpace._failures import checks
from checkpace._failures.cause import fit_cause
from checkpace._failures.downtime import with_gaps
from checkpace._failures.pattern_findings import pattern_findings
from checkpace._failures.rates import job_mtbf
from checkpace._failures.subject import Subject
from checkpace._history.read import read_history


def fit_logs(inputs: LogInputs, progress: Progress | None) -> Fit:
    history = read_history(inputs, progress)
    history = replace(history, attempts=with_gaps(history.attempts))
    subject = Subject(history.attempts, inputs, history.fleet)
    subject.require_job_size()
    whole = _estimate(subject, in_full=True)
    # A segment of small jobs runs on the same nodes as the rest.
    shared = inputs.model_copy(
        update={"gpus_per_node": inputs.gpus_per_node or whole.gpus_per_node}
    )
    del subject
    segments = tuple(
        FitSegment._extending(
            _estimate(Subject(part, shared, history.fleet), in_full=False), labels=labels
        )
        for labels, part in history.segments(inputs.by)
    )
    findings = whole.findings + history.findings
    return Fit._extending(
        whole,
        findings=findings,
        inputs=inputs,
        rows=history.rows,
        segments=segments,
    )


def _estimate(subject: Subject, *, in_full: bool) -> Estimate:
    fits = {cause: fit_cause(subject, cause, in_full=in_full) for cause in subject.inputs.causes}
    exposures = {cause: exposure for cause, (_, exposure) in fits.items() if exposure}
    others = [exposure for cause, exposure in exposures.items() if cause != "crash"]
    gaps = subject.attempts["gap"].drop_nulls().cast(float).to_numpy()
    estimate = Estimate(
        attempts=len(subject.attempts),
        causes={cause: fit for cause, (fit, _) in fits.items()},
        mtbf=job_mtbf(list(exposures.values())),
        mtbf_without_crashes=job_mtbf(others) if "crash" in exposures else None,
        downtime_s=float(gaps.mean()) if len(gaps) else None,
        downtime_median_s=float(np.median(gaps)) if len(gaps) else None,
        downtime_gaps=len(gaps),
        gpus_per_node=subject.gpus_per_node,
    )
    findings = list(checks.check(subject, estimate))
    for cause, fit in estimate.causes.items():
        findings += pattern_findings(cause, fit)
    return estimate.model_copy(update={"findings": tuple(findings)})
