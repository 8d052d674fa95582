"""Turn a log of node faults into each node's spells in service."""

import re
from collections import Counter

import polars as pl

from checkpace._core.documents.logs import LogInputs
from checkpace._core.errors import InputError
from checkpace._core.findings import Finding
from checkpace._core.vocabulary import DAY
from checkpace._core.wording import clock_time, counted
from checkpace._history import columns, quantities
from checkpace._history.cells import Cells
from checkpace._history.history import Fleet
from checkpace._history.selection import NOT_SELECTED, Selection
from checkpace._history.states import End, States
from checkpace._history.table import Table, without
from checkpace._history.times import Clock

NO_FAULT = "is time out of service, not a fault"
_SLURM_FAULT = re.compile(r"down|fail|no_?respond|\*")
_SLURM_PLANNED = re.compile(r"dr(ai)?n|maint|power|boot|future|idle|alloc|mix|resv|plan|cloud|[$~]")
_SLURM_NO_JOBS = re.compile(r"maint|power|[$~]")
_NOT_FAULTS = frozenset(
    {"up", "ok", "online", "healthy", "idle", "resume", "resumed", "recovered", "recovery"}
    | {"maint", "maintenance", "planned", "scheduled", "plannedmaintenance", "drain", "drained"}
)


def is_fault_log(table: Table, inputs: LogInputs) -> bool:
    jobs = columns.resolve(table.header, columns.JOB_FIELDS, inputs.column).keys()
    faults = columns.resolve(table.header, columns.FAULT_FIELDS, inputs.column).keys()
    sized = any(field in jobs or field in inputs.column for field in columns.SIZE_FIELDS)
    like_jobs = (table.from_slurm and not inputs.fleet) or (sized and "state" in jobs)
    return bool(inputs.column.keys() & {"node", "time"}) or (
        {"node", "time"} <= faults and not like_jobs
    )


class FaultReader:
    def __init__(self, table: Table, inputs: LogInputs) -> None:
        self.table = table
        self.clock = Clock(inputs.date_format)
        self.states = States(inputs.treat)
        self.selection = Selection(table, inputs, columns.FAULT_FIELDS)
        self.fields = self.selection.fields
        self.registered: list[float] = []
        """The times of sacctmgr's events of the whole cluster."""
        self._drains = {columns.key(state): as_ for state, as_ in inputs.treat.items()}.get("drain")
        self._from_sacctmgr = {"nodename", "timestart"} <= set(map(columns.key, table.header))
        table.format = "sacctmgr-events" if self._from_sacctmgr else "node-faults"
        for field in {"node", "time"} - self.fields.keys():
            raise columns.no_such_column(table.name, table.header, f"--column {field}=COLUMN")
        repair, time = self.fields.get("repair"), self.fields["time"]
        if repair and columns.unit_s(repair) and not columns.unit_s(time):
            self.fields["duration"] = self.fields.pop("repair")
        if not self.fields.keys() & {"repair", "duration"}:
            message = (
                f"{table.name} has no repair times, so time under repair counts as exposure and "
                "the rate comes out a little low. If it has them: --column repair=COLUMN"
            )
            table.findings.append(Finding(code="no_repair_times", message=message))
        if not inputs.fleet:
            raise InputError(
                f"{table.name}: is a log of node faults, which omits the healthy nodes. Give the "
                "number of nodes that it covers with --fleet N. If it lists jobs, name their "
                "size with --column gpus=COLUMN or --column nodes=1."
            )

    def read(self) -> pl.DataFrame:
        """A row for each fault: `nodelist`, `time`, `repair`, `ended` and `selected`."""
        parts = [self._faults(batch) for batch in self.selection.batches()]
        self.states.refuse_unknown(f"{self.table.name}, {self.table.place}")
        return pl.concat(parts) if parts else pl.DataFrame()

    def _faults(self, batch: pl.DataFrame) -> pl.DataFrame:
        if self._from_sacctmgr:
            nameless = batch[self.fields["node"]].is_null()
            whole = Cells.of(self.table, batch.filter(nameless), self.fields["time"])
            self.registered += self.clock.read(whole).drop_nulls().to_list()
            batch = self.table.without(batch, nameless, "is an event of the whole cluster")
        cells = {field: Cells.of(self.table, batch, name) for field, name in self.fields.items()}
        node = cells["node"].values.cast(pl.String).str.strip_chars().str.to_lowercase()
        cells["node"].refuse(node.is_null(), "a fault needs its node. Fill it in.")
        cells["node"].refuse(node.str.ends_with("+"), "is cut short. Export it with sacctmgr -P.")
        cells["node"].refuse(
            node.str.contains(r"[,\[]"), "names several nodes. Give each a row of its own."
        )
        time = self.clock.read(cells["time"])
        cells["time"].refuse(time.is_null(), "a fault needs its time. Fill it in.")
        repair = time
        if "repair" in cells:
            repair = self.clock.read(cells["repair"])
            cells["repair"].refuse(
                repair < time,
                "is before the fault. Correct it, or, if the column holds the length of the "
                "repair, use --column duration=COLUMN.",
            )
        elif "duration" in cells:
            repair = time + quantities.durations(cells["duration"])
        cluster, kind = (
            cells[field].values.cast(pl.String) if field in cells else node.clear(len(node))
            for field in ("cluster", "kind")
        )
        return pl.DataFrame(
            {
                "nodelist": node,
                "cluster": cluster,
                "kind": kind,
                "time": time,
                "repair": repair,
                "ended": self._ends(cells.get("kind"), len(batch)),
                "selected": self.selection.matches(batch),
                "continues": pl.repeat(self._from_sacctmgr, len(batch), eager=True),
            }
        ).with_columns(self.selection.labels(batch))

    def _slurm_end(self, state: str) -> End | None:
        """A drained node finishes its jobs first, so only a node that went down is a fault."""
        state = state.lower()
        if _SLURM_FAULT.search(state) and not _SLURM_NO_JOBS.search(state):
            return End.HARDWARE
        # --treat DRAIN also covers the likes of IDLE+DRAIN and DRNG.
        if self._drains and re.search(r"dr(ai)?n", state):
            self.states.seen.add("drain")
            return End.of(self._drains)
        return End.CENSORED if _SLURM_PLANNED.search(state) else None

    def _ends(self, kinds: Cells | None, count: int) -> pl.Series:
        if kinds is None:
            return pl.repeat(End.HARDWARE, count, dtype=pl.UInt8, eager=True)
        if self._from_sacctmgr:
            return self.states.read(kinds, self._slurm_end)
        filled = Cells(self.table, kinds.values.cast(pl.String).fill_null(""), kinds.lines)
        return self.states.read(filled, _kind_end)


