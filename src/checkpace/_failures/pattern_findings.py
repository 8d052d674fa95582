"""Findings about interruptions that do not arrive steadily and one at a time."""

from collections.abc import Iterator

from checkpace._core.documents.fit import CalendarFit, CauseFit, Window
from checkpace._core.errors import quote
from checkpace._core.findings import Finding
from checkpace._core.vocabulary import DAY, HOUR, Cause
from checkpace._core.wording import counted, format_number, format_timestamp, listing

_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


def pattern_findings(cause: Cause, fit: CauseFit) -> Iterator[Finding]:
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
        yield from _calendar(cause, fit.calendar)
    if fit.bad_nodes:
        nodes = (
            f"{quote(each.node)} ({each.incidents} where {format_number(each.expected)} were due)"
            for each in fit.bad_nodes
        )
        yield Finding(
            code="bad_nodes",
            message=f"{counted(len(fit.bad_nodes), 'node')} had far more hardware incidents than "
            f"chance explains: {listing(nodes, 5)}. Repairing or excluding them lowers the rate "
            "for every job (sbatch --exclude).",
        )


def _calendar(cause: Cause, calendar: CalendarFit) -> Iterator[Finding]:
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
        yield Finding(
            code="maintenance_window",
            message=f"{_excess(cause, window, f'on {day}s')} That looks like maintenance. A save "
            "just before it costs less than a shorter interval all week.",
        )
    if window := calendar.time_of_day:
        yield Finding(
            code="time_of_day",
            message=f"{_excess(cause, window, 'of each day')} The mean holds for a job that runs "
            "all day. For a shorter job, avoid those hours or save more often in them.",
        )


def _excess(cause: Cause, window: Window, days: str) -> str:
    opens, closes = (int(s // HOUR) % 24 for s in (window.from_s, window.from_s + window.length_s))
    return (
        f"{window.events:,} {cause} interruptions in all fell in the hours {days} from "
        f"{opens:02}:00 to {closes:02}:00 (UTC, or as written if the log has no zone), where "
        f"{format_number(window.expected)} were due."
    )
