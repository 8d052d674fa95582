"""A fit's pictures."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes

from checkpace._core.documents.fit import AgeFit, Estimate, Fit, Mtbf, Period
from checkpace._core.wording import counted, format_job_size
from checkpace._planning.survival import Floats
from checkpace._report.common import segment_name
from checkpace._report.html import charts, segments
from checkpace._report.html.charts import BLUE, CAUSE_COLOURS, GREEN, GREY, INK, RED
from checkpace._report.html.parts import Chart, some_of

_MOST_SEGMENTS = 24
_NEARLY_NONE = 0.005


def survival(fit: Fit) -> Chart | None:
    causes = [(name, e, e.age) for name, e in fit.causes.items() if e.age and e.age.kaplan_meier]
    if not causes:
        return None
    panels = charts.panels(0.6 + 2.2 * len(causes), rows=len(causes))
    for axes, (name, cause, age) in zip(panels, causes, strict=True):
        size, best = (
            format_job_size(age.size, cause.size_unit),
            age.best.replace("weibull", "Weibull"),
        )
        axes.set_title(
            f"{name.capitalize()}, for a job on {size}: {counted(cause.events, 'event')}, "
            f"{best} hazard {'assumed' if age.p_value is None else 'chosen'}"
        )
        _survival(axes, age)
    panels[-1].set_xlabel("Time since the launch")
    caption = (
        "The chance that an attempt is still running, were this its only cause of interruption. "
        "Each curve ends at its last event. A model fits if it stays mostly inside the band."
    )
    return charts.finished(panels, "Survival against the fitted models", caption, 5)


def _survival(axes: Axes, age: AgeFit) -> None:
    points = [(each.age_s, each.survival, each.low, each.high) for each in age.kaplan_meier]
    # Past the last event the curve is flat for want of attempts, and its band does not widen.
    points.append((1.03 * points[-1][0] or age.longest_s, *points[-1][1:]))
    ages, seen, low, high = np.transpose([(0, 1, 1, 1), *points])
    last_s = min(1.03 * ages[high < _NEARLY_NONE].min(initial=np.inf) or np.inf, ages[-1])
    axes.step(ages, seen, where="post", color=INK, linewidth=1.6, label="Kaplan-Meier")
    axes.fill_between(ages, low, high, step="post", color=INK, alpha=0.13, lw=0, label="95% band")
    edges = [each.from_s for each in age.piecewise]
    grid = np.unique(
        [*np.linspace(0, last_s, 200), *np.geomspace(last_s / 1e3, last_s, 60), *edges]
    )
    for label, line, colour, cumulative in models(age, grid):
        axes.plot(grid, np.exp(-cumulative), line, color=colour, linewidth=1.4, label=label)
    floor = max(low[ages <= last_s].min(), 1 - 2.5 * (1 - seen.min()))
    axes.set(xlim=(0, last_s), ylim=(floor - 0.03 * (1 - floor), 1 + 0.03 * (1 - floor)))
    axes.set_ylabel("Still running")
    charts.in_durations(axes.xaxis)
    charts.in_percent(axes.yaxis)


def models(age: AgeFit, ages: Floats) -> Iterator[tuple[str, str, str, Floats]]:
    """Each one's cumulative hazard. Like the curve, it starts once the burn-in is over."""
    ages = np.maximum(ages, age.from_s)
    if age.constant_hazard_per_s:
        yield "Constant hazard", "--", BLUE, age.constant_hazard_per_s * (ages - age.from_s)
    if fit := age.weibull:
        at_first = (age.from_s / fit.scale_s) ** fit.shape
        yield "Weibull", "-.", RED, (ages / fit.scale_s) ** fit.shape - at_first
    if len(age.piecewise) > 1:
        edges, hazards = np.transpose([(e.from_s, e.hazard_per_s) for e in age.piecewise])
        within = np.clip(ages[:, None] - edges, 0, np.diff(edges, append=np.inf))
        yield "Piecewise", ":", GREEN, within @ hazards


