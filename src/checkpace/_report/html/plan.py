"""A plan and a replay, for the page."""

from collections.abc import Callable, Iterable, Iterator

from checkpace._core.documents.plan import Plan, Replay, Scenario
from checkpace._core.wording import format_duration, format_job_size, format_number
from checkpace._planning.losses import LossModel
from checkpace._planning.outlook import stored_model
from checkpace._report import common
from checkpace._report import plan as worded
from checkpace._report import replay as replayed
from checkpace._report.html import charts, plan_charts, segments
from checkpace._report.html.parts import Chart, Tile, Tone, View, figures
from checkpace._report.plan_notes import plan_notes

_MOST_NAMED = 12
_TERMS = (
    "A loss is a share of wall time that is not productive, and goodput is what is left. The "
    "interval is the productive time between two checkpoints."
)
_FROM_A_LOG = (
    "That must hold at both ends of the failure rate's 95% interval, and under every reading of "
    "the log. If no interval does, the one whose worst excess loss is least is adopted. Each is "
    "then replayed on the log's attempts of about the job's size, and none is promised more than "
    "half a point above that."
)
_AS_TYPED = "The choice is then made again at half and at twice the failure rate."
_MODELS = {
    "first-order": "The loss is Young's (1974) first-order formula, which holds for small losses.",
    "exact": "The loss is exact for interruptions that come at a constant rate.",
    "empirical": "The loss follows the risk at each age, weighed by how long attempts lived.",
}


def of_plan(plan: Plan) -> View:
    assert plan.mtbf
    model = stored_model(plan)
    tolerance, job = common.tolerance(plan.inputs.tolerance), plan.inputs.job
    return View(
        title="How often to checkpoint" + (f" on {format_job_size(*job)}" if job else ""),
        decision=[*worded.headline(plan), *_for_the_payer(plan, model)],
        tone=_tone(plan),
        tiles=list(_tiles(plan)),
        pictures=[
            figures("The schedule", worded.schedule_rows(plan)),
            *plan_charts.pictures(plan, model),
            figures(
                "What would help most",
                worded.improvement_rows(plan),
                left=["Assuming that", "To plan for it"],
            ),
        ],
        details=[
            figures("Candidates", worded.candidate_rows(plan), left=[""]),
            segments.table(worded.segment_row, plan.segments),
        ],
        notes=plan_notes(plan),
        method=[
            _TERMS,
            _MODELS[plan.model or "exact"],
            f"Limits rule out intervals first. Of the rest, the longest within {tolerance} of the "
            "lowest loss is adopted, as it is easiest on storage, unless the current one is that "
            "close too.",
            _FROM_A_LOG if plan.fit else _AS_TYPED,
            common.about_segments(plan.segments),
        ],
    )


def _tone(plan: Plan) -> Tone:
    """Give the tone before the page takes the findings into account."""
    if not plan.expected:
        return "bad"
    return "unsure" if plan.fit and not (plan.sensitivity and plan.sensitivity.holds) else "good"


def _ends(plan: Plan) -> tuple[str, list[Scenario]]:
    """The plan at a higher and a lower failure rate, where both are known."""
    found = {each.name: each for each in plan.sensitivity.scenarios} if plan.sensitivity else {}
    if "high" in found:
        return "95%", [found["low"], found["high"]]
    if "half" in found:
        return "at twice or half the failure rate", [found["half"], found["double"]]
    return "", []


def _between(why: str, ends: Iterable[float], spelled: Callable[[float], str]) -> str:
    return f"{why}: {' to '.join(map(spelled, sorted(ends)))}" if why else ""


def _for_the_payer(plan: Plan, model: LossModel) -> Iterator[str]:
    if not (plan.expected and plan.interval_s):
        return
    yield worded.fixed_alternative(plan)
    longer = plan.interval_s > 1.05 * (plan.optimum_s or 0) and not plan.schedule_s
    if longer and not (plan.keeps_current or (plan.optimum and plan.optimum.rejected_by)):
        yield "A longer interval than the best was chosen, as it is easier on storage."
    hours, current_s = plan.bill and plan.bill.gained_gpu_hours_per_day, plan.inputs.current_s
    if hours and hours > 0 and current_s and plan.gain:
        why, ends = _ends(plan)
        added = current.added_loss if (current := plan.candidate(current_s)) else 0
        gains = (model.at_mtbf(e.mtbf_s).total(current_s) + added - e.total_loss for e in ends)
        spread = _between(why, (hours * each / plan.gain for each in gains), _signed)
        price = plan.inputs.gpu_price
        sentence = f"The change gains about {format_number(hours)} GPU-hours a day"
        if spread:
            sentence += f" ({spread})"
        if price:
            sentence += f", worth {format_number(hours * price)} a day at your price"
        yield f"{sentence}."
    if plan.improvements and plan.improvements[0].gain:
        yield f"What would help most? {worded.worth(plan.improvements[0])}."


def _signed(hours: float) -> str:
    return f"-{format_number(-hours)}" if hours < 0 else format_number(hours)


def _tiles(plan: Plan) -> Iterator[Tile]:
    if (expected := plan.expected) and plan.interval_s:
        current_s = plan.inputs.current_s
        now = f"now {format_duration(current_s)}" if current_s else ""
        yield Tile(
            "Interval", "a schedule" if plan.schedule_s else format_duration(plan.interval_s), now
        )
        why, ends = _ends(plan)
        spread = _between(why, (max(1 - each.total_loss, 0) for each in ends), common.percent)
        if plan.readings:
            spread = "across the readings of the log"
        yield Tile("Expected goodput", worded.goodput_range(plan), spread or "or better")
        if plan.bill and (hours := plan.bill.gpu_hours_lost_per_day):
            spread = _between(
                why, (hours * e.total_loss / expected.total_loss for e in ends), format_number
            )
            yield Tile("GPU-hours lost a day", format_number(hours), spread or "or fewer")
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
    for each in replay.candidates if len(at) <= _MOST_NAMED else ():
        # Upright, as neighbouring intervals may lie close together.
        point = (each.interval_s, each.total_loss_high or each.total_loss)
        name = format_duration(each.interval_s) + ", planned" * (
            each.interval_s == replay.planned_interval_s
        )
        axes.annotate(name, point, (0, 4), textcoords="offset points", ha="center", rotation=90)
    axes.margins(y=0.35)
    axes.set(xscale="log", xlim=(min(at) / 1.5, max(at) * 1.5), ylim=(0, None))
    axes.set(xlabel="Interval between checkpoints", ylabel="Share of wall time lost")
    charts.in_durations(axes.xaxis)
    charts.in_percent(axes.yaxis)
    return charts.finished([axes], "Replayed loss against interval", "Lines are 95% ranges.")
