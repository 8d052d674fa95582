"""A plan and a replay, for the page."""

from collections.abc import Iterator

from checkpace._core.documents.plan import Plan, Replay
from checkpace._core.wording import figure, span
from checkpace._report import common
from checkpace._report import plan as worded
from checkpace._report import replay as replayed
from checkpace._report.html import charts, plan_charts, segments
from checkpace._report.html.parts import Chart, Tile, Tone, View, figures
from checkpace._report.plan_notes import plan_notes

_TERMS = (
    "A loss is a share of wall time that is not productive, and goodput is what is left. The "
    "interval is the productive time between two checkpoints."
)
_MODELS = {
    "first-order": "The loss is Young's (1974) first-order formula, which holds for small losses.",
    "exact": "The loss is exact for interruptions that come at a constant rate.",
    "empirical": "The loss follows the fitted risk at each age of an attempt.",
}


def of_plan(plan: Plan) -> View:
    tolerance = f"{plan.inputs.tolerance * 100:g} points"
    return View(
        title="How often to checkpoint",
        decision=[*worded.headline(plan), *_gain(plan)],
        tone=_tone(plan),
        tiles=list(_tiles(plan)),
        pictures=list(plan_charts.pictures(plan)),
        details=[
            figures("The schedule", worded.schedule_rows(plan)),
            figures("Candidates", worded.candidate_rows(plan), left=[""]),
            segments.table(worded.segment_row, plan.segments),
        ],
        notes=plan_notes(plan),
        method=[
            _TERMS,
            _MODELS[plan.model or "exact"],
            f"Limits rule out intervals first. Of the rest, the longest within {tolerance} of the "
            "lowest loss is adopted, as it is easiest on storage, unless the current one is that "
            "close too. The choice is then made again at a lower and a higher failure rate.",
        ],
    )


def _tone(plan: Plan) -> Tone:
    if not plan.expected:
        return "bad"
    unsure = plan.fit and not (plan.sensitivity and plan.sensitivity.holds)
    return "unsure" if unsure or worded.is_provisional(plan) else "good"


def _gain(plan: Plan) -> Iterator[str]:
    hours = plan.bill and plan.bill.gained_gpu_hours_per_day
    if hours and hours > 0:
        price = plan.inputs.gpu_price
        worth = f", worth {hours * price:,.2f} at your price" if price else ""
        yield f"The change gains {figure(hours)} GPU-hours a day{worth}."


def _tiles(plan: Plan) -> Iterator[Tile]:
    if plan.expected and plan.interval_s:
        current_s = plan.inputs.current_s
        now = f"now {span(current_s)}" if current_s else ""
        yield Tile("Interval", "a schedule" if plan.schedule_s else span(plan.interval_s), now)
        ends = {each.name: each for each in plan.sensitivity.scenarios} if plan.sensitivity else {}
        losses = [ends[e].total_loss for e in ("low", "high", "half", "double") if e in ends]
        why = "95%" if "high" in ends else "at twice and half the rate"
        goodputs = [common.percent(max(1 - each, 0)) for each in losses]
        sure = f"{why}: {' to '.join(goodputs)}" if len(losses) == 2 else "or better"
        yield Tile("Expected goodput", worded.goodput(plan.expected), sure)
        if plan.bill and (hours := plan.bill.gpu_hours_lost_per_day):
            ends_h = (figure(hours * e / plan.expected.total_loss) for e in reversed(losses))
            sure = f"{why}: {' to '.join(ends_h)}" if len(losses) == 2 else "or fewer"
            yield Tile("GPU-hours lost a day", figure(hours), sure)
    spread = common.mean_time_range(plan.mtbf)
    sure = f"95%: {spread}" if spread else "none in the log" if plan.fit else "as given"
    yield Tile("Time between interruptions", common.mean_time(plan.mtbf), sure)


def of_replay(replay: Replay) -> View:
    return View(
        title="What the intervals would have lost",
        decision=list(replayed.headline(replay)),
        pictures=[_replayed(replay)],
        details=[
            figures("Candidates", replayed.candidate_rows(replay), left=[""]),
            figures("How sure", replayed.spread_rows(replay)),
        ],
        notes=replayed.remarks(replay),
        method=[
            _TERMS,
            "A replay uses no fitted model: each interval is tried on the attempts that really "
            "ran. The ranges come from resampling blocks of neighbouring attempts.",
        ],
    )


def _replayed(replay: Replay) -> Chart:
    (axes,) = charts.panels(3.6)
    for label, marker, colour, found in (
        ("A fixed interval", "o", charts.INK, lambda e: not (e.schedule_s or e.rejected_by)),
        ("The plan's schedule, at its mean", "D", charts.GREEN, lambda e: e.schedule_s),
        ("Ruled out by a limit", "x", charts.GREY, lambda e: e.rejected_by and not e.schedule_s),
    ):
        if shown := list(filter(found, replay.candidates)):
            at = [each.interval_s for each in shown]
            axes.plot(at, [e.total_loss for e in shown], marker, color=colour, label=label)
            lows = [each.total_loss_low or each.total_loss for each in shown]
            highs = [each.total_loss_high or each.total_loss for each in shown]
            axes.vlines(at, lows, highs, color=colour, linewidth=1)
    at = [each.interval_s for each in replay.candidates]
    axes.set(xscale="log", xlim=(min(at) / 1.5, max(at) * 1.5), ylim=(0, None))
    axes.set(xlabel="Interval between checkpoints", ylabel="Share of wall time lost")
    charts.in_durations(axes.xaxis)
    charts.in_percent(axes.yaxis)
    return charts.finished([axes], "Replayed loss against interval", "Lines are 95% ranges.")
