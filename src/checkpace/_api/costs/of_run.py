"""Take the costs from what a run itself recorded: its ledger, its log, or a table of its events."""

from typing import Any

from checkpace._api.costs.scaling import FoundCosts, size_ratio
from checkpace._core.documents.plan_inputs import MeasuredCosts
from checkpace._core.documents.review import RunInputs
from checkpace._core.errors import InputError
from checkpace._core.findings import Finding
from checkpace._core.units import SHORTEST_S
from checkpace._core.wording import format_bytes, format_number
from checkpace._review import costs as run_costs
from checkpace._review.accounting import account_for_time
from checkpace._runlogs.read import read_run

_SOURCE_NAMES = {"ledger": "a ledger", "megatron": "Megatron's log", "events": "a table of events"}
_HOW_TO_TIME_A_SAVE = {
    "ledger": "Wait for the run's first save",
    "events": "Add a row 'saving' before each 'saved'",
    "log": "Name the line that follows each in --saved REGEX",
}
# These bear on a run's totals, and not on what one save or restore costs.
_ABOUT_TOTALS = ("went_back", "attempts_overlap", "starts_midway")


def of_run(inputs: RunInputs, given: dict[str, Any]) -> FoundCosts:
    """Take the median costs that a review of the run would show."""
    path, timeline = inputs.sources[0], read_run(inputs, None)
    accounts, _ = account_for_time(timeline)
    measured = run_costs.measure(accounts, has_steps=timeline.has_steps)
    save, size = measured.save, measured.bytes
    if not (save or "save_s" in given):
        remedy = _HOW_TO_TIME_A_SAVE.get(timeline.source, _HOW_TO_TIME_A_SAVE["log"])
        raise InputError(
            f"{path}: shows no save that could be timed. {remedy}, or give the cost, like "
            "--save 90s."
        )
    scale = size_ratio(size, given)
    values = {
        "save_s": save and max(save.median_s * scale, SHORTEST_S),
        "lag_s": measured.lag and measured.lag.median_s * scale,
        "restore_s": measured.restore and measured.restore.median_s,
        "downtime_s": measured.downtime_s,
        "step_time_s": measured.step_s,
        "size_bytes": size,
    }
    found = {key: value for key, value in values.items() if value}
    costs = MeasuredCosts(
        file=path,
        source=_SOURCE_NAMES.get(timeline.source, "a log"),
        runs=1,
        bytes=size,
        scale=scale,
        used=tuple(key for key in found if key not in given),
        save_low_s=save.low_s * scale if save and save.low_s is not None else None,
        save_high_s=save.high_s * scale if save and save.high_s is not None else None,
        saves=save.count if save else 0,
    )
    findings = [finding for finding in timeline.findings if finding.code not in _ABOUT_TOTALS]
    # A save that could not be timed was refused above, unless --save gave its cost.
    settled = {"saves_not_seen", "saves_not_timed"}
    if "lag_s" in given:
        settled.add("durability_not_seen")
    findings += [finding for finding in run_costs.doubts(timeline) if finding.code not in settled]
    if size and scale != 1:
        findings.append(
            Finding(
                code="costs_scaled",
                message=(
                    f"{path} saved {format_bytes(size)}. Its save and lag were scaled by bytes, "
                    f"{format_number(scale)} times, which assumes the same throughput. Its restore "
                    "was not."
                ),
            )
        )
    return FoundCosts(found | {"costs": costs}, findings)
