"""Draws every sample of a benchmark."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes

from checkpace._core.wording import format_seconds
from checkpace._report.charts import drawing
from checkpace._report.charts.drawing import BLUE, INK
from checkpace._report.view import Chart
from checkpace._report.views.measured import Series


def samples_chart(title: str, groups: Mapping[str, Series]) -> Chart:
    """Draw a panel for each group, with a row of dots for each of its timings."""
    heights = [len(series) + 0.5 for series in groups.values()]
    height_in = 0.4 + 0.6 * len(heights) + 0.16 * sum(heights)
    panels = drawing.panels(height_in, rows=len(heights), height_ratios=heights)
    for axes, (name, series) in zip(panels, groups.items(), strict=True):
        axes.set_title(name)
        _plot_series(axes, series)
    return drawing.finished(panels, title, "Shorter is better. Each scale starts at zero.")


def _plot_series(axes: Axes, series: Series) -> None:
    for row, (_, timing) in enumerate(series):
        # A row's dots go from the first run at its top to the last at its bottom. That shows a
        # drift, and keeps equal times apart.
        heights = row + np.linspace(-0.3, 0.3, len(timing.samples) + 2)[1:-1]
        axes.plot(
            timing.samples, heights, "o", color=BLUE, ms=3.5, alpha=0.6, mew=0, label="One run"
        )
        axes.plot(timing.median, row, "|", color=INK, ms=11, mew=1.6, label="Median")
    drawing.name_rows(axes, [name for name, _ in series])
    axes.set_xlim(0, 1.04 * max(timing.max for _, timing in series))
    axes.xaxis.set_major_formatter(lambda time_s, _: format_seconds(time_s) if time_s > 0 else "0")
