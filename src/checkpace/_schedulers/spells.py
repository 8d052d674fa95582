"""Turn a fleet's faults into each node's spells in service."""

from collections import Counter

import polars as pl

from checkpace._core.documents.logs import LogInputs
from checkpace._core.endings import AttemptEnd, StopReason
from checkpace._core.errors import InputError
from checkpace._core.findings import Finding
from checkpace._core.vocabulary import DAY
from checkpace._core.wording import counted, format_timestamp
from checkpace._schedulers.history import Fleet
from checkpace._schedulers.selection import NOT_SELECTED
from checkpace._tables.table import without


def spells(
    files: list[pl.DataFrame], registered: list[float], inputs: LogInputs, left_out: Counter[str]
) -> tuple[pl.DataFrame, Fleet, list[Finding]]:
    """Each node's time between a repair and its next fault, healthy nodes included."""
    faults = _each_once(files, left_out)
    fleet = _covered(faults, registered, inputs)
    since, until = fleet.since_s, fleet.until_s
    faults = _within_fleet(faults, fleet, left_out)
    findings = _findings(faults, fleet, inputs)

    # A missing repair time means that the node is still out, unless it has failed again since.
    following = pl.col("time").shift(-1).over("nodelist")
    repair = pl.col("repair").fill_null(pl.when(following.is_null()).then(until).otherwise("time"))
    faults = faults.with_columns(back=repair.cum_max().over("nodelist"))
    faults = faults.with_columns(start=pl.col("back").shift().over("nodelist"))
    # sacctmgr opens a new row whenever a node that is already out changes its state or reason.
    outage = (
        (~(pl.col("continues") & (pl.col("time") <= pl.col("start")))).fill_null(True).cum_sum()
    )
    is_fault = pl.col("ended") <= AttemptEnd.CRASH
    reasons = {
        "is outside --since and --until": ~pl.col("time").is_between(since, until),
        NOT_SELECTED: ~pl.col("selected"),
        "is time out of service, not a fault": ~is_fault,
        "continues an outage": is_fault.cum_sum().over(outage) > 1,
    }
    counts = pl.repeat(True, len(faults), eager=True)
    for reason, condition in reasons.items():
        leaves = faults.select(condition).to_series() & counts
        left_out[reason] += int(leaves.sum())
        counts &= ~leaves

    # A drain with no clear reason may be a fault, unless its outage counts as one already.
    is_unclear = pl.col("drain") == "unclear"
    may_count = is_unclear & (is_unclear.cum_sum().over(outage) == 1) & ~is_fault.any().over(outage)
    may_count &= pl.col("selected") & pl.col("time").is_between(since, until)

    labels = [name for name in faults.columns if name.startswith("label")]
    until_fault = faults.select(
        "nodelist",
        *(pl.when(counts).then(name).alias(name) for name in labels),
        ended=pl.when(counts).then("ended").otherwise(int(AttemptEnd.CENSORED)).cast(pl.UInt8),
        stop=pl.when(may_count).then(int(StopReason.DRAINED)).cast(pl.UInt8),
        start=pl.min_horizontal(pl.col("start").fill_null(since), "time"),
        end="time",
    )
    after_repair = faults.group_by("nodelist", maintain_order=True).agg(start=pl.max("back"))
    healthy = pl.DataFrame({"start": pl.repeat(since, fleet.nodes - len(after_repair), eager=True)})
    until_end = pl.concat([after_repair, healthy], how="diagonal").with_columns(
        ended=pl.lit(AttemptEnd.CENSORED, pl.UInt8), end=pl.lit(until, pl.Float64)
    )
    attempts = (
        pl.concat([until_fault, until_end], how="diagonal")
        .with_columns(pl.col("start", "end").clip(since, until))
        .with_columns(
            pl.col("nodelist").cast(pl.Categorical),
            pl.col("stop").fill_null(int(StopReason.PLAIN)),
            duration=pl.col("end") - pl.col("start"),
            nodes=pl.lit(1, pl.Float32),
            gpus=pl.lit(None, pl.Float32),
        )
        .filter((pl.col("duration") > 0) | is_fault)
    )
    return attempts, fleet, findings


