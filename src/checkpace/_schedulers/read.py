"""Read logs of any format into one history, accounting for every row."""

from collections import Counter
from collections.abc import Iterator, Sequence

import polars as pl

from checkpace._core.documents.logs import LogInputs, Rows, Source
from checkpace._core.endings import AttemptEnd, StopReason
from checkpace._core.errors import InputError, quote
from checkpace._core.findings import Finding
from checkpace._core.vocabulary import SACCT_COMMAND, Progress
from checkpace._core.wording import listing
from checkpace._runlogs import ledger_files, lines
from checkpace._schedulers import export_checks, exposure, faults, merge
from checkpace._schedulers.formats import open_table
from checkpace._schedulers.history import Fleet, History
from checkpace._schedulers.jobs import JobReader
from checkpace._schedulers.kubernetes import Pods
from checkpace._schedulers.ledger import LedgerTable
from checkpace._schedulers.spells import spells
from checkpace._schedulers.states import usual_end
from checkpace._tables import columns
from checkpace._tables.streams import Stream, open_stream
from checkpace._tables.table import Table, without

Reader = JobReader | faults.FaultReader


def read_history(
    inputs: LogInputs, progress: Progress | None = None, *, for_rates: bool = True
) -> History:
    """Read the logs. Unless `for_rates`, keep the time that would only mislead a rate."""
    if not inputs.logs:
        raise InputError(f"Give a log, such as the output of:\n{SACCT_COMMAND}")
    fields = columns.JOB_FIELDS | columns.FAULT_FIELDS
    for field in inputs.column.keys() - fields:
        raise InputError(
            f"--column {quote(field)} is not a field. Use {listing(fields, 20, 'or')}."
        )
    readers, frames, periods = [], [], []
    for reader, frame in _read_each(inputs, progress):
        readers.append(reader)
        # With its period given, a log without faults still bounds the rate.
        bounded = inputs.fleet and None not in (inputs.since_s, inputs.until_s)
        frames += [frame] if len(frame) or (bounded and frame.width) else []
        if isinstance(reader, JobReader) and len(frame):
            periods.append(exposure.period_of(frame, reader.table.window_start_s))
        del frame
    if len({type(reader) for reader in readers}) > 1:
        raise InputError(
            "Logs of jobs and logs of node faults would count one interruption twice. "
            "Pass one kind at a time."
        )
    left_out = sum((reader.table.left_out for reader in readers), Counter[str]())
    findings = [finding for reader in readers for finding in reader.table.findings]
    findings += _unused_flags(readers, inputs)
    _require_rows(len(frames), inputs, left_out)

    fleet: Fleet | None = None
    if isinstance(readers[0], faults.FaultReader):
        registered = [t for r in readers if isinstance(r, faults.FaultReader) for t in r.registered]
        attempts, fleet, more = spells(frames, registered, inputs, left_out)
    else:
        same_clock = len({reader.clock.has_zone for reader in readers}) == 1
        attempts, more = merge.across_files(frames, same_clock, left_out)
        more += export_checks.check_ids([reader.fields for reader in readers])
        attempts = merge.join_parts(attempts, left_out)
        unsized = attempts["gpus"].is_null() & attempts["nodes"].is_null()
        attempts = without(attempts, unsized, "has no size", left_out)
        if for_rates and not _running_is_certain(readers, inputs):
            attempts, found = exposure.without_runaways(attempts, left_out)
            more += found
        if for_rates and inputs.since_s is None:
            attempts, found = exposure.within_windows(attempts, list(filter(None, periods)))
            more += found
        attempts = _clip(attempts, inputs, left_out)
        _require_rows(len(attempts), inputs, left_out)
        more += export_checks.check_sources(attempts, [reader.table for reader in readers])
    read = sum(reader.table.rows for reader in readers)
    rows = Rows(
        read=read,
        used=read - left_out.total() if fleet else len(attempts),
        left_out=dict((+left_out).most_common()),
        sources=tuple(map(_source, readers)),
    )
    names = [part for r in readers if isinstance(r, JobReader) for part in r.identity.names]
    attempts = _with_both_sizes(attempts, inputs)
    return History(attempts, rows, _once([*findings, *more]), fleet, names)


def _running_is_certain(readers: Sequence[Reader], inputs: LogInputs) -> bool:
    """A pod listing and a ledger see for themselves what still runs, and `--treat` can vouch."""
    if any(usual_end(state) == AttemptEnd.RUNNING for state in inputs.treat):
        return True
    return any(isinstance(reader.table, Pods | LedgerTable) for reader in readers)


def _read_each(
    inputs: LogInputs, progress: Progress | None
) -> Iterator[tuple[Reader, pl.DataFrame]]:
    """All pod listings come last, as one."""
    pods = None
    ledgers, paths = ledger_files.find(inputs.logs)
    yield from (_read_table(LedgerTable(each, progress), inputs) for each in ledgers)
    for path in paths:
        with open_stream(path, progress) as stream:
            try:
                table = open_table(stream, inputs.column.values())
                if not isinstance(table, Pods):
                    yield _read_table(table, inputs)
                elif pods:
                    pods.absorb(table)
                    pods.name = "the set of pod listings"
                else:
                    pods = table
            except columns.NotJobs as error:
                raise _not_jobs(stream, error) from None
    if pods:
        yield _read_table(pods, inputs)


