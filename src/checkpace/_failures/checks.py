"""Findings about what would make a fitted rate mislead."""

from collections.abc import Iterator, Mapping

import numpy as np

from checkpace._core.documents.fit import CauseFit, Estimate
from checkpace._core.errors import quote
from checkpace._core.findings import Finding
from checkpace._core.vocabulary import HOUR, Cause
from checkpace._core.wording import counted, format_duration, format_job_size, format_number
from checkpace._failures.events import interrupted
from checkpace._failures.readings import crash_sources
from checkpace._failures.subject import Subject

FEW_INCIDENTS = 10
_FAR_LARGER = 2.0


def check(subject: Subject, estimate: Estimate, worst: Estimate) -> Iterator[Finding]:
    """`worst` is the estimate under the reading with the most interruptions, which plans use."""
    yield from _evidence(worst)
    if estimate.readings:
        ways = (
            f"If {reading.assumes}, it has {counted(reading.events, 'interruption')} and the mean "
            f"time is {'' if reading.mtbf.mtbf_s else 'over '}"
            f"{format_duration(reading.mtbf.planning_s)}: {reading.flags}."
            for reading in estimate.readings
        )
        yield Finding(
            code="several_readings",
            message="The log can be read in more than one way, and a plan allows for each until "
            f"a flag settles it. {' '.join(ways)}",
        )
    yield from _sizes(subject, estimate.causes)
    if "crash" in estimate.causes and not subject.fleet:
        yield from _crashes(subject, estimate.causes["crash"])
    mean, median = estimate.downtime_s, estimate.downtime_median_s
    if mean and median is not None and mean > max(4 * median, HOUR):
        yield Finding(
            code="downtime_skewed",
            message=f"The mean downtime is {format_duration(mean)} but the median is "
            f"{format_duration(median)}, so a few long waits set it. It moves the goodput and not "
            "the interval. To plan with another value: --downtime",
        )


def _evidence(estimate: Estimate) -> Iterator[Finding]:
    if not estimate.events:
        yield Finding(
            code="no_events",
            message=f"No interruption counts among {counted(estimate.attempts, 'attempt')}, so "
            "the log only bounds the failure rate, and a plan uses that bound. The true rate may "
            "be far lower. Export a longer period.",
        )
    elif estimate.incidents < FEW_INCIDENTS:
        yield Finding(
            code="few_events",
            message=f"The rate rests on {counted(estimate.events, 'interruption')} in "
            f"{counted(estimate.incidents, 'incident')}, so it may be wrong several times over. "
            "About 30 incidents fix the best interval to within a fifth. Export a longer "
            "period, or every user's jobs.",
        )


def _sizes(subject: Subject, causes: Mapping[Cause, CauseFit]) -> Iterator[Finding]:
    if not subject.inputs.job or subject.unit not in subject.samples:
        return
    job, unit = subject.inputs.job
    largest = float(subject.samples[unit].sizes[-1])
    if subject.fleet:
        largest *= subject.fleet.nodes
    if job > _FAR_LARGER * largest:
        yield Finding(
            code="job_larger_than_log",
            message=(
                f"A job on {format_job_size(job, unit)} is {format_number(job / largest)} times "
                f"the largest that the log covers ({largest:,.0f}). From there on, its rate was "
                "taken to grow in proportion to size. Fit again once it has run for a while."
            ),
        )
    if unknown := subject.attempts[unit].null_count():
        yield Finding(
            code="size_unknown",
            message=f"{unknown:,} of {counted(len(subject.attempts), 'attempt')} have no count "
            f"of {unit}, so the job's rate does not use them. Export with sacct -P, or give "
            "--gpus-per-node.",
        )
    hardware = causes.get("hardware")
    if hardware and hardware.size_unit != unit and not subject.fleet:
        yield Finding(
            code="shared_nodes",
            message="Jobs in the log share nodes, so hardware faults were scaled by nodes, at "
            f"{format_job_size(subject.gpus_per_node or 0, 'gpus')} each. If your job's nodes "
            "differ: --gpus-per-node",
        )


def _crashes(subject: Subject, crash: CauseFit) -> Iterator[Finding]:
    attempts = subject.attempts
    failed = int(interrupted(attempts, "crash", 0).sum())
    time = attempts["duration"].to_numpy()
    young = np.minimum(time, subject.burn_in_s, dtype=np.float32).sum()
    by_chance = crash.events * young / max(time.sum() - young, 1)
    if failed - crash.events > 2 * by_chance:
        yield Finding(
            code="startup_crashes",
            message=f"{failed - crash.events:,} of {counted(failed, 'failed attempt')} ended "
            f"within {format_duration(subject.burn_in_s)} of starting. They look like start-up "
            "errors, which no checkpoint would help, so they were not counted. To count them: "
            "--burn-in 0s",
        )
    for source in crash_sources(subject):
        yield Finding(
            code="crashes_concentrated",
            message=f"{source.crashes:,} of {counted(crash.events, 'crash')} come from one "
            f"{source.noun}, {quote(source.value)}, which has {source.time_share:.0%} of the run "
            "time. They may say more about that code than about the cluster. To leave them out: "
            f"{source.flag}",
        )
