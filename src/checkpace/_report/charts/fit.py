"""Draws the charts of a fit."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes

from checkpace._core.documents.fit import AgeFit, Estimate, Fit, Mtbf, Period
from checkpace._core.wording import counted, format_job_size
from checkpace._failures.curves import fitted_survival
from checkpace._report.charts import drawing
from checkpace._report.charts.drawing import BLUE, CAUSE_COLOURS, GREEN, GREY, INK, RED
from checkpace._report.view import Chart, some_of
from checkpace._report.views.phrases import have_own_sizes, segment_name

_MOST_SEGMENTS = 24
_NEARLY_NO_SURVIVORS = 0.005
_MODEL_LINES = {
    "constant": ("Constant hazard", "--", BLUE),
    "weibull": ("Weibull", "-.", RED),
    "piecewise": ("Piecewise", ":", GREEN),
}


def fit_charts(fit: Fit) -> Iterator[Chart]:
    """Draw those charts for which the fit has data."""
    for chart in (_survival_chart(fit), _segment_chart(fit), _calendar_chart(fit)):
        if chart:
            yield chart


def _survival_chart(fit: Fit) -> Chart | None:
    causes = [
        (name, cause, cause.age)
        for name, cause in fit.causes.items()
        if cause.age and cause.age.kaplan_meier
    ]
    if not causes:
        return None
    panels = drawing.panels(0.6 + 2.2 * len(causes), rows=len(causes))
    for axes, (name, cause, age) in zip(panels, causes, strict=True):
        size = format_job_size(age.size, cause.size_unit)
        model = age.best.replace("weibull", "Weibull")
        how = "assumed" if age.p_value is None else "chosen"
        axes.set_title(
            f"{name.capitalize()}, for a job on {size}: {counted(cause.events, 'event')}, "
            f"{model} hazard {how}"
        )
        _plot_survival(axes, age)
    panels[-1].set_xlabel("Time since the launch")
    caption = (
        "The chance that an attempt is still running, were this its only cause of interruption. "
        "Each curve ends at its last event. A model fits if it stays mostly inside the band."
    )
    return drawing.finished(panels, "Survival against the fitted models", caption, legend_columns=5)


def _plot_survival(axes: Axes, age: AgeFit) -> None:
    # The curve stops just after the last event. Beyond it there are too few attempts to go by, and
    # yet the band would not widen.
    last = age.kaplan_meier[-1]
    points = [
        (0, 1, 1, 1),
        *((point.age_s, point.survival, point.low, point.high) for point in age.kaplan_meier),
        (1.03 * last.age_s or age.longest_s, last.survival, last.low, last.high),
    ]
    ages_s, survival, low, high = np.transpose(points)
    axes.step(ages_s, survival, where="post", color=INK, linewidth=1.6, label="Kaplan-Meier")
    axes.fill_between(ages_s, low, high, step="post", color=INK, alpha=0.13, lw=0, label="95% band")

    end_s = ages_s[-1]
    all_ended_s = ages_s[high < _NEARLY_NO_SURVIVORS]
    if len(all_ended_s) and all_ended_s[0] > 0:
        end_s = min(end_s, 1.03 * all_ended_s[0])
    edges_s = [piece.from_s for piece in age.piecewise]
    grid_s = np.unique(
        [*np.linspace(0, end_s, 200), *np.geomspace(end_s / 1e3, end_s, 60), *edges_s]
    )
    for model, curve in fitted_survival(age, grid_s).items():
        label, line, colour = _MODEL_LINES[model]
        axes.plot(grid_s, curve, line, color=colour, linewidth=1.4, label=label)

    # A very wide band is cut off, so that it does not flatten the curve.
    bottom = max(low[ages_s <= end_s].min(), 1 - 2.5 * (1 - survival.min()))
    margin = 0.03 * (1 - bottom)
    axes.set(xlim=(0, end_s), ylim=(bottom - margin, 1 + margin), ylabel="Still running")
    drawing.in_durations(axes.xaxis)
    drawing.in_percent(axes.yaxis)


def _segment_chart(fit: Fit) -> Chart | None:
    busiest = sorted(fit.segments, key=lambda segment: -segment.events)[:_MOST_SEGMENTS]
    estimates: list[Estimate] = [fit, *busiest]
    rates = _rates_by_title(fit, estimates)
    if not (busiest and rates):
        return None
    panels = drawing.panels(1.3 + 0.24 * len(estimates), columns=len(rates), sharey=True)
    for axes, (title, column) in zip(panels, rates.items(), strict=True):
        axes.set(title=title, xscale="log")
        _plot_rates(axes, column)
        drawing.in_durations(axes.xaxis, most=9 // len(rates))
    drawing.name_rows(panels[0], ["The whole log", *map(segment_name, busiest)])
    caption = (
        "The mean time between interruptions, so further right is better. Lines are 95% "
        f"intervals. {some_of(len(busiest), len(fit.segments))}"
    )
    return drawing.finished(panels, "The failure rate by segment", caption)


def _rates_by_title(fit: Fit, estimates: Sequence[Estimate]) -> dict[str, list[Mtbf | None]]:
    """Give the job's rates if a job is named, and otherwise each cause's, per GPU or per node.

    The causes cannot be added up without a job, as they grow differently with its size.
    """
    if fit.inputs.job and fit.mtbf:
        title = f"For a job on {format_job_size(*fit.inputs.job)}"
        if have_own_sizes(fit.segments):
            title += ", and for each row at its own size"
        return {title: [estimate.mtbf for estimate in estimates]}

    rates: dict[str, list[Mtbf | None]] = {}
    for name, overall in fit.causes.items():
        if not (overall.events and (overall.per_gpu or overall.per_node)):
            continue
        causes = [estimate.causes[name] for estimate in estimates]
        if overall.size_unit == "gpus" and overall.per_gpu:
            rates[f"{name.capitalize()}, per GPU"] = [cause.per_gpu for cause in causes]
        else:
            rates[f"{name.capitalize()}, per node"] = [cause.per_node for cause in causes]
    return rates


def _plot_rates(axes: Axes, rates: Sequence[Mtbf | None]) -> None:
    """Draw a row for each rate. The first is the whole log's, which also gets a line."""
    for row, rate in enumerate(rates):
        if not (rate and rate.low_s):
            continue
        colour = INK if row == 0 else BLUE
        if rate.mtbf_s:
            axes.hlines(row, rate.low_s, rate.high_s or rate.mtbf_s, color=colour, linewidth=1.2)
            axes.plot(rate.mtbf_s, row, "o", color=colour, markersize=5)
        else:
            axes.plot(rate.low_s, row, ">", color=GREY, label="No event: at least this long")
    if rates[0] and rates[0].mtbf_s:
        axes.axvline(rates[0].mtbf_s, color=GREY, linewidth=1, linestyle="--")


