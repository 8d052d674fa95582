"""Matplotlib, set up for a page that is read on a screen or printed without colour."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib import dates, style, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from checkpace._core.vocabulary import DAY, HOUR, MINUTE
from checkpace._core.wording import format_duration
from checkpace._report.common import shortened
from checkpace._report.html.parts import Chart
from checkpace._report.layout import printable

# Okabe and Ito's colours, which stay apart under every kind of colour blindness.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#d55e00",
    "#cc79a7",
    "#56b4e9",
)
INK, GREY, PALE = "#1d2430", "#6b7482", "#d9dde3"
CAUSE_COLOURS = {"hardware": RED, "preemption": BLUE, "crash": PURPLE}

_WIDTH_IN = 8.4
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "checkpace",
    # A job named "$x$" is no formula.
    "text.parse_math": False,
    # Room is made for the bundled DejaVu where the others are absent, and it is the widest.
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
_ROUND_S = np.array(
    [
        *(count * 10.0**power for power in range(-6, 1) for count in (1, 2, 5)),
        *(15, 30),
        *(count * MINUTE for count in (1, 2, 5, 15, 30)),
        *(count * HOUR for count in (1, 2, 4, 8)),
        *(count * DAY * 10.0**power for power in range(12) for count in (1, 2, 5)),
    ]
)
_SHORT_S = 600
_EARLIEST_DATE_S = 1e8


@contextmanager
def styled() -> Iterator[None]:
    """Matplotlib's defaults come first, as the user's own settings might call LaTeX."""
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        # The browser draws the text, and has fonts for the scripts that Matplotlib lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def panels(height_in: float, rows: int = 1, columns: int = 1, **options: Any) -> list[Axes]:
    sheet = Figure(figsize=(_WIDTH_IN, height_in), layout="constrained")
    return list(sheet.subplots(rows, columns, squeeze=False, **options).flat)


def finished(axes: Sequence[Axes], title: str, caption: str, legend_columns: int = 4) -> Chart:
    sheet = axes[0].figure
    assert isinstance(sheet, Figure)
    entries = {
        label: handle
        for each in axes
        for handle, label in zip(*each.get_legend_handles_labels(), strict=True)
    }
    if entries:
        sheet.legend(entries.values(), entries, loc="outside lower center", ncols=legend_columns)
    image = io.BytesIO()
    sheet.savefig(
        image, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
    )
    return Chart(title, caption, image.getvalue())


def name_rows(axes: Axes, names: Sequence[str]) -> None:
    """A row for each name, from the top."""
    axes.set_yticks(range(len(names)), [shortened(printable(each), 32) for each in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="y", visible=False)
    for row in range(1, len(names), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#f6f7f9", linewidth=0, zorder=0)


def in_percent(axis: Axis) -> None:
    axis.set_major_formatter(lambda share, _: f"{share * 100:.6g}%")


def in_counts(axis: Axis) -> None:
    axis.set_major_locator(ticker.MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    axis.set_major_formatter(lambda count, _: f"{count:,.0f}")


def duration(time_s: float) -> str:
    if time_s >= 30 * DAY:
        return f"{time_s / DAY:,.0f}d"
    return f"{time_s * 1000:g}ms" if 0 < time_s < 0.1 else format_duration(time_s)


def in_durations(axis: Axis, most: int = 9) -> None:
    """Ticks at round times. Call it once the axis has its scale and its limits."""
    low, high = axis.get_view_interval()
    if axis.get_scale() == "log":
        ticks = _ROUND_S[(low <= _ROUND_S) & (high >= _ROUND_S)]
        ticks = ticks[:: math.ceil(len(ticks) / most)] if len(ticks) > 1 else ticks
        if len(ticks) < 2:
            ticks = np.geomspace(low, high, 4)
    else:
        step = min(_ROUND_S[_ROUND_S * (most - 1) >= high - low], default=high - low)
        ticks = np.arange(math.ceil(low / step), math.floor(high / step) + 1) * step
    axis.set_major_locator(ticker.FixedLocator(ticks.tolist()))
    axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter(lambda time_s, _: duration(time_s) if time_s else "0")


def in_days(times_s: ArrayLike) -> Any:
    """Unix times as positions on an axis that `in_dates` labels."""
    return np.asarray(times_s, float) / DAY


def in_dates(axes: Axes, from_s: float, to_s: float) -> None:
    axes.set_xlim(from_s / DAY, max(to_s, from_s + 5) / DAY)
    if from_s < _EARLIEST_DATE_S:
        # Such a log counts from its own start.
        axes.xaxis.set_major_formatter(lambda days, _: duration(days * DAY) if days > 0 else "0")
        return
    if to_s - from_s < _SHORT_S:
        axes.set_xlabel("Time of day, with the seconds between the minutes")
    locator = dates.AutoDateLocator(minticks=3, maxticks=8, tz="UTC")  # type: ignore[no-untyped-call]
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, tz="UTC"))  # type: ignore[no-untyped-call]
