"""Take the costs from a drill's receipt."""

from collections.abc import Iterator
from typing import Any

from checkpace._api.costs.scaling import FoundCosts, size_ratio
from checkpace._core import host
from checkpace._core.documents.drill import Receipt
from checkpace._core.documents.plan_inputs import MeasuredCosts
from checkpace._core.errors import InputError
from checkpace._core.findings import Finding
from checkpace._core.wording import counted, format_bytes, format_job_size, format_number, listing

_MUCH_LARGER = 4


def of_receipt(receipt: Receipt, path: str, given: dict[str, Any]) -> FoundCosts:
    """Take the median restore of a drill, and the median save if it timed any."""
    saves = receipt.saves
    if not (receipt.restores_s and receipt.restore_s and receipt.restore_s > 0):
        raise InputError(f"{path}: no relaunch resumed, so it has no costs. Pass the drill first.")
    size = saves.bytes if saves and (saves.bytes or 0) > 0 else None
    scale = size_ratio(size, given)
    load_s = min(max(receipt.load_s or 0, 0), receipt.restore_s)
    found: dict[str, Any] = {"restore_s": receipt.restore_s + load_s * (scale - 1)}
    added = saves.added_s if saves and saves.added_s.median > 0 else None
    if saves and added:
        found["save_s"] = added.median * scale
        if saves.lag_s:
            found["lag_s"] = max(saves.lag_s.median, 0) * scale
    elif "save_s" not in given:
        raise InputError(f"{path}: the drill timed no save. Add its cost, like --save 90s.")
    if size:
        found["size_bytes"] = size
    costs = MeasuredCosts(
        file=path,
        source="a drill",
        runs=len(receipt.restores_s.samples),
        bytes=size,
        scale=scale,
        used=tuple(key for key in found if key not in given),
        save_low_s=added.min * scale if added else None,
        save_high_s=added.max * scale if added else None,
    )
    findings = [*_size_findings(receipt, given, costs), *_doubts(receipt, given, costs)]
    return FoundCosts(found | {"costs": costs}, findings)


def _size_findings(
    receipt: Receipt, given: dict[str, Any], costs: MeasuredCosts
) -> Iterator[Finding]:
    ranks = receipt.reference.ranks or 1
    drilled = counted(ranks, "rank") + (f" and {format_bytes(costs.bytes)}" if costs.bytes else "")
    larger = [
        format_job_size(given[unit], unit)
        for unit in ("gpus", "nodes")
        if given.get(unit, 0) >= _MUCH_LARGER * ranks
    ]
    if "size_bytes" in given and (costs.scale >= _MUCH_LARGER or not costs.bytes):
        larger.append(format_bytes(given["size_bytes"]))
    if larger:
        yield Finding(
            code="small_drill",
            message=f"{costs.file} drilled {drilled}, and the plan is for {listing(larger)}. A "
            "larger job starts, loads and saves more slowly, so the goodput may be far off. Drill "
            "at the job's size, or give --restore and --save.",
        )
    if costs.scale != 1:
        load = "load, " if receipt.load_s else ""
        yield Finding(
            code="costs_scaled",
            message=f"{costs.file} measured {drilled}. Its {load}save and lag were scaled by "
            f"bytes, {format_number(costs.scale)} times, which assumes the same throughput.",
        )


def _doubts(receipt: Receipt, given: dict[str, Any], costs: MeasuredCosts) -> Iterator[Finding]:
    notices = receipt.notices
    doubts = {
        "the drill did not pass": not receipt.passed,
        "the save cost is only the pause between steps, with no slowdown or lag": (
            "save_s" in costs.used and receipt.saves and not receipt.saves.lag_s
        ),
        "not every notice led to a save, though --notice-share counts on them": (
            given.get("notice_share") and notices and notices.saved < notices.sent
        ),
        "the storage was in memory": receipt.storage.file_system in host.IN_MEMORY,
    }
    if found := [text for text, holds in doubts.items() if holds]:
        yield Finding(
            code="costs_doubtful",
            message=f"In {costs.file}, {listing(found)}. So the job may lose more than planned. "
            "Read its checks, or measure with checkpace bench.",
        )
