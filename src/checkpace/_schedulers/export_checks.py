"""Findings about how a log was exported."""

from collections.abc import Iterator, Mapping, Sequence

import polars as pl

from checkpace._core.endings import AttemptEnd
from checkpace._core.findings import Finding
from checkpace._core.wording import counted
from checkpace._schedulers import merge
from checkpace._tables.table import Table
from checkpace._tables.times import are_dates_only


def check_file(table: Table, attempts: pl.DataFrame) -> Iterator[Finding]:
    if table.from_slurm and not table.shows_requeues and not _shows_a_requeue(attempts):
        yield Finding(
            code="no_duplicates",
            message=f"No job in {table.name} ran twice. Without --duplicates, sacct shows only "
            "the last attempt of a requeued job, so the interruptions before it vanish. If the "
            "export did not use sacct --duplicates (-D), make it again.",
        )
    if not table.from_slurm and (alike := merge.count_alike(attempts)):
        yield Finding(
            code="rows_alike",
            message=f"{table.name} has {counted(alike, 'row')} with the id, start and duration of "
            "another. Each was counted, as is right for the tasks of an array. If they are "
            "repeats, the rate looks surer than it is: remove them, or pass each export as its own "
            "file.",
        )
    if table.joined and ("job" not in attempts or attempts["start"].has_nulls()):
        yield Finding(
            code="overlap_unknown",
            message=f"{table.name} joins several exports, and lacks the job id or start time that "
            "would show an attempt to be in two of them. Pass each export as its own file.",
        )
    if table.from_slurm and are_dates_only(attempts["start"]):
        yield Finding(
            code="dates_only",
            message=f"The times in {table.name} are dates only, so a job's runs on one day count "
            "as one, and the hours at which jobs fail are unknown. Export the times too.",
        )


def _shows_a_requeue(attempts: pl.DataFrame) -> bool:
    if "job" not in attempts.columns:
        return False
    # Runs of one job lie close together, so the first rows nearly always settle it.
    return any(
        merge.shared(some["job"].filter(some["part"].fill_null(0) == 0)).any()
        for some in (attempts.head(100_000), attempts)
    )


def check_ids(files: Sequence[Mapping[str, str]]) -> Iterator[Finding]:
    kinds = {frozenset(fields.keys() & {"id", "raw_id"}) for fields in files}
    if {frozenset({"id"}), frozenset({"raw_id"})} <= kinds:
        yield Finding(
            code="overlap_unknown",
            message="One log has only JobID and another only JobIDRaw. These differ for arrays and "
            "heterogeneous jobs, which count twice if both logs hold them. Export both columns.",
        )


def check_sources(attempts: pl.DataFrame, tables: Sequence[Table]) -> Iterator[Finding]:
    ledgers = sum(table.format == "ledger" for table in tables)
    if not ledgers:
        yield from _check_states(attempts, tables[0].from_slurm)
    elif ledgers < len(tables):
        yield Finding(
            code="overlap_unknown",
            message="An attempt that is both in a ledger and in a scheduler's log counts twice. "
            "If the log covers that run, leave its ledger out.",
        )


def _check_states(attempts: pl.DataFrame, from_slurm: bool) -> Iterator[Finding]:
    ended = attempts["ended"]
    interrupted = int((ended <= AttemptEnd.CRASH).sum())
    # A cluster always has completed jobs; a table of one run's attempts may have none.
    lacks_usual = from_slurm and interrupted and not (ended == AttemptEnd.COMPLETED).any()
    if interrupted == len(ended) > 1 or lacks_usual:
        yield Finding(
            code="filtered_by_state",
            message=f"{interrupted:,} of {counted(len(ended), 'attempt')} were interrupted and "
            "none completed, as in an export filtered by state. The time that other jobs ran is "
            "then missing, and the rate comes out too high. Export every state.",
        )
    elif not interrupted and len(ended) >= 100:
        yield Finding(
            code="filtered_by_state",
            message=f"None of {len(ended):,} attempts failed, even at start-up, as in an export "
            "filtered by state. The rate would then come out too low. Export every state.",
        )
