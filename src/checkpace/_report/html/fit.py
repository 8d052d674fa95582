"""A fit, for the page."""

from functools import partial

from checkpace._core.documents.fit import Fit
from checkpace._core.wording import counted, format_duration, listing
from checkpace._report import common
from checkpace._report import fit as worded
from checkpace._report.html import fit_charts, segments
from checkpace._report.html.parts import Tile, View, figures


def of_fit(fit: Fit) -> View:
    tiles = []
    for name, cause in fit.causes.items():
        events, spread = counted(cause.events, "event"), common.mean_time_range(cause.mtbf)
        if spread:
            every = f"every {common.mean_time(cause.mtbf)}"
            tiles.append(Tile(name.capitalize(), every, f"95%: {spread}; {events}"))
        else:
            tiles.append(Tile(name.capitalize(), events))
    burn_in = (
        f"A crash within {format_duration(fit.inputs.burn_in_s)} of a launch is a start-up error, "
        "and does not count."
    )
    return View(
        title="How often jobs are interrupted",
        decision=list(worded.headline(fit)),
        tiles=tiles,
        pictures=[fit_charts.survival(fit), fit_charts.by_segment(fit), fit_charts.over_time(fit)],
        details=[
            *(figures("", rows) for rows in worded.rate_tables(fit)),
            segments.table(partial(worded.segment_row, fit), fit.segments),
        ],
        notes=[*worded.remarks(fit), ("Log", common.row_sentences(fit.rows))],
        method=[
            "An attempt is one uninterrupted run of a job. Each cause "
            f"({listing(fit.inputs.causes)}) is fitted apart: its mean time is the time at risk "
            "over its events. Attempts that ended as planned add time and no event.",
            *[burn_in]
            * bool("crash" in fit.causes and fit.inputs.burn_in_s and not fit.inputs.fleet),
            "The 95% intervals are those of a Poisson count, widened where one fault ends several "
            "jobs or faults come in bursts. A log shows only what the scheduler saw, so a hang "
            "that someone cancelled is not counted.",
        ],
    )
