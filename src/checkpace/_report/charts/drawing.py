"""Sets up Matplotlib for a page that is read on a screen or printed without colour."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib import dates, style, ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from checkpace._core.vocabulary import DAY, HOUR, MINUTE
from checkpace._core.wording import format_duration
from checkpace._report.layout import printable, shortened
from checkpace._report.view import Chart

# Okabe and Ito's colours, which stay apart under every kind of colour blindness.
BLUE = "#0072b2"
ORANGE = "#e69f00"
GREEN = "#009e73"
RED = "#d55e00"
PURPLE = "#cc79a7"
SKY = "#56b4e9"
INK = "#1d2430"
GREY = "#6b7482"
PALE = "#d9dde3"
CAUSE_COLOURS = {"hardware": RED, "preemption": BLUE, "crash": PURPLE}

_WIDTH_IN = 8.4
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "checkpace",
    # A job named "$x$" is no formula.
    "text.parse_math": False,
    # Without the others, the layout is made for the bundled DejaVu, which is the widest.
    "font.sans-serif": ["Arial", "Liberation Sans", "Helvetica", "DejaVu Sans"],
    "font.size": 10,
    "text.color": INK,
    "axes.edgecolor": GREY,
    "axes.labelcolor": INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eceef1",
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "hatch.linewidth": 0.6,
}
_ROUND_TIMES_S = np.array(
    [
        *(count * 10.0**power for power in range(-6, 1) for count in (1, 2, 5)),
        *(15, 30),
        *(count * MINUTE for count in (1, 2, 5, 15, 30)),
        *(count * HOUR for count in (1, 2, 4, 8)),
        *(count * DAY * 10.0**power for power in range(12) for count in (1, 2, 5)),
    ]
)
_SHORT_RUN_S = 600
_EARLIEST_DATE_S = 1e8
"""A log with earlier times than this counts from its own start, and has no dates."""


@contextmanager
def styled() -> Iterator[None]:
    """Apply the page's style over Matplotlib's defaults, as a user's settings might call LaTeX."""
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        # The browser draws the text, and has fonts for the scripts that Matplotlib lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def panels(height_in: float, rows: int = 1, columns: int = 1, **options: Any) -> list[Axes]:
    """Start a chart as wide as the page, and give its panels."""
    figure = Figure(figsize=(_WIDTH_IN, height_in), layout="constrained")
    return list(figure.subplots(rows, columns, squeeze=False, **options).flat)


def finished(panels: Sequence[Axes], title: str, caption: str, legend_columns: int = 4) -> Chart:
    """Add one legend for all the panels, and turn the chart into SVG."""
    figure = panels[0].figure
    assert isinstance(figure, Figure)
    entries: dict[str, Artist] = {}
    for axes in panels:
        handles, labels = axes.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
    if entries:
        handles, labels = list(entries.values()), list(entries)
        figure.legend(handles, labels, loc="outside lower center", ncols=legend_columns)
    image = io.BytesIO()
    # Without metadata, the same document always gives the same bytes.
    figure.savefig(
        image, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
    )
    return Chart(title, caption, image.getvalue())


def name_rows(axes: Axes, names: Sequence[str]) -> None:
    """Give the panel a row for each name, from the top, and shade every other row."""
    axes.set_yticks(range(len(names)), [shortened(printable(name), 32) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="y", visible=False)
    for row in range(1, len(names), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#f6f7f9", linewidth=0, zorder=0)


def in_percent(axis: Axis) -> None:
    """Label an axis of shares in percent."""
    axis.set_major_formatter(lambda share, _: f"{share * 100:.6g}%")


def in_counts(axis: Axis) -> None:
    """Put an axis' ticks at whole numbers."""
    axis.set_major_locator(ticker.MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    axis.set_major_formatter(lambda count, _: f"{count:,.0f}")


def _tick_label(time_s: float) -> str:
    if time_s >= 30 * DAY:
        return f"{time_s / DAY:,.0f}d"
    return f"{time_s * 1000:g}ms" if 0 < time_s < 0.1 else format_duration(time_s)


def in_durations(axis: Axis, most: int = 9) -> None:
    """Put ticks at round times. Call this once the axis has its scale and its limits."""
    low, high = axis.get_view_interval()
    if axis.get_scale() == "log":
        ticks = _ROUND_TIMES_S[(low <= _ROUND_TIMES_S) & (high >= _ROUND_TIMES_S)]
        if len(ticks) > most:
            ticks = ticks[:: math.ceil(len(ticks) / most)]
        if len(ticks) < 2:
            ticks = np.geomspace(low, high, 4)
    else:
        step = min(_ROUND_TIMES_S[_ROUND_TIMES_S * (most - 1) >= high - low], default=high - low)
        ticks = np.arange(math.ceil(low / step), math.floor(high / step) + 1) * step
    axis.set_major_locator(ticker.FixedLocator(ticks.tolist()))
    axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter(lambda time_s, _: _tick_label(time_s) if time_s else "0")


def in_days(times_s: ArrayLike) -> Any:
    """Turn Unix times into positions on an axis that `in_dates` labels."""
    return np.asarray(times_s, float) / DAY


def in_dates(axes: Axes, from_s: float, to_s: float) -> None:
    """Make the horizontal axis span these Unix times, and label it with dates in UTC."""
    axes.set_xlim(from_s / DAY, max(to_s, from_s + 5) / DAY)
    if from_s < _EARLIEST_DATE_S:
        axes.xaxis.set_major_formatter(lambda days, _: _tick_label(days * DAY) if days > 0 else "0")
        return
    if to_s - from_s < _SHORT_RUN_S:
        axes.set_xlabel("Time of day, with the seconds between the minutes")
    locator = dates.AutoDateLocator(minticks=3, maxticks=8, tz="UTC")  # type: ignore[no-untyped-call]
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, tz="UTC"))  # type: ignore[no-untyped-call]
