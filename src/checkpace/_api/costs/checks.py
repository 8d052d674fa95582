"""Costs that are missing, or that need another flag."""

from collections.abc import Mapping

from checkpace._core.documents.plan import Costs, Limits
from checkpace._core.errors import InputError


def require_save(inputs: Mapping[str, object]) -> None:
    if "save_s" not in inputs:
        raise InputError(
            "--save is missing. Give the wall time that one save adds, like --save 90s, or "
            "measure it with checkpace bench -o FILE and give --costs FILE."
        )


def check_costs(costs: Costs, limits: Limits) -> None:
    if costs.restore_tiers and not costs.restore_s:
        raise InputError("--restore-tier needs --restore, the time of every other restore. Add it.")
    for flag, given in (
        ("--bandwidth", limits.bandwidth_bytes_per_s),
        ("--capacity", limits.capacity_bytes),
    ):
        if given and not limits.size_bytes:
            raise InputError(f"{flag} needs the size of a checkpoint. Add it, like --size 800GB.")
