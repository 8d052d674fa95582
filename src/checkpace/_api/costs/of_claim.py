"""Costs from somebody's benchmark claim."""

from collections.abc import Iterator, Sequence
from math import log
from typing import Any

from checkpace._api.costs.kinds import is_claim
from checkpace._api.costs.scaling import scale_of
from checkpace._core.documents.audit import Audit, Claim, Row
from checkpace._core.documents.plan import MeasuredCosts
from checkpace._core.errors import InputError
from checkpace._core.findings import Finding
from checkpace._core.wording import format_bytes, format_number, format_seconds, listing


def of_claim(path: str, given: dict[str, Any]) -> tuple[dict[str, Any], list[Finding]]:
    """`path` names a claim, or an audit's document."""
    from checkpace._audit.files import read_claim

    claim = read_claim(path) if is_claim(path) else Audit._load(path)
    _check(claim, path, given)
    rows, size = _of_one_system(claim.rows, path, given.get("engine")), given.get("size_bytes")
    save = _chosen([each for each in rows if each.clock == "save"], size)
    restores = [each for each in rows if each.clock == "restore"]
    restore = _chosen(restores or [each for each in rows if each.clock == "load"], size)
    main = save or restore
    if not main or not (save or "save_s" in given):
        remedy = "Add its cost, like --save 90s." if main else 'Add a row with clock = "save".'
        raise InputError(f"{path}: the claim times no save. {remedy}")

    def scale(row: Row) -> float:
        return scale_of(row.bytes, given)

    found: dict[str, Any] = {"size_bytes": main.bytes} if main.bytes else {}
    found |= {"save_s": save.time_s * scale(save)} if save else {}
    found |= {"lag_s": save.lag_s * scale(save)} if save and save.lag_s else {}
    found |= {"restore_s": restore.time_s * scale(restore)} if restore else {}
    costs = MeasuredCosts(
        file=path,
        source=f"an unverified claim ({claim.name})",
        runs=claim.setup.runs or 0,
        bytes=round(main.bytes) if main.bytes else None,
        scale=scale(main),
        used=tuple(key for key in found if key not in given),
        save_low_s=None,
        save_high_s=None,
    )
    return found | {"costs": costs}, list(_findings(claim, costs, save, restore, given))


def _check(claim: Claim, path: str, given: dict[str, Any]) -> None:
    if claim.setup.purpose == "serving":
        raise InputError(
            f"{path}: is a claim about serving, which cannot feed a training plan. A server's "
            "restore brings back no optimizer state and ends when it can answer, and it says "
            "nothing of what a save costs a running job. Measure with: checkpace bench -o FILE"
        )
    if claim.setup.purpose is None:
        raise InputError(
            f"{path}: does not say whether it is about training. If it is, write "
            'purpose = "training" under [setup] in its claim file.'
        )
    if given.get("storage"):
        raise InputError(f"{path} is a claim, whose rows --storage cannot choose. Drop it.")


def _of_one_system(rows: Sequence[Row], path: str, engine: str | None) -> list[Row]:
    systems = list(dict.fromkeys(each.system for each in rows if each.system))
    chosen = [each for each in systems if engine is None or each.lower() == engine.lower()]
    if len(chosen) > 1 or (engine and not chosen):
        remedy = (
            f"Choose with --engine: {listing(systems, word='or')}." if systems else "Drop --engine."
        )
        raise InputError(f"{path} has {'several' if chosen else 'no such'} systems. {remedy}")
    return [each for each in rows if each.system in (None, *chosen)]


def _chosen(rows: list[Row], size: float | None) -> Row | None:
    """The nearest in size, or else the slowest, as a claim errs on the fast side."""

    def rank(row: Row) -> tuple[float, float]:
        distance = abs(log(size / row.bytes)) if size and row.bytes else float("inf")
        return distance, -row.time_s

    return min(rows, key=rank, default=None)


def _findings(
    claim: Claim, costs: MeasuredCosts, save: Row | None, restore: Row | None, given: dict[str, Any]
) -> Iterator[Finding]:
    save, restore = (
        row if key in costs.used else None
        for key, row in (("save_s", save), ("restore_s", restore))
    )
    taken = [
        f"a {each.clock} of {format_seconds(each.time_s)} (line {each.line})"
        for each in (save, restore)
        if each
    ]
    if not taken:
        return
    gaps = {
        "It gives no lag, so if the save is asynchronous, add --lag.": (
            save and save.lag_s is None and "lag_s" not in given
        ),
        "A load is only one part of a restore.": restore and restore.clock == "load",
        "It gives no size, so nothing was scaled to yours.": (
            "size_bytes" in given and not costs.bytes
        ),
        "Rules read it from a page, and no person has checked them.": claim.machine_read,
    }
    yield Finding(
        code="costs_unverified",
        message=f"{costs.file} claims {listing(taken)}. That is unverified, and from another "
        f"job's hardware and storage. {''.join(f'{text} ' for text in gaps if gaps[text])}"
        "Measure your own with checkpace bench.",
    )
    if costs.scale != 1:
        yield Finding(
            code="costs_scaled",
            message=(
                f"{costs.file} is for {format_bytes(costs.bytes or 0)}. Its times were scaled by "
                f"bytes, {format_number(costs.scale)} times, which assumes the same throughput."
            ),
        )
