"""Draws the charts of a review."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from checkpace._core.documents.review import Loss, Review, ReviewedAttempt
from checkpace._core.wording import format_duration
from checkpace._report.charts import drawing
from checkpace._report.charts.drawing import BLUE, GREEN, GREY, INK, ORANGE, PALE, RED, SKY, in_days
from checkpace._report.view import Chart
from checkpace._report.views.review import LOSS_LABELS, format_gpu_hours

_MOST_BARS = 300
"""More attempts than these would be thinner than a line, so they are summed by period."""
_PERIODS = 100
_WORK_COLOUR = "#9fd8c4"
_LOSS_COLOURS: dict[Loss, str] = {
    "save_blocked": BLUE,
    "save_slowdown": SKY,
    "rework": RED,
    "restore": ORANGE,
    "downtime": GREY,
    "unaccounted": PALE,
}
_CAUSE_MARKERS = {"hardware": "X", "preemption": "v", "crash": "s"}
_LINE_BREAK = (np.nan, np.nan)


class _AttemptMoments(NamedTuple):
    """These moments divide an attempt into restore, kept work and rework. They are in days."""

    launched: float
    restored: float
    last_kept: float
    last_worked: float


def review_charts(review: Review) -> list[Chart]:
    """Draw the timeline and the losses."""
    return [_timeline_chart(review.attempts), _loss_chart(review)]


def _timeline_chart(attempts: Sequence[ReviewedAttempt]) -> Chart:
    from_s, to_s = attempts[0].start_s, max(attempt.end_s for attempt in attempts)
    caption = "Each attempt restores, trains, and may end in work that is lost."
    if len(attempts) > _MOST_BARS:
        panels = drawing.panels(4.2, rows=2, sharex=True, height_ratios=(2, 1))
        edges_s = list(np.linspace(from_s, to_s, _PERIODS + 1))
        _plot_shares_by_period(panels[0], attempts, edges_s)
        _plot_interruptions_by_period(panels[1], attempts, edges_s)
        period = format_duration((to_s - from_s) / _PERIODS)
        caption = f"{len(attempts):,} attempts, summed over periods of {period}."
    elif any(attempt.last_step for attempt in attempts):
        panels = drawing.panels(4.0, rows=2, sharex=True, height_ratios=(1, 3))
        _plot_bars(panels[0], attempts)
        _plot_steps(panels[1], attempts)
        caption += " Steps are drawn as if they came evenly."
    else:
        panels = drawing.panels(1.8)
        _plot_bars(panels[0], attempts)
    margin_s = (to_s - from_s) / 100
    drawing.in_dates(panels[-1], from_s - margin_s, to_s + margin_s)
    return drawing.finished(panels, "The attempts", caption)


def _moments(attempt: ReviewedAttempt) -> _AttemptMoments:
    lost_s = attempt.losses_s
    saving_s = lost_s["save_blocked"] + lost_s["save_slowdown"]
    kept_s = attempt.productive_s + saving_s + lost_s["unaccounted"]
    moments_s = attempt.start_s + np.cumsum([0, lost_s["restore"], kept_s, lost_s["rework"]])
    return _AttemptMoments(*in_days(np.minimum(moments_s, attempt.end_s)))


def _plot_bars(axes: Axes, attempts: Sequence[ReviewedAttempt]) -> None:
    # Downtime is a thin bar along the whole run, which shows between the attempts.
    first, last = in_days([attempts[0].start_s, attempts[-1].end_s])
    axes.broken_barh([(first, last - first)], (0.35, 0.3), color=GREY, lw=0, label="Downtime")
    launched, restored, last_kept, last_worked = np.transpose(list(map(_moments, attempts)))
    for label, colour, starts, ends in (
        ("Restore", ORANGE, launched, restored),
        ("Kept work, with its saves", _WORK_COLOUR, restored, last_kept),
        ("Rework", RED, last_kept, last_worked),
    ):
        bars = list(zip(starts, ends - starts, strict=True))
        axes.broken_barh(bars, (0, 1), color=colour, lw=0, label=label)
    for cause, marker in _CAUSE_MARKERS.items():
        if ends_s := [attempt.end_s for attempt in attempts if attempt.cause == cause]:
            label = f"{cause.capitalize()} ({len(ends_s):,})"
            heights = np.full(len(ends_s), 1.3)
            axes.plot(in_days(ends_s), heights, marker, color=INK, ms=5, mew=0, label=label)
    axes.set(ylim=(-0.1, 1.6), yticks=[])
    axes.spines["left"].set_visible(False)


def _plot_steps(axes: Axes, attempts: Sequence[ReviewedAttempt]) -> None:
    kept: list[tuple[float, float]] = []
    lost: list[tuple[float, float]] = []
    for attempt in attempts:
        if attempt.last_step is None:
            continue
        moments = _moments(attempt)
        first_step = attempt.first_step or 0
        kept_step = max(attempt.kept_step or 0, first_step)
        last_save = (moments.last_kept, kept_step)
        kept += [(moments.restored, first_step), last_save, _LINE_BREAK]
        if attempt.last_step > kept_step:
            lost += [last_save, (moments.last_worked, attempt.last_step), _LINE_BREAK]
    for points, colour in ((kept, GREEN), (lost, RED)):
        if points:
            axes.plot(*np.transpose(points), color=colour, linewidth=1.8)
    axes.set_ylabel("Step")
    drawing.in_counts(axes.yaxis)


def _plot_shares_by_period(
    axes: Axes, attempts: Sequence[ReviewedAttempt], edges_s: Sequence[float]
) -> None:
    times_s = {"Productive": [attempt.productive_s for attempt in attempts]}
    for loss, label in LOSS_LABELS.items():
        times_s[label.capitalize()] = [attempt.losses_s[loss] for attempt in attempts]
    # An attempt that crosses an edge is shared between the periods, by reading its running total
    # off at the edge.
    ends_s = np.maximum.accumulate([edges_s[0], *(attempt.end_s for attempt in attempts)])
    totals_s = [np.interp(edges_s, ends_s, np.cumsum([0, *part])) for part in times_s.values()]
    by_period_s = np.diff(totals_s)
    shares = by_period_s / np.maximum(by_period_s.sum(axis=0), 1e-9)
    axes.stackplot(
        in_days(edges_s),
        np.column_stack([shares, shares[:, -1]]),
        step="post",
        labels=list(times_s),
        colors=[_WORK_COLOUR, *(_LOSS_COLOURS[loss] for loss in LOSS_LABELS)],
        linewidth=0,
    )
    axes.set(ylim=(0, 1), ylabel="Share of wall time")
    drawing.in_percent(axes.yaxis)


def _plot_interruptions_by_period(
    axes: Axes, attempts: Sequence[ReviewedAttempt], edges_s: Sequence[float]
) -> None:
    counts, _ = np.histogram([attempt.end_s for attempt in attempts if attempt.cause], edges_s)
    axes.stairs(counts, in_days(edges_s), color=INK)
    axes.set(ylim=(0, 1.1 * max(counts.max(), 1)), ylabel="Interruptions")
    drawing.in_counts(axes.yaxis)


def _loss_chart(review: Review) -> Chart:
    (axes,) = drawing.panels(2.3)
    losses = list(LOSS_LABELS)
    shares = [review.losses[loss] for loss in losses]
    bars = axes.barh(
        range(len(losses)), shares, 0.66, color=[_LOSS_COLOURS[loss] for loss in losses]
    )
    axes.bar_label(bars, [_bar_label(review, loss) for loss in losses], padding=4, fontsize=9)
    drawing.name_rows(axes, [LOSS_LABELS[loss].capitalize() for loss in losses])
    axes.set(xlim=(0, 1.55 * max(shares) or 0.01), xlabel="Share of wall time")
    drawing.in_percent(axes.xaxis)
    caption = f"The other {review.goodput:.2%} of {format_duration(review.wall_s)} was productive."
    return drawing.finished([axes], "Where the time went", caption)


def _bar_label(review: Review, loss: Loss) -> str:
    if not review.losses_s[loss]:
        return "none"
    label = f"{review.losses[loss]:.2%}, {format_duration(review.losses_s[loss])}"
    if hours := review.gpu_hours_lost:
        label += f", {format_gpu_hours(hours[loss])} GPU-hours"
    return label