def _covered(faults: pl.DataFrame, registered: list[float], inputs: LogInputs) -> Fleet:
    last = faults.select(pl.max_horizontal(pl.max("time"), pl.max("repair"))).item()
    since = _first_covered(faults, registered) if inputs.since_s is None else inputs.since_s
    until = last if inputs.until_s is None else inputs.until_s
    if until <= since:
        raise InputError(
            f"The fault log covers no time between {format_timestamp(since)} and "
            f"{format_timestamp(until)}. Give the period that it covers with --since and --until."
        )
    if len(faults) and not faults["selected"].any():
        raise InputError("No row of the fault log matches --where. Check its spelling.")
    if len(faults) and (since > last or until < faults.select(pl.min("time")).item()):
        raise InputError(
            "The fault log has no row between --since and --until, so it may not cover that "
            f"time at all. Its last time is {format_timestamp(last)}. Give a period that it covers."
        )
    return Fleet(inputs.fleet or 0, since, until)


def _first_covered(faults: pl.DataFrame, registered: list[float]) -> float:
    """sacctmgr also lists outages that began long before the period asked for. None of them
    ended before it, so its period is taken to open with the last event before the first repair."""
    time = pl.col("time")
    opening = time.filter(pl.col("continues") & (time <= pl.min("repair"))).max()
    first: float = faults.select(opening.fill_null(time.min())).item()
    # By default sacctmgr covers at least a day, so a cluster's event in that day is inside it.
    return min([first, *(each for each in registered if each >= first - DAY)])


def _each_once(files: list[pl.DataFrame], left_out: Counter[str]) -> pl.DataFrame:
    # A later export knows the repair time of a fault that an earlier one shows as open.
    faults = pl.concat(files)
    if faults["cluster"].drop_nulls().n_unique() > 1:
        named = pl.concat_str("cluster", "nodelist", separator="/", ignore_nulls=True)
        faults = faults.with_columns(nodelist=named)
    faults = faults.sort("nodelist", "time", "repair", nulls_last=True, maintain_order=True)
    repeats = ~faults.select(
        pl.struct("nodelist", "time", "kind", "selected").is_first_distinct()
    ).to_series()
    return without(faults, repeats, "repeats a fault", left_out)


def _within_fleet(faults: pl.DataFrame, fleet: Fleet, left_out: Counter[str]) -> pl.DataFrame:
    if faults["nodelist"].n_unique() > fleet.nodes:
        # Then --where chose some nodes, such as a rack, rather than some kinds of fault.
        other = faults.select(~pl.col("selected").any().over("nodelist")).to_series()
        faults = without(faults, other, NOT_SELECTED, left_out)
    if (named := faults["nodelist"].n_unique()) > fleet.nodes:
        raise InputError(
            f"--fleet {fleet.nodes} is fewer than the {named:,} nodes that the log names. "
            "Count every node, healthy or not."
        )
    return faults


def _findings(faults: pl.DataFrame, fleet: Fleet, inputs: LogInputs) -> list[Finding]:
    messages = {
        "faults_only": "A fault log holds no crashes or preemptions, so a real job is interrupted "
        "more often than this. To count those too, pass the scheduler's log of jobs instead."
    }
    if inputs.since_s is None or inputs.until_s is None:
        messages["window_assumed"] = (
            "A fault log does not say what period it covers, so that was taken to be "
            f"{format_timestamp(fleet.since_s)} to {format_timestamp(fleet.until_s)}. Quiet time "
            "before or after would lower the rate. To count it: --since and --until"
        )
    if for_faults := len(faults.filter(drain="fault")):
        messages["drains_counted"] = (
            f"{counted(for_faults, 'drain')} gave a hardware fault as the reason, and counted as "
            "one. To count no drain: --treat DRAIN=censored"
        )
    if drained := len(faults.filter("continues", pl.col("ended") == AttemptEnd.CENSORED)):
        messages["drains_not_counted"] = (
            f"{counted(drained, 'event')} drained or paused a node and named no hardware fault, "
            "so they count as time out of service only. To count every drain: "
            "--treat DRAIN=hardware"
        )
    if unrepaired := faults["repair"].null_count():
        messages["unrepaired_nodes"] = (
            f"{counted(unrepaired, 'fault')} had no repair time. Such a node counts as out of "
            "service from then on, unless it failed again. If it came back, fill in the time."
        )
    if inputs.by:
        messages["segments_share_fleet"] = (
            "Each segment of a fault log is measured against the whole fleet, which is right for "
            "kinds of fault. For a group of nodes, use --where with that group's own --fleet."
        )
    return [Finding(code=code, message=message) for code, message in messages.items()]
