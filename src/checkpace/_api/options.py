"""The options that commands share, and their reading into a document's inputs.

Each is named as its flag is, and messages use the flag's spelling.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from difflib import get_close_matches
from functools import partial
from typing import Any, TypedDict

from checkpace._api.arguments import Names, Pairs, Path, choice, items, pairs, paths
from checkpace._core import patterns, units
from checkpace._core.documents.logs import Condition
from checkpace._core.documents.plan import RestoreTier
from checkpace._core.errors import InputError, quote
from checkpace._core.units import Duration, Size
from checkpace._core.vocabulary import CAUSES, MODELS, TREATMENTS
from checkpace._runlogs import frameworks

MOST_CANDIDATES = 1000


class LogOptions(TypedDict, total=False):
    gpus: int | None
    nodes: int | None
    gpus_per_node: int | None
    fleet: int | None
    causes: Names | None
    treat: Pairs | None
    burn_in: Duration | None
    where: Pairs | None
    column: Pairs | None
    date_format: str | None
    since: str | datetime | None
    until: str | datetime | None


class FitOptions(LogOptions, total=False):
    by: Names | None


class CostOptions(TypedDict, total=False):
    costs: Path | None
    progress: str | None
    saved: str | None
    engine: str | None
    storage: Path | None
    save: Duration | None
    lag: Duration | None
    restore: Duration | None
    restore_tier: Pairs | None
    downtime: Duration | None
    notice_share: str | float | None
    grace: Duration | None
    load_risk: str | float | None
    size: Size | None
    keep: int | None
    retain: Duration | None
    replication: float | None
    compression: float | None
    deduplication: float | None
    bandwidth: Size | None
    capacity: Size | None
    rpo: Duration | None
    step_time: Duration | None
    candidates: str | Sequence[Duration] | None


class PlanOptions(FitOptions, CostOptions, total=False):
    mtbf: Duration | None
    gpu_mtbf: Duration | None
    model: str | None
    current: Duration | None
    tolerance: str | float | None
    fixed: bool
    time_limit: Duration | None
    gpu_price: float | None
    storage_price: float | None
    io_price: float | None


class ReplayOptions(LogOptions, CostOptions, total=False):
    plan: Path | None


class ReviewOptions(TypedDict, total=False):
    plan: Path | None
    threshold: str | float | None
    since: str | datetime | None
    scheduler_log: Path | Iterable[Path] | None
    treat: Pairs | None
    progress: str | None
    saved: str | None
    column: Pairs | None
    date_format: str | None
    gpus: int | None
    step_flops: str | float | None
    peak_flops: str | float | None
    prometheus: Path | None


def _causes(value: Names, flag: str) -> tuple[str, ...]:
    chosen = {choice(each, flag, CAUSES) for each in items(value) or [""]}
    return tuple(cause for cause in CAUSES if cause in chosen)


def _treat(value: Pairs, flag: str) -> dict[str, str]:
    return {
        state: choice(as_, flag, TREATMENTS) for state, as_ in pairs(value, flag, "STATE=CAUSE")
    }


def _where(value: Pairs, flag: str) -> tuple[Condition, ...]:
    return tuple(
        Condition(
            column=column.removesuffix("!").strip(), value=each, equal=not column.endswith("!")
        )
        for column, each in pairs(value, flag, "COLUMN=VALUE or COLUMN!=VALUE")
    )


def _column(value: Pairs, flag: str) -> dict[str, str]:
    return {field.lower(): name for field, name in pairs(value, flag, "FIELD=COLUMN")}


def _tiers(value: Pairs, flag: str) -> tuple[RestoreTier, ...]:
    tiers = tuple(
        RestoreTier(
            restore_s=units.duration(time, flag, zero=True),
            up_to_age_s=None if when.endswith("%") else units.duration(when, flag),
            share=units.share(when, flag) if when.endswith("%") else None,
        )
        for when, time in pairs(value, flag, "AGE=TIME or SHARE%=TIME, like 30m=20s")
    )
    if sum(tier.share or 0 for tier in tiers) > 1 + 1e-9:
        raise InputError(f"The shares of {flag} add up to more than 100%. Lower them.")
    return tiers


def _candidates(value: str | Sequence[Duration], flag: str) -> tuple[float, ...]:
    if not 0 < len(given := items(value)) <= MOST_CANDIDATES:
        raise InputError(f"{flag} takes 1 to {MOST_CANDIDATES:,} intervals, like 2h,4h.")
    return tuple(sorted({units.duration(each, flag) for each in given}))


def _load_risk(value: str | float, flag: str) -> float:
    if (risk := units.share(value, flag)) > 0.5:
        raise InputError(f"{flag} {quote(value)} is over the limit of 50%. Write 1% as 1% or 0.01.")
    return risk


def _percent(value: str | float, flag: str, most: float) -> float:
    """The sign is optional, as the flag's unit is percent either way."""
    try:
        number = float(value.strip().removesuffix("%")) if isinstance(value, str) else value
    except ValueError:
        raise InputError(f"{flag} {quote(value)} is not a number. Give one in percent.") from None
    return units.number(number, flag, most=most)


