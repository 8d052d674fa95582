"""Write the findings about a fit: all that could make its one rate mislead."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from checkpace._core.documents.fit import CalendarFit, CauseFit, Estimate, Reading, Window
from checkpace._core.errors import quote
from checkpace._core.findings import Finding
from checkpace._core.vocabulary import DAY, HOUR, Cause
from checkpace._core.wording import (
    counted,
    format_duration,
    format_job_size,
    format_number,
    format_timestamp,
    listing,
)
from checkpace._failures.dataset import Dataset
from checkpace._failures.events import interrupted
from checkpace._failures.readings import crash_sources

_FEW_INCIDENTS = 10
_FAR_LARGER = 2.0
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


def check_fit(dataset: Dataset, estimate: Estimate, worst: Estimate) -> Iterator[Finding]:
    """Yield a fit's findings. `worst` is the reading with the most interruptions, as plans use."""
    yield from _check_enough_events(worst)
    yield from _check_readings(estimate.readings)
    yield from _check_sizes(dataset, estimate.causes)
    if "crash" in estimate.causes and not dataset.fleet:
        yield from _check_crashes(dataset, estimate.causes["crash"])
    yield from _check_downtime(estimate)
    for cause, fit in estimate.causes.items():
        yield from _check_patterns(cause, fit)


def _check_readings(readings: Sequence[Reading]) -> Iterator[Finding]:
    if not readings:
        return
    ways = (
        f"If {reading.assumes}, it has {counted(reading.events, 'interruption')} and the mean "
        f"time is {'' if reading.mtbf.mtbf_s else 'over '}"
        f"{format_duration(reading.mtbf.planning_s)}: {reading.flags}."
        for reading in readings
    )
    yield Finding(
        code="several_readings",
        message="The log can be read in more than one way, and a plan allows for each until "
        f"a flag settles it. {' '.join(ways)}",
    )


def _check_downtime(estimate: Estimate) -> Iterator[Finding]:
    mean, median = estimate.downtime_s, estimate.downtime_median_s
    if mean and median is not None and mean > max(4 * median, HOUR):
        yield Finding(
            code="downtime_skewed",
            message=f"The mean downtime is {format_duration(mean)} but the median is "
            f"{format_duration(median)}, so a few long waits set it. It moves the goodput and not "
            "the interval. To plan with another value: --downtime",
        )


def _check_enough_events(estimate: Estimate) -> Iterator[Finding]:
    if not estimate.events:
        yield Finding(
            code="no_events",
            message=f"No interruption counts among {counted(estimate.attempts, 'attempt')}, so "
            "the log only bounds the failure rate, and a plan uses that bound. The true rate may "
            "be far lower. Export a longer period.",
        )
    elif estimate.incidents < _FEW_INCIDENTS:
        yield Finding(
            code="few_events",
            message=f"The rate rests on {counted(estimate.events, 'interruption')} in "
            f"{counted(estimate.incidents, 'incident')}, so it may be wrong several times over. "
            "About 30 incidents fix the best interval to within a fifth. Export a longer "
            "period, or every user's jobs.",
        )


def _check_sizes(dataset: Dataset, causes: Mapping[Cause, CauseFit]) -> Iterator[Finding]:
    if not dataset.inputs.job or dataset.unit not in dataset.samples:
        return
    job, unit = dataset.inputs.job
    largest = float(dataset.samples[unit].sizes[-1])
    if dataset.fleet:
        largest *= dataset.fleet.nodes
    if job > _FAR_LARGER * largest:
        yield Finding(
            code="job_larger_than_log",
            message=(
                f"A job on {format_job_size(job, unit)} is {format_number(job / largest)} times "
                f"the largest that the log covers ({largest:,.0f}). From there on, its rate was "
                "taken to grow in proportion to size. Fit again once it has run for a while."
            ),
        )
    if unknown := dataset.attempts[unit].null_count():
        yield Finding(
            code="size_unknown",
            message=f"{unknown:,} of {counted(len(dataset.attempts), 'attempt')} have no count "
            f"of {unit}, so the job's rate does not use them. Export with sacct -P, or give "
            "--gpus-per-node.",
        )
    hardware = causes.get("hardware")
    if hardware and hardware.size_unit != unit and not dataset.fleet:
        yield Finding(
            code="shared_nodes",
            message="Jobs in the log share nodes, so hardware faults were scaled by nodes, at "
            f"{format_job_size(dataset.gpus_per_node or 0, 'gpus')} each. If your job's nodes "
            "differ: --gpus-per-node",
        )