def _calendar_chart(fit: Fit) -> Chart | None:
    by_cause = {name: cause.periods for name, cause in fit.causes.items() if cause.periods}
    if not by_cause:
        return None
    panels = drawing.panels(0.5 + 1.7 * len(by_cause), rows=len(by_cause), sharex=True)
    for axes, (name, periods) in zip(panels, by_cause.items(), strict=True):
        axes.set(title=name.capitalize(), ylabel="Times the mean")
        _plot_periods(axes, periods, CAUSE_COLOURS[name])
    all_periods = [period for periods in by_cause.values() for period in periods]
    from_s = min(period.from_s for period in all_periods)
    to_s = max(period.from_s + period.length_s for period in all_periods)
    drawing.in_dates(panels[-1], from_s, to_s)
    caption = (
        "Each period's events are divided by the number that the whole log's rate predicts for "
        "the attempts that ran then. So 1 is the mean, whatever the load. Shading is the 95% "
        "interval, cut off at the top where little ran."
    )
    return drawing.finished(panels, "The failure rate over time", caption)


def _plot_periods(axes: Axes, periods: Sequence[Period], colour: str) -> None:
    left = drawing.in_days([period.from_s for period in periods])
    width = drawing.in_days([period.length_s for period in periods])
    ratio = np.array([period.events / period.expected for period in periods])
    low = np.array([period.ratio_low for period in periods])
    high = np.array([period.ratio_high for period in periods])
    axes.bar(left, high - low, width, low, align="edge", color=colour, alpha=0.18, edgecolor="w")
    axes.hlines(ratio, left, left + width, color=colour, linewidth=2.2)
    axes.axhline(1, color=GREY, linewidth=1, linestyle="--")
    top_of_shading = min(high.max(), 2 * np.median(high))
    axes.set_ylim(0, 1.1 * max(top_of_shading, ratio.max()))
