"""A review's pictures."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from checkpace._core.documents.review import Loss, Review, ReviewedAttempt
from checkpace._core.wording import format_duration, format_number
from checkpace._report import review as worded
from checkpace._report.html import charts
from checkpace._report.html.charts import BLUE, GREY, INK, ORANGE, PALE, RED, SKY, in_days
from checkpace._report.html.parts import Chart

_MOST_BARS = 300
"""More attempts than these would be thinner than a line, so they are summed by period."""
_PERIODS = 100
_WORK = "#9fd8c4"
_COLOURS: dict[Loss, str] = {
    "save_blocked": BLUE,
    "save_slowdown": SKY,
    "rework": RED,
    "restore": ORANGE,
    "downtime": GREY,
    "unaccounted": PALE,
}
_MARKERS = {"hardware": "X", "preemption": "v", "crash": "s"}


def timeline(review: Review) -> Chart:
    attempts = review.attempts
    from_s, to_s = attempts[0].start_s, max(each.end_s for each in attempts)
    if len(attempts) > _MOST_BARS:
        panels = charts.panels(4.2, rows=2, sharex=True, height_ratios=(2, 1))
        _by_period(panels, attempts, list(np.linspace(from_s, to_s, _PERIODS + 1)))
        period = format_duration((to_s - from_s) / _PERIODS)
        caption = f"{len(attempts):,} attempts, summed over periods of {period}."
    else:
        stepped = any(each.last_step for each in attempts)
        ratios = (1, 3)[: 1 + stepped]
        panels = charts.panels(1.8 + 2.2 * stepped, len(ratios), sharex=True, height_ratios=ratios)
        _bars(panels[0], attempts)
        caption = "Each attempt restores, trains, and may end in work that is lost."
        if stepped:
            _steps(panels[1], attempts)
            caption += " Steps are drawn as if they came evenly."
    margin_s = (to_s - from_s) / 100
    charts.in_dates(panels[-1], from_s - margin_s, to_s + margin_s)
    return charts.finished(panels, "The attempts", caption)


def _moments(attempt: ReviewedAttempt) -> list[float]:
    """Its launch, its first work, the end of its kept work, and the end of its lost work."""
    lost = attempt.losses_s
    kept_s = (
        attempt.productive_s + lost["save_blocked"] + lost["save_slowdown"] + lost["unaccounted"]
    )
    moments = attempt.start_s + np.cumsum([0, lost["restore"], kept_s, lost["rework"]])
    return list(in_days(np.minimum(moments, attempt.end_s)))


def _bars(axes: Axes, attempts: Sequence[ReviewedAttempt]) -> None:
    moments = np.array(list(map(_moments, attempts)))
    whole = in_days([attempts[0].start_s, attempts[-1].end_s])
    axes.broken_barh([(whole[0], np.ptp(whole))], (0.35, 0.3), color=GREY, lw=0, label="Downtime")
    for part, (label, colour) in enumerate(
        [("Restore", ORANGE), ("Kept work, with its saves", _WORK), ("Rework", RED)]
    ):
        spans = [(each[part], each[part + 1] - each[part]) for each in moments]
        axes.broken_barh(spans, (0, 1), color=colour, lw=0, label=label)
    for cause, marker in _MARKERS.items():
        if ends := [each.end_s for each in attempts if each.cause == cause]:
            label = f"{cause.capitalize()} ({len(ends):,})"
            axes.plot(in_days(ends), [1.3] * len(ends), marker, color=INK, ms=5, mew=0, label=label)
    axes.set(ylim=(-0.1, 1.6), yticks=[])
    axes.spines["left"].set_visible(False)


def _steps(axes: Axes, attempts: Sequence[ReviewedAttempt]) -> None:
    kept: list[tuple[float, float]] = []
    lost: list[tuple[float, float]] = []
    for each in attempts:
        if each.last_step is not None:
            _, began, saved, ended = _moments(each)
            first = each.first_step or 0
            step = max(each.kept_step or 0, first)
            kept += [(began, first), (saved, step), (np.nan, np.nan)]
            lost += [(saved, step), (ended, each.last_step), (np.nan, np.nan)] * (
                each.last_step > step
            )
    for points, colour in ((kept, charts.GREEN), (lost, RED)):
        if points:
            axes.plot(*np.transpose(points), color=colour, linewidth=1.8)
    axes.set_ylabel("Step")
    charts.in_counts(axes.yaxis)


def _by_period(
    panels: Sequence[Axes], attempts: Sequence[ReviewedAttempt], edges: Sequence[float]
) -> None:
    above, below = panels
    ends = np.maximum.accumulate([edges[0], *(each.end_s for each in attempts)])
    parts = {"productive": [each.productive_s for each in attempts]}
    parts |= {name: [e.losses_s[loss] for e in attempts] for loss, name in worded.PARTS.items()}
    summed = [np.diff(np.interp(edges, ends, np.cumsum([0, *each]))) for each in parts.values()]
    shares = summed / np.maximum(np.sum(summed, axis=0), 1e-9)
    above.stackplot(
        in_days(edges),
        np.c_[shares, shares[:, -1]],
        step="post",
        labels=[each.capitalize() for each in parts],
        colors=[_WORK, *_COLOURS.values()],
        linewidth=0,
    )
    above.set(ylim=(0, 1), ylabel="Share of wall time")
    charts.in_percent(above.yaxis)
    counts, _ = np.histogram([each.end_s for each in attempts if each.cause], edges)
    below.stairs(counts, in_days(edges), color=INK)
    below.set(ylim=(0, 1.1 * max(counts.max(), 1)), ylabel="Interruptions")
    charts.in_counts(below.yaxis)


def losses(review: Review) -> Chart:
    (axes,) = charts.panels(2.3)
    shares = [review.losses[each] for each in _COLOURS]
    bars = axes.barh(range(len(shares)), shares, 0.66, color=list(_COLOURS.values()))
    hours = review.gpu_hours_lost
    labels = [
        f"{review.losses[each]:.2%}, {format_duration(review.losses_s[each])}"
        + (f", {format_number(round(hours[each], 3))} GPU-hours" if hours else "")
        if review.losses_s[each]
        else "none"
        for each in _COLOURS
    ]
    axes.bar_label(bars, labels, padding=4, fontsize=9)
    charts.name_rows(axes, [worded.PARTS[each].capitalize() for each in _COLOURS])
    axes.set(xlim=(0, 1.55 * max(shares) or 0.01), xlabel="Share of wall time")
    charts.in_percent(axes.xaxis)
    caption = f"The other {review.goodput:.2%} of {format_duration(review.wall_s)} was productive."
    return charts.finished([axes], "Where the time went", caption)