def _check_crashes(dataset: Dataset, crash: CauseFit) -> Iterator[Finding]:
    attempts = dataset.attempts
    failed = int(interrupted(attempts, "crash", 0).sum())
    time = attempts["duration"].to_numpy()
    burn_in_time = np.minimum(time, dataset.burn_in_s, dtype=np.float32).sum()
    # Ordinary crashes would fall within the burn-in about this often.
    by_chance = crash.events * burn_in_time / max(time.sum() - burn_in_time, 1)
    if failed - crash.events > 2 * by_chance:
        yield Finding(
            code="startup_crashes",
            message=f"{failed - crash.events:,} of {counted(failed, 'failed attempt')} ended "
            f"within {format_duration(dataset.burn_in_s)} of starting. They look like start-up "
            "errors, which no checkpoint would help, so they were not counted. To count them: "
            "--burn-in 0s",
        )
    for source in crash_sources(dataset):
        yield Finding(
            code="crashes_concentrated",
            message=f"{source.crashes:,} of {counted(crash.events, 'crash')} come from one "
            f"{source.noun}, {quote(source.value)}, which has {source.time_share:.0%} of the run "
            "time. They may say more about that code than about the cluster. To leave them out: "
            f"{source.flag}",
        )


def _check_patterns(cause: Cause, fit: CauseFit) -> Iterator[Finding]:
    """Report interruptions that do not arrive steadily and one at a time."""
    if fit.largest_incident >= max(10, 0.05 * fit.events):
        yield Finding(
            code="large_incident",
            message=f"One incident caused {fit.largest_incident:,} of {fit.events:,} {cause} "
            "interruptions, and the rate's 95% interval was widened to match. If it was planned "
            "maintenance, leave that time out with --since or --until.",
        )
    if fit.age and fit.age.best != "constant":
        yield Finding(
            code="hazard_not_constant",
            message=f"For {cause}, {fit.age.summary}. One mean time hides that, so plans use "
            "the empirical model unless --model says otherwise.",
        )
    if fit.age and fit.age.p_value is not None and fit.age.piecewise and not fit.age.weibull:
        yield Finding(
            code="weibull_not_converged",
            message=f"The Weibull fit for {cause} did not converge, as when all interruptions "
            f"share one age. The {fit.age.best} hazard is used. Check that the durations are real.",
        )
    if fit.calendar:
        yield from _check_calendar(cause, fit.calendar)
    if fit.bad_nodes:
        nodes = (
            f"{quote(bad.node)} ({bad.incidents} where {format_number(bad.expected)} were due)"
            for bad in fit.bad_nodes
        )
        yield Finding(
            code="bad_nodes",
            message=f"{counted(len(fit.bad_nodes), 'node')} had far more hardware incidents than "
            f"chance explains: {listing(nodes, 5)}. Repairing or excluding them lowers the rate "
            "for every job (sbatch --exclude).",
        )


def _check_calendar(cause: Cause, calendar: CalendarFit) -> Iterator[Finding]:
    if calendar.bursts:
        yield Finding(
            code="bursts",
            message=f"The {cause} interruptions come in bursts, so the log tells less than their "
            "number suggests, and some weeks will be much worse than the mean. The 95% interval "
            "of the job's mean time was widened to match.",
        )
    if drift := calendar.drift:
        yield Finding(
            code="drift",
            message=f"The {cause} rate has {'risen' if drift.ratio > 1 else 'fallen'}: since about "
            f"{format_timestamp(drift.from_s)} it is {format_number(drift.ratio)} times what it "
            "was before. The job's rate is that of the time since then. To choose the period "
            f"yourself, give the like of --since {format_timestamp(drift.from_s)}",
        )
    if window := calendar.maintenance:
        day = _WEEKDAYS[int(window.from_s // DAY)]
        excess = _describe_window(cause, window, f"on {day}s")
        yield Finding(
            code="maintenance_window",
            message=f"{excess} That looks like maintenance. A save "
            "just before it costs less than a shorter interval all week.",
        )
    if window := calendar.time_of_day:
        excess = _describe_window(cause, window, "of each day")
        yield Finding(
            code="time_of_day",
            message=f"{excess} The mean holds for a job that runs "
            "all day. For a shorter job, avoid those hours or save more often in them.",
        )


def _describe_window(cause: Cause, window: Window, days: str) -> str:
    opens = int(window.from_s // HOUR) % 24
    closes = int((window.from_s + window.length_s) // HOUR) % 24
    return (
        f"{window.events:,} {cause} interruptions in all fell in the hours {days} from "
        f"{opens:02}:00 to {closes:02}:00 (UTC, or as written if the log has no zone), where "
        f"{format_number(window.expected)} were due."
    )
