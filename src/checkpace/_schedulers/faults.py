"""Turn a log of node faults into a row for each fault."""

import re

import polars as pl

from checkpace._core.documents.logs import LogInputs
from checkpace._core.endings import AttemptEnd
from checkpace._core.errors import InputError
from checkpace._core.findings import Finding
from checkpace._schedulers.drains import judge_drain
from checkpace._schedulers.selection import Selection
from checkpace._schedulers.states import States
from checkpace._tables import columns, quantities
from checkpace._tables.cells import Cells
from checkpace._tables.table import Table
from checkpace._tables.times import Clock

_SLURM_FAULT = re.compile(r"down|fail|no_?respond|\*")
_SLURM_PLANNED = re.compile(r"dr(ai)?n|maint|power|boot|future|idle|alloc|mix|resv|plan|cloud|[$~]")
_SLURM_NO_JOBS = re.compile(r"maint|power|[$~]")
_DRAIN = r"dr(ai)?n"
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
        """A row for each fault: `nodelist`, `time`, `repair`, `ended`, `drain` and `selected`."""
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
        ended = self._ends(cells.get("kind"), len(batch))
        drain = self._drains_by_reason(kind, ended, cells.get("reason"))
        return pl.DataFrame(
            {
                "nodelist": node,
                "cluster": cluster,
                "kind": kind,
                "time": time,
                "repair": repair,
                "ended": ended.set(drain == "fault", AttemptEnd.HARDWARE),
                "drain": drain,
                "selected": self.selection.matches(batch),
                "continues": pl.repeat(self._from_sacctmgr, len(batch), eager=True),
            }
        ).with_columns(self.selection.labels(batch))

    def _drains_by_reason(
        self, kind: pl.Series, ended: pl.Series, reasons: Cells | None
    ) -> pl.Series:
        """Judge each drain whose meaning `--treat` has not given. Other rows are "settled"."""
        state = kind.fill_null("").str.to_lowercase()
        is_open = (ended == AttemptEnd.CENSORED).fill_null(False) & state.str.contains(_DRAIN)
        is_open &= ~state.str.contains(_SLURM_NO_JOBS.pattern)
        is_open &= ~state.is_in([s for s in state.unique() if self.states.is_treated(s)])
        if self._drains or not is_open.any():
            return pl.repeat("settled", len(kind), eager=True)
        text = reasons.values.cast(pl.String) if reasons else kind.clear(len(kind))
        text = text.fill_null("")
        verdicts = {reason: judge_drain(reason) for reason in text.unique()}
        return text.replace_strict(verdicts, return_dtype=pl.String).set(~is_open, "settled")

    def _slurm_end(self, state: str) -> AttemptEnd | None:
        """By its state alone, only a node that went down has failed. A drain has its reason."""
        state = state.lower()
        if _SLURM_FAULT.search(state) and not _SLURM_NO_JOBS.search(state):
            return AttemptEnd.HARDWARE
        # --treat DRAIN also covers the likes of IDLE+DRAIN and DRNG.
        if self._drains and re.search(_DRAIN, state):
            self.states.seen.add("drain")
            return AttemptEnd.of(self._drains)
        return AttemptEnd.CENSORED if _SLURM_PLANNED.search(state) else None

    def _ends(self, kinds: Cells | None, count: int) -> pl.Series:
        if kinds is None:
            return pl.repeat(AttemptEnd.HARDWARE, count, dtype=pl.UInt8, eager=True)
        if self._from_sacctmgr:
            return self.states.read(kinds, self._slurm_end)["ended"]
        filled = Cells(self.table, kinds.values.cast(pl.String).fill_null(""), kinds.lines)
        return self.states.read(filled, _kind_end)["ended"]


def _kind_end(kind: str) -> AttemptEnd:
    return AttemptEnd.CENSORED if columns.key(kind) in _NOT_FAULTS else AttemptEnd.HARDWARE
