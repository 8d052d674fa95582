"""Draws a drill's training loss after each interruption, against the reference run's."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

from checkpace._core.documents.drill import Receipt, Recovery
from checkpace._report.charts import drawing
from checkpace._report.charts.drawing import BLUE, GREEN, ORANGE, PALE, PURPLE, RED, SKY
from checkpace._report.view import Chart

_COLOURS_AND_MARKERS = (
    (BLUE, "o"),
    (RED, "s"),
    (GREEN, "^"),
    (ORANGE, "v"),
    (PURPLE, "D"),
    (SKY, "P"),
)
_MOST_MARKERS = 30


def drill_charts(receipt: Receipt) -> Iterator[Chart]:
    """Draw the losses, if the job reported any."""
    reference = dict(receipt.reference.losses)
    if not reference:
        return
    above, below = drawing.panels(4.8, rows=2, sharex=True, height_ratios=(2, 1))
    above.plot(list(reference), list(reference.values()), color=PALE, lw=4, label="Reference")

    recoveries = {
        number: recovery for number, recovery in enumerate(receipt.recoveries, 1) if recovery.losses
    }
    gaps = {number: _gaps(recovery, reference) for number, recovery in recoveries.items()}
    widest = {number: max((abs(gap) for _, gap in gaps[number]), default=0) for number in gaps}
    # If not all can be drawn, one that departs from the reference must not be the one left out.
    furthest = sorted(recoveries, key=lambda number: -widest[number])[: len(_COLOURS_AND_MARKERS)]
    for number, (colour, marker) in zip(sorted(furthest), _COLOURS_AND_MARKERS, strict=False):
        recovery = recoveries[number]
        label = f"{number}. After the {recovery.kind} at step {recovery.at_step:,}"
        _plot_line(above, recovery.losses, colour, marker, label)
        _plot_line(below, gaps[number], colour, marker, label)
        above.axvline(recovery.at_step, color=colour, linewidth=1, linestyle=":")

    if noise := receipt.reference.noise:
        below.axhspan(-noise, noise, color=PALE, lw=0, label="Noise between references")
    elif not any(widest.values()):
        below.set_yticks([0], ["identical"])
    above.set_ylabel("Training loss")
    below.set(xlabel="Step", ylabel="Less the reference")
    drawing.in_counts(below.xaxis)
    caption = (
        "A job that recovers fully lies on the reference. Dotted lines mark the interruptions."
    )
    if len(furthest) < len(recoveries):
        caption += (
            f" Of {len(recoveries):,} recoveries, the {len(furthest)} furthest from the reference "
            "are drawn. The document has them all."
        )
    yield drawing.finished([above, below], "Loss against the reference", caption, legend_columns=3)


def _gaps(recovery: Recovery, reference: Mapping[int, float]) -> list[tuple[int, float]]:
    """Give each step's loss less the reference's at that step."""
    return [(step, loss - reference[step]) for step, loss in recovery.losses if step in reference]


def _plot_line(
    axes: Axes, points: Sequence[tuple[int, float]], colour: str, marker: str, label: str
) -> None:
    if points:
        every = len(points) // _MOST_MARKERS + 1
        steps, values = np.transpose(points)
        axes.plot(
            steps, values, marker=marker, markevery=every, ms=3.5, lw=1, color=colour, label=label
        )
