"""What stands behind a plan, and what it costs, in sentences."""

from collections.abc import Iterator

from checkpace._core.documents.plan import Plan, PlannedReading, Scenario
from checkpace._core.wording import (
    counted,
    format_bytes,
    format_duration,
    format_job_size,
    format_number,
    listing,
)
from checkpace._report import common

_SCENARIOS = {
    "low": "At the low end",
    "high": "At the high end",
    "half": "At half the mean time",
    "double": "At twice the mean time",
    "without_crashes": "Without crashes",
}


def plan_notes(plan: Plan) -> list[tuple[str, Iterator[str]]]:
    return [
        ("Choice", _choice(plan)),
        ("Failures", _failures(plan)),
        ("How sure", _sureness(plan)),
        ("Replay", _replay(plan)),
        ("Costs", common.cost_sentences(plan.inputs, plan.downtime_s)),
        ("Schedule", _schedule(plan)),
        ("Notices", _notices(plan)),
        ("Time limit", _time_limit(plan)),
        ("Compute", _compute(plan)),
        ("Storage", _storage(plan)),
        ("Bad loads", _load_risk(plan)),
        ("Money", _money(plan)),
        ("Log", common.row_sentences(plan.fit.rows) if plan.fit else iter(())),
    ]


def _choice(plan: Plan) -> Iterator[str]:
    if not (plan.interval_s and plan.optimum):
        return
    best = f"The best {'fixed ' if plan.schedule_s else ''}interval"
    if plan.optimum.rejected_by:
        limit = plan.optimum.rejected_by[0].replace("_", " ")
        yield (
            f"{best} is {format_duration(plan.optimum.interval_s)}, but the {limit} limit rules it "
            "out."
        )
    elif plan.inputs.tolerance and plan.tolerance_from_s and not plan.schedule_s:
        upper = f"to {format_duration(plan.tolerance_to_s)}" if plan.tolerance_to_s else "up"
        rate = " at the likeliest rate" if plan.fit else ""
        yield f"{best}{rate} is {format_duration(plan.optimum.interval_s)}."
        if plan.tolerance_from_s != plan.tolerance_to_s:
            yield (
                f"Anything from {format_duration(plan.tolerance_from_s)} {upper} is within "
                f"{common.tolerance(plan.inputs.tolerance)} of it, and longer is easier on storage."
            )


def _replay(plan: Plan) -> Iterator[str]:
    if not (plan.expected and plan.fit and plan.improvements):
        return
    if (loss := plan.expected.replayed_loss) is None:
        yield "The log has too few attempts of about this size to check the plan on."
    else:
        goodput = common.percent(max(1 - loss, 0))
        yield f"On the log's attempts of about this size, the plan gives {goodput}."


def _failures(plan: Plan) -> Iterator[str]:
    if plan.mtbf:
        job = f"On {format_job_size(*plan.inputs.job)}, " if plan.inputs.job else "As given, "
        yield f"{job}{common.rate_sentence(plan.mtbf)}."
    if plan.readings:
        yield f"That is if {plan.readings[0].assumes}."
    elif plan.fit and plan.fit.events:
        causes = (f"{fit.events:,} {cause}" for cause, fit in plan.fit.causes.items() if fit.events)
        yield f"Events: {', '.join(causes)}."
    yield f"Model: {plan.model}. Young's interval is {format_duration(plan.young_s or 0)},"
    yield f"Daly's {format_duration(plan.daly_s or 0)}."


def _sureness(plan: Plan) -> Iterator[str]:
    if not (sure := plan.sensitivity):
        return
    if plan.mtbf and plan.mtbf.high_s:
        where = "the 95% interval and the readings" if plan.readings else "the 95% interval"
        yield f"The choice {'holds' if sure.holds else 'does not hold'} across {where}."
    yield from map(_scenario, sure.scenarios)
    for reading in plan.readings[1:]:
        yield f"If {reading.assumes} ({common.mean_time(reading.mtbf)}), {_fares(reading)}."
    low_s, high_s = sure.holds_from_mtbf_s, sure.holds_to_mtbf_s
    if plan.inputs.tolerance and (low_s or high_s) and not (plan.fit and sure.holds):
        ends = [f"from {format_duration(low_s)}"] if low_s else []
        ends += [f"up to {format_duration(high_s)}"] if high_s else ["up"]
        yield f"It holds for a mean time {' '.join(ends)}."
    if sure.exposure_factor:
        factor = sure.exposure_factor
        more = "over 100" if factor > 100 else f"about {max(factor, 1.1):.2g}"
        yield f"A log {more} times as long would settle it."


