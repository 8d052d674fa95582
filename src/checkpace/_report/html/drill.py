"""A recovery receipt, for the page."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes

from checkpace._core.documents.drill import Receipt, Recovery, Verdict
from checkpace._report import drill as worded
from checkpace._report.html import charts
from checkpace._report.html.bench import sampled
from checkpace._report.html.parts import (
    MOST_ROWS,
    Cell,
    Chart,
    Table,
    Tile,
    Tone,
    View,
    figures,
    some_of,
)

_TONES: dict[Verdict, Tone] = {"passed": "good", "failed": "bad", "inconclusive": "unsure"}
_LOOKS = tuple(
    zip(
        (charts.BLUE, charts.RED, charts.GREEN, charts.ORANGE, charts.PURPLE, charts.SKY),
        "os^vDP",
        strict=True,
    )
)
_MOST_MARKERS = 30


def of_drill(receipt: Receipt) -> View:
    return View(
        title="Whether the job recovers",
        decision=list(worded.headline(receipt)),
        tone=_TONES[receipt.verdict],
        tiles=list(_tiles(receipt)),
        pictures=[_checks(receipt), _losses(receipt)],
        details=[figures("Interruptions", list(map(worded.recovery_row, receipt.recoveries)))],
        notes=[("Drilled", [f"{receipt.started_at:%Y-%m-%d}."]), *worded.remarks(receipt)],
        method=[
            "The command ran without interruption, as a reference. It was then interrupted and "
            "launched again, and what followed was held against the reference. This proves "
            "recovery for this command, on this machine and storage, at the moments tried."
        ],
    )


def _tiles(receipt: Receipt) -> Iterator[Tile]:
    passed = sum(each.verdict == "passed" for each in receipt.checks)
    yield Tile("Checks passed", f"{passed} of {len(receipt.checks)}")
    if receipt.restores_s:
        yield sampled("A restore takes", receipt.restores_s)
    if found := receipt.notices:
        spread = f"95%: {found.low:.0%} to {found.high:.0%}"
        yield Tile("Notices saved in time", f"{found.saved} of {found.sent}", spread)


def _checks(receipt: Receipt) -> Table:
    rows = [
        [
            Cell(each.name),
            Cell(mark=(each.verdict, _TONES[each.verdict])),
            Cell(each.detail, output=each.output),
        ]
        for each in receipt.checks[:MOST_ROWS]
    ]
    return Table("The checks", ["Check", "Verdict", "What was seen"], rows)


def _gaps(recovery: Recovery, reference: dict[int, float]) -> list[tuple[int, float]]:
    return [(step, loss - reference[step]) for step, loss in recovery.losses if step in reference]


def _losses(receipt: Receipt) -> Chart | None:
    if not (reference := dict(receipt.reference.losses)):
        return None
    panels = above, below = charts.panels(4.8, rows=2, sharex=True, height_ratios=(2, 1))
    above.plot(*zip(*reference.items(), strict=True), color=charts.PALE, lw=4, label="Reference")
    followed = [(number, e) for number, e in enumerate(receipt.recoveries, 1) if e.losses]
    # Where not all can be drawn, none that strayed may be left out for one that did not.
    followed.sort(key=lambda e: -max((abs(gap) for _, gap in _gaps(e[1], reference)), default=0))
    shown = sorted(followed[: len(_LOOKS)], key=lambda each: each[0])
    for (number, recovery), (colour, marker) in zip(shown, _LOOKS, strict=False):
        label = f"{number}. After the {recovery.kind} at step {recovery.at_step:,}"
        _line(above, list(recovery.losses), colour, marker, label)
        _line(below, _gaps(recovery, reference), colour, marker, label)
        above.axvline(recovery.at_step, color=colour, linewidth=1, linestyle=":")
    if noise := receipt.reference.noise:
        below.axhspan(-noise, noise, color=charts.PALE, lw=0, label="Noise between references")
    if not noise and not any(gap for _, each in shown for _, gap in _gaps(each, reference)):
        below.set_yticks([0], ["identical"])
    above.set_ylabel("Training loss")
    below.set(xlabel="Step", ylabel="Less the reference")
    charts.in_counts(below.xaxis)
    caption = (
        "A job that recovers fully lies on the reference. Dotted lines mark the interruptions. "
        + some_of(len(shown), len(followed)).replace("These are", "Those furthest from it are")
    )
    return charts.finished(panels, "Loss against the reference", caption, legend_columns=3)


def _line(
    axes: Axes, points: list[tuple[int, float]], colour: str, marker: str, label: str
) -> None:
    if points:
        every = len(points) // _MOST_MARKERS + 1
        steps, values = np.transpose(points)
        axes.plot(
            steps, values, marker=marker, markevery=every, ms=3.5, lw=1, color=colour, label=label
        )
