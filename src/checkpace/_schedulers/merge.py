"""Make one attempt of the records that describe it."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import polars as pl

from checkpace._core.endings import AttemptEnd
from checkpace._core.findings import Finding
from checkpace._core.vocabulary import MINUTE
from checkpace._tables.large import joined, rebuilt
from checkpace._tables.table import without
from checkpace._tables.times import are_whole

_REPEAT = "repeats an attempt"
_ROW = "row"
_SLICE = 2**18


def job_columns(frame: pl.DataFrame) -> list[str]:
    return [name for name in ("cluster", "job") if name in frame.columns]


def shared(keys: pl.Series) -> pl.Series:
    """Which keys occur more than once. Sorting needs a fraction of a hash table's memory."""
    ordered = np.sort(keys.drop_nulls().to_numpy())
    repeated = pl.Series(ordered[1:][ordered[1:] == ordered[:-1]], dtype=keys.dtype)
    if repeated.is_empty():
        return pl.repeat(False, len(keys), eager=True)
    return keys.is_in(repeated.unique().implode()).fill_null(False)


def _drop_repeats(frame: pl.DataFrame, keys: pl.Series, left_out: Counter[str]) -> pl.DataFrame:
    """Keep the fullest record of each key: a finished one, or else the longest."""
    rivalled = shared(keys)
    if not rivalled.any():
        return frame
    rivals = pl.DataFrame({"key": keys, "ended": frame["ended"], "duration": frame["duration"]})
    losers = (
        rivals.with_row_index(_ROW)
        .filter(rivalled)
        .sort(pl.col("ended") >= AttemptEnd.RESIZED, -pl.col("duration"), "ended", _ROW)
        .filter(~pl.col("key").is_first_distinct())[_ROW]
    )
    return without(frame, (rivalled & False).scatter(losers.sort(), True), _REPEAT, left_out)


def within_file(frame: pl.DataFrame, left_out: Counter[str]) -> pl.DataFrame:
    """Count each (cluster, id, start) once."""
    if "job" not in frame.columns:
        return frame
    keys = _key([frame[name] for name in (*job_columns(frame), "part", "start")])
    if frame["job"].has_nulls() or frame["start"].has_nulls():
        keys = keys.set(frame["job"].is_null() | frame["start"].is_null(), None)
    return _drop_repeats(frame, keys, left_out)


def count_alike(frame: pl.DataFrame) -> int:
    if "job" not in frame.columns:
        return 0
    keys = _key([frame[name] for name in (*job_columns(frame), "start", "duration")])
    return int(shared(keys.filter(frame["job"].is_not_null())).sum())


def _key(parts: Sequence[pl.Series]) -> pl.Series:
    """A hash of each row. Built in place and in slices, as ten million rows leave little room."""
    key = np.zeros(len(parts[0]), np.uint64)
    for seed, part in enumerate(parts):
        for first in range(0, len(key), _SLICE):
            key[first:][:_SLICE] ^= part.slice(first, _SLICE).to_physical().hash(seed).to_numpy()
    return pl.Series(key)