def _scenario(scenario: Scenario) -> str:
    return f"{_SCENARIOS[scenario.name]} ({format_duration(scenario.mtbf_s)}) {_fares(scenario)}."


def _fares(case: Scenario | PlannedReading) -> str:
    gives = f"it gives {common.percent(max(1 - case.total_loss, 0))}"
    return f"{gives}, {common.points(case.regret)} below the best" if case.regret > 5e-5 else gives


def _schedule(plan: Plan) -> Iterator[str]:
    if plan.schedule_s:
        yield "To follow it, save the plan with -o, and give it to Run or a callback as plan=."


def _notices(plan: Plan) -> Iterator[str]:
    if notices := plan.notices:
        yield f"{notices.share:.0%} of interruptions count as ending in a durable save."
        needs = f"That save needs {format_duration(notices.needed_s)}"
        if notices.fits is None:
            yield f"{needs}; check it against --grace."
        else:
            fits = "fits" if notices.fits else "does not fit"
            yield (
                f"{needs}, which {fits} the grace period of "
                f"{format_duration(plan.inputs.grace_s or 0)}."
            )


def _time_limit(plan: Plan) -> Iterator[str]:
    limit_s = plan.time_limit.limit_s if plan.time_limit else plan.inputs.time_limit_s
    if plan.last_save_s and limit_s:
        yield (
            f"Start the last save {format_duration(limit_s - plan.last_save_s, up=True)} before "
            f"the limit, {format_duration(plan.last_save_s)} after launch. That allows a save "
            "twice as slow as usual."
        )


def _compute(plan: Plan) -> Iterator[str]:
    if not (bill := plan.bill):
        return
    if bill.gpu_hours_lost_per_day is not None:
        yield f"{format_number(bill.gpu_hours_lost_per_day)} GPU-hours lost a day."
    elif bill.node_hours_lost_per_day is not None:
        yield f"{format_number(bill.node_hours_lost_per_day)} node-hours lost a day."
    if bill.tolerance_gpu_hours_per_day:
        yield (
            f"The best interval would save {format_number(bill.tolerance_gpu_hours_per_day)} of "
            "them."
        )
    if plan.downtime_s and (bill.gpu_hours_lost_per_day or bill.node_hours_lost_per_day):
        yield "Downtime counts as lost, and as paid for."
    if plan.gain and plan.gain > 0:
        hours = bill.gained_gpu_hours_per_day
        also = f", or {format_number(hours)} GPU-hours a day" if hours else ""
        yield f"Changing gains {common.points(plan.gain)}{also}."


def _storage(plan: Plan) -> Iterator[str]:
    if plan.expected and plan.expected.bytes_per_day:
        held = plan.expected.bytes_retained
        yield f"{format_bytes(plan.expected.bytes_per_day)} written a day."
        if held and (plan.inputs.keep or plan.inputs.retain_s):
            yield f"{format_bytes(held)} held."
        elif held:
            yield (
                f"At most {format_bytes(held)} held, with the history that a Run keeps by default."
            )


def _load_risk(plan: Plan) -> Iterator[str]:
    if not (risk := plan.load_risk):
        return

    def often(between_s: float | None) -> str:
        return f"once in {format_duration(between_s)}" if between_s else "almost never"

    price = f" ({format_bytes(risk.one_more_bytes)})" if risk.one_more_bytes else ""
    kept = counted(risk.keep, "checkpoint")
    yield f"With {kept} kept, a restore finds none that loads {often(risk.between_losses_s)}."
    yield f"One more{price} makes that {often(risk.between_losses_with_one_more_s)}."


def _money(plan: Plan) -> Iterator[str]:
    if (bill := plan.bill) and bill.cost_per_productive_hour is not None:
        parts = {
            "GPUs": bill.gpu_cost_per_productive_hour,
            "storage": bill.storage_cost_per_productive_hour,
            "I/O": bill.io_cost_per_productive_hour,
        }
        priced = [f"{name} {cost:,.2f}" for name, cost in parts.items() if cost is not None]
        total = f"At your prices, each productive hour costs {bill.cost_per_productive_hour:,.2f}"
        yield f"{total}: {', '.join(priced)}." if len(priced) > 1 else f"{total}."
        if unpriced := [name for name, cost in parts.items() if cost is None]:
            yield f"Not priced: {listing(unpriced)}."