def _threshold(value: str | float, flag: str) -> float:
    if 0 < (percent := _percent(value, flag, 1e6)) < 1 and "%" not in str(value):
        raise InputError(f"{flag} is in percent. For {percent:.0%}, write {100 * percent:g}.")
    return percent / 100


def _progress(value: str, flag: str) -> str:
    if (name := value.strip().lower()) in frameworks.PRESETS:
        return name
    return patterns.of_progress(value, frameworks.PRESETS).pattern


_or_zero = partial(units.duration, zero=True)
_ratio = partial(units.number, least=1, most=1000)

# For each option, its key in the inputs and its reader.
_READERS: dict[str, tuple[str, Callable[[Any, str], object]]] = {
    **{
        name: (f"{name}_s", units.duration)
        for name in (
            "save",
            "retain",
            "rpo",
            "step_time",
            "mtbf",
            "gpu_mtbf",
            "current",
            "time_limit",
        )
    },
    **{
        name: (f"{name}_s", _or_zero) for name in ("burn_in", "lag", "restore", "downtime", "grace")
    },
    **{name: (f"{name}_s", units.moment) for name in ("since", "until")},
    **{name: (f"{name}_bytes", units.size) for name in ("size", "capacity")},
    **{name: (name, units.count) for name in ("gpus", "nodes", "gpus_per_node", "keep")},
    **{name: (name, _ratio) for name in ("replication", "compression", "deduplication")},
    **{name: (name, units.number) for name in ("gpu_price", "storage_price", "io_price")},
    "fleet": ("fleet", partial(units.count, most=1_000_000)),
    "bandwidth": ("bandwidth_bytes_per_s", partial(units.size, per_second=True)),
    "notice_share": ("notice_share", units.share),
    "load_risk": ("load_risk", _load_risk),
    "tolerance": ("tolerance", lambda value, flag: _percent(value, flag, 50) / 100),
    "model": ("model", partial(choice, choices=MODELS)),
    "causes": ("causes", _causes),
    "treat": ("treat", _treat),
    "where": ("where", _where),
    "column": ("column", _column),
    "by": ("by", lambda value, flag: tuple(items(value))),
    "restore_tier": ("restore_tiers", _tiers),
    "candidates": ("candidates_s", _candidates),
    "date_format": ("date_format", lambda value, flag: value),
    "fixed": ("fixed", lambda value, flag: value),
    **{
        name: (name, lambda value, flag: os.fspath(value))
        for name in ("plan", "costs", "engine", "storage", "prometheus")
    },
    **{name: (name, units.flops) for name in ("step_flops", "peak_flops")},
    "threshold": ("threshold", _threshold),
    "scheduler_log": ("scheduler_log", lambda value, flag: tuple(paths(value))),
    "progress": ("progress", _progress),
    "saved": ("saved", lambda value, flag: patterns.compiled(value, flag).pattern),
}


def read_options(
    logs: Iterable[Path | Iterable[Path]], options: Mapping[str, object], allowed: Iterable[str]
) -> dict[str, Any]:
    """The inputs that were given, by their keys in the document."""
    for name in options.keys() - set(allowed):
        hint = "".join(f"; did you mean {near!r}?" for near in get_close_matches(name, allowed, 1))
        raise TypeError(f"unexpected keyword argument {name!r}{hint}")
    names = [name for each in logs for name in paths(each)]
    if names.count("-") > 1:
        raise InputError("Standard input can be read only once. Give - once.")
    inputs: dict[str, Any] = {"logs": tuple(names)}
    for name, value in options.items():
        if value is not None:
            key, reader = _READERS[name]
            inputs[key] = reader(value, f"--{name.replace('_', '-')}")
    if "gpus" in inputs and "nodes" in inputs:
        raise InputError("Give --gpus or --nodes, not both. --gpus-per-node relates the two.")
    if inputs.get("since_s", -float("inf")) >= inputs.get("until_s", float("inf")):
        raise InputError("--since is not before --until. Swap them.")
    return inputs