def across_files(
    frames: list[pl.DataFrame], same_clock: bool, left_out: Counter[str]
) -> tuple[pl.DataFrame, list[Finding]]:
    """Join the files, with an attempt that several of them hold counted once. This uses up
    `frames`."""
    if len(frames) == 1:
        return frames.pop().drop("raw_job", strict=False), []
    common = set.intersection(*(set(frame.columns) for frame in frames))
    has_starts = all(frame["start"].null_count() < len(frame) for frame in frames)
    parts = [name for name in ("cluster",) if name in common]
    if "job" in common:
        parts += ["raw_job"] if "raw_job" in common else ["job", "part"]
        parts += ["start"] if has_starts else ["duration", "ended"]
    else:
        parts += ["start", "duration", "ended", *(name for name in ("nodelist",) if name in common)]
    if not ("job" in common and has_starts):
        parts += [n for n in ("nodes", "gpus") if not any(each[n].has_nulls() for each in frames)]
    if "job" not in common and not has_starts:
        message = (
            "These logs have neither job ids nor start times, so an attempt that is in two of "
            "them counts twice and the rate looks surer than it is. Pass logs that do not "
            "overlap, or name the id with --column id=COLUMN."
        )
        return joined(frames).drop("raw_job", strict=False), [
            Finding(code="overlap_unknown", message=message)
        ]

    # A spreadsheet saves times without their seconds.
    cut = {are_whole(each["start"], MINUTE) for each in frames}
    tick_s = MINUTE if len(cut) > 1 and "job" in common else 1

    def comparable(values: pl.Series) -> pl.Series:
        # Zones differ by whole quarters of an hour, so this much of a local time is comparable.
        if values.name != "start":
            return values
        ticked = (values / tick_s).floor() * tick_s
        return ticked if same_clock else ticked % 900

    keys = pl.concat(
        [
            _numbered(_key([comparable(each[name]) for name in parts]), each["duration"])
            for each in frames
        ]
    )
    attempts = _drop_repeats(joined(frames).drop("raw_job", strict=False), keys, left_out)
    if ("job" in common and has_starts) or not (attempts["ended"] == AttemptEnd.RUNNING).any():
        return attempts, []
    message = (
        "Without both a job id and a start time, an attempt that is running in one log cannot be "
        "matched with its end in another, so its time may count twice. Export both columns."
    )
    return attempts, [Finding(code="overlap_unknown", message=message)]


def _numbered(keys: pl.Series, duration: pl.Series) -> pl.Series:
    """Tell apart the rows of one file that are alike, so that only other files can repeat them."""
    if not shared(keys).any():
        return keys
    nth = pl.col("duration").rank("ordinal").over("key") - 1
    return pl.DataFrame({"duration": duration, "key": keys}).select(pl.col("key") + nth).to_series()


def join_parts(frame: pl.DataFrame, left_out: Counter[str]) -> pl.DataFrame:
    """One attempt for a heterogeneous job's components, and for a resized job's records."""
    if "job" not in frame.columns:
        return frame
    job = job_columns(frame)
    if frame["part"].null_count() < len(frame):
        frame = _combine(
            frame,
            frame["part"].is_not_null(),
            # Components may start a second apart, so each one's runs are numbered instead.
            [*job, pl.int_range(pl.len()).over(*job, "part").alias("run")],
            [pl.max("duration"), *(_known(name, pl.sum(name)) for name in ("gpus", "nodes"))],
            "is a component of a heterogeneous job",
            left_out,
        )
    resized = frame["ended"] == AttemptEnd.RESIZED
    if resized.any():
        # A record continues the one before it if that ended by resizing.
        run = (pl.col("ended").shift() != AttemptEnd.RESIZED).fill_null(True).cum_sum()
        weight = pl.col("duration") + 1e-9
        sizes = (
            _known(name, (pl.col(name) * weight).sum() / weight.sum()) for name in ("gpus", "nodes")
        )
        frame = _combine(
            frame,
            frame["job"].is_in(frame["job"].filter(resized).implode()),
            [*job, run.over(job).alias("run")],
            [pl.sum("duration"), *sizes],
            "continues a resized job",
            left_out,
        )
    frame.drop_in_place("part")
    return frame


def _known(name: str, value: pl.Expr) -> pl.Expr:
    return pl.when(pl.col(name).is_not_null().any()).then(value).cast(pl.Float32).alias(name)


def _combine(
    frame: pl.DataFrame,
    chosen: pl.Series,
    group: Sequence[str | pl.Expr],
    sums: Sequence[pl.Expr],
    reason: str,
    left_out: Counter[str],
) -> pl.DataFrame:
    chosen = chosen.fill_null(False)
    records = frame.filter(chosen).sort("start", "part")
    taken = ["ended", "stop", "end", "duration", "gpus", "nodes"]
    taken += [name for name in group if isinstance(name, str)]
    combined = records.group_by(group, maintain_order=True).agg(
        pl.min("ended"), pl.max("stop", "end"), *sums, pl.exclude(taken).drop_nulls().first()
    )
    left_out[reason] += len(records) - len(combined)
    others = ~chosen
    return rebuilt(frame, lambda column: column.filter(others).extend(combined[column.name]))