def over_time(fit: Fit) -> Chart | None:
    causes = {name: each.periods for name, each in fit.causes.items() if each.periods}
    if not causes:
        return None
    panels = charts.panels(0.5 + 1.7 * len(causes), rows=len(causes), sharex=True)
    for axes, (name, periods) in zip(panels, causes.items(), strict=True):
        axes.set(title=name.capitalize(), ylabel="Times the mean")
        _periods(axes, periods, CAUSE_COLOURS[name])
    periods = tuple(each for found in causes.values() for each in found)
    ends = min(e.from_s for e in periods), max(e.from_s + e.length_s for e in periods)
    charts.in_dates(panels[-1], *ends)
    caption = (
        "Each period's events, over what the whole log's rate gives the attempts that ran then. "
        "So 1 is the mean, whatever the load. Shading is the 95% interval, cut off at the top "
        "where little ran."
    )
    return charts.finished(panels, "The failure rate over time", caption)


def _periods(axes: Axes, periods: tuple[Period, ...], colour: str) -> None:
    rows = [
        (e.from_s, e.length_s, e.events / e.expected, e.ratio_low, e.ratio_high) for e in periods
    ]
    from_s, length_s, ratio, low, high = np.transpose(rows)
    left, width = charts.in_days(from_s), charts.in_days(length_s)
    axes.bar(left, high - low, width, low, align="edge", color=colour, alpha=0.18, edgecolor="w")
    axes.hlines(ratio, left, left + width, color=colour, linewidth=2.2)
    axes.axhline(1, color=GREY, linewidth=1, linestyle="--")
    axes.set_ylim(0, 1.1 * max(min(high.max(), 2 * np.median(high)), ratio.max()))


def by_segment(fit: Fit) -> Chart | None:
    shown = segments.busiest(fit.segments, _MOST_SEGMENTS)
    if not shown:
        return None
    estimates: list[Estimate] = [fit, *shown]
    rates = _rates(fit, estimates)
    if not rates:
        return None
    panels = charts.panels(1.3 + 0.24 * len(estimates), columns=len(rates), sharey=True)
    for axes, (title, found) in zip(panels, rates.items(), strict=True):
        axes.set(title=title, xscale="log")
        _intervals(axes, found, most_ticks=9 // len(rates))
    charts.name_rows(panels[0], ["The whole log", *map(segment_name, shown)])
    caption = (
        "The mean time between interruptions, so further right is better. Lines are 95% "
        f"intervals. {some_of(len(shown), len(fit.segments))}"
    )
    return charts.finished(panels, "The failure rate by segment", caption)


def _rates(fit: Fit, estimates: list[Estimate]) -> dict[str, list[Mtbf | None]]:
    """For the job where one is named. Causes grow apart with size, so else each has its own."""
    if fit.inputs.job and fit.mtbf:
        title = f"For a job on {format_job_size(*fit.inputs.job)}"
        if any(segment.gpus or segment.nodes for segment in fit.segments):
            title += ", and for each row at its own size"
        return {title: [estimate.mtbf for estimate in estimates]}
    rates: dict[str, list[Mtbf | None]] = {}
    for name, cause in fit.causes.items():
        if cause.events and (cause.per_gpu or cause.per_node):
            by_gpu = cause.size_unit == "gpus" and cause.per_gpu
            found = (each.causes[name] for each in estimates)
            title = f"{name.capitalize()}, per {'GPU' if by_gpu else 'node'}"
            rates[title] = [each.per_gpu if by_gpu else each.per_node for each in found]
    return rates


def _intervals(axes: Axes, rates: list[Mtbf | None], most_ticks: int) -> None:
    known = [(row, each, each.low_s) for row, each in enumerate(rates) if each and each.low_s]
    for row, rate, low_s in known:
        colour = BLUE if row else INK
        if rate.mtbf_s:
            axes.hlines(row, low_s, rate.high_s or rate.mtbf_s, color=colour, linewidth=1.2)
            axes.plot(rate.mtbf_s, row, "o", color=colour, markersize=5)
        else:
            axes.plot(low_s, row, ">", color=GREY, label="No event: at least this long")
    if rates[0] and rates[0].mtbf_s:
        axes.axvline(rates[0].mtbf_s, color=GREY, linewidth=1, linestyle="--")
    charts.in_durations(axes.xaxis, most_ticks)