def _not_jobs(stream: Stream, error: InputError) -> InputError:
    if lines.preset_of(stream.head + b"\n"):
        return InputError(
            f"{stream.name}: is a training log, not a log of jobs. Give it to checkpace review, "
            "or take its costs with checkpace plan --mtbf 8h --costs FILE. To fit a failure "
            "rate, give sacct's export, a table of jobs or a ledger."
        )
    return InputError(
        f"{error} If it is one run's log, or a table of its events, give it to checkpace review."
    )


def _read_table(table: Table, inputs: LogInputs) -> tuple[Reader, pl.DataFrame]:
    if faults.is_fault_log(table, inputs):
        fault_reader = faults.FaultReader(table, inputs)
        return fault_reader, fault_reader.read()
    if inputs.fleet:
        raise InputError(
            f"{table.name}: is not a log of node faults, which --fleet is for. Drop --fleet, "
            "or name the columns with --column node=COLUMN --column time=COLUMN. "
            f"{columns.describe(table.header)}"
        )
    reader = JobReader(table, inputs)
    attempts = reader.read()
    if len(attempts):
        # In other tables the tasks of an array may share their id and start, and all count.
        if table.from_slurm or table.joined:
            attempts = merge.within_file(attempts, table.left_out)
        table.findings += export_checks.check_file(table, attempts)
    return reader, attempts


def _require_rows(count: int, inputs: LogInputs, left_out: Counter[str]) -> None:
    if count:
        return
    names = listing("stdin" if path == "-" else path for path in inputs.logs)
    if not +left_out:
        raise InputError(f"{names}: has no rows. Export a longer period, and every user's jobs.")
    reasons = "; ".join(f"{reason}: {rows:,}" for reason, rows in (+left_out).most_common())
    raise InputError(
        f"{names}: every row was left out ({reasons}). Export a period in which jobs ran, "
        "and check any --where, --since and --until."
    )


def _clip(attempts: pl.DataFrame, inputs: LogInputs, left_out: Counter[str]) -> pl.DataFrame:
    """Keep the exposure and the events between --since and --until."""
    since, until = inputs.since_s, inputs.until_s
    if since is None and until is None:
        return attempts
    if attempts["start"].has_nulls():
        raise InputError(
            "--since and --until need a start or end time for every attempt. "
            "Name its column with --column start=COLUMN, or drop these flags."
        )
    outside = pl.lit(False)
    clipped = {}
    if since is not None:
        outside |= pl.col("end") < since
        clipped["entry"] = (since - pl.col("start")).clip(0, pl.col("duration"))
    if until is not None:
        outside |= pl.col("start") >= until
        cut = pl.col("end") > until
        clipped["ended"] = (
            pl.when(cut).then(pl.lit(AttemptEnd.RUNNING, pl.UInt8)).otherwise("ended")
        )
        clipped["stop"] = pl.when(cut).then(pl.lit(StopReason.PLAIN, pl.UInt8)).otherwise("stop")
        shorter = pl.min_horizontal("duration", until - pl.col("start"))
        clipped["duration"] = pl.when(cut).then(shorter).otherwise("duration")
        clipped["end"] = pl.col("end").clip(upper_bound=until)
    unwanted = attempts.select(outside).to_series()
    attempts = without(attempts, unwanted, "is outside --since and --until", left_out)
    return attempts.with_columns(**clipped)


def _with_both_sizes(attempts: pl.DataFrame, inputs: LogInputs) -> pl.DataFrame:
    if not inputs.gpus_per_node:
        return attempts
    gpus, nodes = pl.col("gpus"), pl.col("nodes")
    if not (attempts["gpus"] > 0).any():
        # A cluster that does not account for GPUs lists none for any job.
        gpus = pl.lit(None, attempts["gpus"].dtype).alias("gpus")
    return attempts.with_columns(
        gpus.fill_null(nodes * inputs.gpus_per_node),
        nodes.fill_null((gpus / inputs.gpus_per_node).ceil()),
    )


def _unused_flags(readers: Sequence[Reader], inputs: LogInputs) -> list[Finding]:
    for field, name in inputs.column.items():
        if name and not any(
            field in r.selection.constants or columns.find(r.table.header, name) for r in readers
        ):
            table = readers[0].table
            raise columns.no_such_column(table.name, table.header, f"--column {field}={name}")
    seen = set().union(*(reader.states.seen for reader in readers))
    return [
        Finding(
            code="treat_unused",
            message=f"No row has the state {quote(state)}, so its --treat changed nothing. "
            "Check the spelling.",
        )
        for state, cause in inputs.treat.items()
        # Giving a state its usual cause settles a reading, whichever spelling the log has.
        if columns.key(state) not in seen and usual_end(state) != AttemptEnd.of(cause)
    ]


def _source(reader: Reader) -> Source:
    table = reader.table
    return Source(
        name=table.name,
        format=table.format,
        rows=table.rows,
        other_lines=table.other_lines,
        columns=reader.fields,
    )


def _once(findings: list[Finding]) -> tuple[Finding, ...]:
    """A hundred daily exports would otherwise repeat each finding a hundred times."""
    counts = Counter(finding.code for finding in findings)
    kept = [f for f in findings if counts[f.code] <= 3]
    for code in (code for code, count in counts.items() if count > 3):
        first = next(finding.message for finding in findings if finding.code == code)
        kept.append(Finding(code=code, message=f"{first} (And {counts[code] - 1} more like it.)"))
    return tuple(kept)