def _kind_end(kind: str) -> End:
    return End.CENSORED if columns.key(kind) in _NOT_FAULTS else End.HARDWARE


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
    is_fault = pl.col("ended") <= End.CRASH
    reasons = {
        "is outside --since and --until": ~pl.col("time").is_between(since, until),
        NOT_SELECTED: ~pl.col("selected"),
        NO_FAULT: ~is_fault,
        "continues an outage": is_fault.cum_sum().over(outage) > 1,
    }
    counts = pl.repeat(True, len(faults), eager=True)
    for reason, condition in reasons.items():
        leaves = faults.select(condition).to_series() & counts
        left_out[reason] += int(leaves.sum())
        counts &= ~leaves

    labels = [name for name in faults.columns if name.startswith("label")]
    until_fault = faults.select(
        "nodelist",
        *(pl.when(counts).then(name).alias(name) for name in labels),
        ended=pl.when(counts).then("ended").otherwise(int(End.CENSORED)).cast(pl.UInt8),
        start=pl.min_horizontal(pl.col("start").fill_null(since), "time"),
        end="time",
    )
    after_repair = faults.group_by("nodelist", maintain_order=True).agg(start=pl.max("back"))
    healthy = pl.DataFrame({"start": pl.repeat(since, fleet.nodes - len(after_repair), eager=True)})
    until_end = pl.concat([after_repair, healthy], how="diagonal").with_columns(
        ended=pl.lit(End.CENSORED, pl.UInt8), end=pl.lit(until, pl.Float64)
    )
    attempts = (
        pl.concat([until_fault, until_end], how="diagonal")
        .with_columns(pl.col("start", "end").clip(since, until))
        .with_columns(
            pl.col("nodelist").cast(pl.Categorical),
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
            f"The fault log covers no time between {clock_time(since)} and {clock_time(until)}. "
            "Give the period that it covers with --since and --until."
        )
    if len(faults) and not faults["selected"].any():
        raise InputError("No row of the fault log matches --where. Check its spelling.")
    if len(faults) and (since > last or until < faults.select(pl.min("time")).item()):
        raise InputError(
            "The fault log has no row between --since and --until, so it may not cover that "
            f"time at all. Its last time is {clock_time(last)}. Give a period that it covers."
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
            f"{clock_time(fleet.since_s)} to {clock_time(fleet.until_s)}. Quiet time before or "
            "after would lower the rate. To count it: --since and --until"
        )
    if drained := len(faults.filter("continues", pl.col("ended") == End.CENSORED)):
        messages["drains_not_counted"] = (
            f"{counted(drained, 'event')} drained or paused a node, which ends no job by itself, "
            "so they count as time out of service only. To count a state, as when health checks "
            "drain failed nodes, use the like of --treat DRAIN=hardware."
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
