"""Fit logs, whole and by segment."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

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

_WORTH_THREADS = 200_000


def fit_logs(inputs: LogInputs, progress: Progress | None) -> Fit:
    history = read_history(inputs, progress)
    history = replace(history, attempts=with_gaps(history.attempts))
    subject = Subject(history, inputs)
    subject.require_job_size()
    whole = _estimate(subject, in_full=True)
    # A segment of small jobs runs on the same nodes as the rest.
    shared = inputs.model_copy(
        update={"gpus_per_node": inputs.gpus_per_node or whole.gpus_per_node}
    )
    del subject
    segments = tuple(
        FitSegment._extending(
            _estimate(Subject(replace(history, attempts=part), shared), in_full=False),
            labels=labels,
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
    causes, fit_one = subject.inputs.causes, partial(fit_cause, subject, in_full=in_full)
    if len(subject.attempts) > _WORTH_THREADS:
        with ThreadPoolExecutor(2) as workers:
            fits = dict(zip(causes, workers.map(fit_one, causes), strict=True))
    else:
        fits = {cause: fit_one(cause) for cause in causes}
    exposures = {cause: exposure for cause, (_, exposure) in fits.items() if exposure}
    others = [exposure for cause, exposure in exposures.items() if cause != "crash"]
    gaps = subject.attempts["gap"].to_numpy()
    gaps = gaps[~np.isnan(gaps)].astype(float)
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
