"""The flags of the plan that should follow a review."""

from checkpace._core.documents.plan import PlanInputs
from checkpace._core.documents.review import Review
from checkpace._core.units import SHORTEST_S, read_duration
from checkpace._core.wording import format_bytes, format_duration_for_flag, format_exact_duration
from checkpace._review.advice import FEWEST_EVENTS
from checkpace._review.reviewing import Reviewed

Flags = dict[str, str | float | list[str]]


def next_flags(reviewed: Reviewed) -> Flags:
    """None are given while the plan stands, or while the run says too little to make one."""
    review, basis = reviewed.document, reviewed.basis
    costs, old = review.costs, basis.plan.inputs if basis.plan else None
    save_s = costs.save.median_s if costs.save else basis.pacing.save_s
    mtbf_s = _mtbf(reviewed)
    if review.verdict not in ("replan", "no_plan") or not mtbf_s or save_s is None:
        return {}
    times = {
        "mtbf": mtbf_s,
        "save": max(save_s, SHORTEST_S),
        "lag": costs.lag.median_s if costs.lag else basis.pacing.lag_s,
        "restore": costs.restore.median_s if costs.restore else old and old.restore_s,
        "downtime": costs.downtime_s or (basis.plan and basis.plan.downtime_s),
    }
    flags: Flags = {name: format_duration_for_flag(each) for name, each in times.items() if each}
    if old and (gpus := review.attempts[-1].gpus if _resized(review) else old.gpus):
        flags["gpus"] = gpus
    if share := _notice_share(review, old):
        flags["notice_share"] = f"{share:.0%}"
    if old and old.size_bytes:
        flags["size"] = format_bytes(costs.bytes or old.size_bytes, up=True)
    if old and old.step_time_s:
        flags["step_time"] = f"{max(costs.step_s or old.step_time_s, SHORTEST_S):.4g}s"
    if basis.plan and basis.plan.time_limit:
        # The old plan may have found it in a log, which the new one will not have.
        flags["time_limit"] = _exact(basis.plan.time_limit.limit_s)
    return flags | (_limits(old) if old else {})


def _resized(review: Review) -> float | None:
    return next(each.ratio for each in review.checks if each.name == "topology")


def _mtbf(reviewed: Reviewed) -> float | None:
    review, observed = reviewed.document, reviewed.document.evidence.observed
    if moved := reviewed.moved:
        # With no interruption since the change, all that is known is a bound.
        return moved.mtbf_s or moved.low_s
    if review.planned_mtbf_s:
        return review.planned_mtbf_s / (_resized(review) or 1)
    return observed.mtbf_s if observed.events >= FEWEST_EVENTS else None


def _notice_share(review: Review, old: PlanInputs | None) -> float:
    """Of all interruptions. A few are too little to overrule the plan's own word."""
    if review.interruptions < 2 * FEWEST_EVENTS:
        return old.notice_share if old else 0
    preempted = review.causes["preemption"] / review.interruptions
    return round(preempted * review.notices.share, 2) if review.notices else 0


def _limits(old: PlanInputs) -> Flags:
    """What the user asked of the old plan still applies to the new one."""
    times = {"grace": old.grace_s, "retain": old.retain_s, "rpo": old.rpo_s}
    times["time_limit"] = old.time_limit_s
    flags: Flags = {name: _exact(each) for name, each in times.items() if each}
    if old.candidates_s:
        flags["candidates"] = ",".join(map(_exact, old.candidates_s))
    if old.restore_tiers:
        flags["restore_tier"] = [
            (_exact(each.up_to_age_s) if each.up_to_age_s else f"{100 * (each.share or 0):g}%")
            + f"={_exact(each.restore_s)}"
            for each in old.restore_tiers
        ]
    if old.bandwidth_bytes_per_s:
        flags["bandwidth"] = f"{old.bandwidth_bytes_per_s / 1e6:.9g}MB/s"
    if old.capacity_bytes:
        flags["capacity"] = f"{old.capacity_bytes / 1e9:.9g}GB"
    for name in ("keep", "replication", "compression", "deduplication", "load_risk", "fixed"):
        if (value := getattr(old, name)) != PlanInputs.model_fields[name].default:
            flags[name] = value
    if old.tolerance != PlanInputs.model_fields["tolerance"].default:
        flags["tolerance"] = round(100 * old.tolerance, 9)
    if old.model == "first-order":
        flags["model"] = old.model
    return flags


def _exact(seconds: float) -> str:
    """A limit that was rounded would admit other intervals than it did."""
    text = format_exact_duration(seconds).replace(" ", "")
    return text if read_duration(text) == seconds else f"{seconds:.9g}s"
