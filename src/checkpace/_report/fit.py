"""A fit, for the terminal."""

from collections.abc import Iterator
from functools import partial

from checkpace._core.documents.fit import AgeFit, CauseFit, Fit, FitSegment, Rate
from checkpace._core.vocabulary import DAY, HOUR
from checkpace._core.wording import (
    counted,
    format_duration,
    format_job_size,
    format_number,
    format_timestamp,
    listing,
)
from checkpace._report import common
from checkpace._report.doubts import caveat
from checkpace._report.layout import Notes, Row, notes, page, paragraph, table


def render(fit: Fit) -> str:
    return page(
        "\n".join(map(paragraph, headline(fit))),
        *(table(rows, left=list(rows[0])[:1]) for rows in rate_tables(fit)),
        notes([*remarks(fit), ("Log", common.row_sentences(fit.rows))]),
        common.segment_table(partial(segment_row, fit), fit.segments),
        common.about_segments(fit.segments) if _by_size(fit) else "",
    )


def remarks(fit: Fit) -> Notes:
    causes = [(cause.capitalize(), _cause(each)) for cause, each in fit.causes.items()]
    return [*causes, ("Downtime", _downtime(fit))]


def headline(fit: Fit) -> Iterator[str]:
    yield _answer(fit)
    drifts = [c.calendar.drift for c in fit.causes.values() if c.calendar and c.calendar.drift]
    if drifts and fit.mtbf:
        since = listing(sorted({format_timestamp(drift.from_s)[:10] for drift in drifts}))
        yield f"That is the present rate, which changed on about {since}."
    for reading in fit.readings:
        if reading.mtbf != fit.mtbf:
            yield f"If {reading.assumes}, it is {common.rate_sentence(reading.mtbf)}."
    if sentence := caveat(fit.findings):
        yield sentence


def _by_size(fit: Fit) -> bool:
    return any(segment.gpus or segment.nodes for segment in fit.segments)


def _answer(fit: Fit) -> str:
    seen = counted(fit.events, "interruption")
    if fit.incidents < fit.events:
        seen += f" ({counted(fit.incidents, 'incident')})"
    among = (
        f"on {format_job_size(fit.inputs.fleet, 'nodes')}"
        if fit.inputs.fleet
        else f"in {counted(fit.attempts, 'attempt')}"
    )
    if fit.mtbf and fit.inputs.job:
        job = format_job_size(*fit.inputs.job)
        return f"A job on {job} can expect {common.rate_sentence(fit.mtbf)}, from {seen} {among}."
    hint = "" if fit.inputs.job else " For the rate of one job, add --gpus or --nodes."
    return f"The log has {seen} {among}.{hint}"


def rate_tables(fit: Fit) -> Iterator[list[Row]]:
    # A fault log cannot bound a cause that it does not record.
    shown = {
        cause: each
        for cause, each in fit.causes.items()
        if each.events or cause == "hardware" or not fit.inputs.fleet
    }
    for noun, rates in (
        ("GPU", {cause: each.per_gpu for cause, each in shown.items()}),
        ("node", {cause: each.per_node for cause, each in shown.items()}),
    ):
        known = {cause: rate for cause, rate in rates.items() if rate}
        most_s = max((rate.exposure_s for rate in known.values()), default=0)
        units = (("days", DAY), ("hours", HOUR), ("seconds", 1.0))
        name, unit_s = next((each for each in units if most_s >= 10 * each[1]), units[-1])
        title = f"In {noun}-{name}"
        if known:
            yield [{title: cause} | _rate_cells(rate, unit_s) for cause, rate in known.items()]


def _rate_cells(rate: Rate, unit_s: float) -> dict[str, str]:
    mean, low, high = (
        format_number((x or 0) / unit_s) for x in (rate.mtbf_s, rate.low_s, rate.high_s)
    )
    return {
        "Events": f"{rate.events:,}",
        "Exposure": format_number(rate.exposure_s / unit_s),
        "Mean between": mean if rate.mtbf_s else "-",
        "95% interval": f"{low} to {high}" if rate.mtbf_s else f"over {low}" if rate.low_s else "-",
    }


def _cause(cause: CauseFit) -> Iterator[str]:
    if not cause.events:
        return
    yield f"{counted(cause.events, 'event')} in {counted(cause.incidents, 'incident')}."
    if cause.mtbf and cause.mtbf.mtbf_s:
        yield f"For this job, {common.rate_sentence(cause.mtbf)}."
    if cause.widening > 1.05:
        yield (
            f"As independent events they count for {format_number(cause.events / cause.widening)}."
        )
    low, high = cause.size_exponent_low, cause.size_exponent_high
    if high - low == 1:
        yield "The log does not show how the rate grows with size."
    elif low < high:
        times = [f"{2**each:.2f}" for each in (cause.size_exponent, low, high)]
        yield "A job twice the size meets it {} times as often ({} to {}).".format(*times)
    if cause.age:
        yield from _age(cause.age)


def _age(age: AgeFit) -> Iterator[str]:
    yield f"By age: {age.summary}."
    if fit := age.weibull:
        yield (
            f"Weibull shape {fit.shape:.2f} ({fit.shape_low:.2f} to {fit.shape_high:.2f}), "
            f"scale {format_duration(fit.scale_s)}."
        )
    elif age.piecewise:
        yield "A Weibull fit did not converge."
    if age.p_value is not None and age.kaplan_meier:
        point = age.kaplan_meier[len(age.kaplan_meier) // 2]
        yield (
            f"Kaplan-Meier: {point.survival:.0%} ({point.low:.0%} to {point.high:.0%}) "
            f"reach {format_duration(point.age_s)}."
        )


def _downtime(fit: Fit) -> Iterator[str]:
    if fit.downtime_s is not None:
        yield (
            f"Mean {format_duration(fit.downtime_s)}, median "
            f"{format_duration(fit.downtime_median_s or 0)}, from "
            f"{counted(fit.downtime_gaps, 'gap')} between an interruption and the next attempt."
        )


def segment_row(fit: Fit, segment: FitSegment) -> Row:
    row = {"Attempts": f"{segment.attempts:,}", "Events": f"{segment.events:,}"}
    if fit.inputs.job or _by_size(fit):
        row["Mean between"] = common.mean_time(segment.mtbf)
        row["95% interval"] = common.mean_time_range(segment.mtbf)
    else:
        for cause, each in segment.causes.items():
            row[cause.capitalize()] = f"{each.events:,}"
        rate = next(iter(segment.causes.values())).per_node
        row["Node-days"] = format_number(rate.exposure_s / DAY) if rate else ""
    return row
