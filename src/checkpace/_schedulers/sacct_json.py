"""`sacct --json`, from Slurm 21.08 on, as the columns that sacct's text would have."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import polars as pl

from checkpace._core import units
from checkpace._core.errors import InputError, quote
from checkpace._core.findings import Finding
from checkpace._schedulers.states import usual_end
from checkpace._tables import json_text
from checkpace._tables.streams import Stream
from checkpace._tables.table import BATCH_ROWS, Table, text_frame


class _Wrapped(msgspec.Struct):
    """How 23.02 and later give a number that may be unset."""

    number: int | None = None
    set: bool = True


_Number = int | _Wrapped | None


class _Time(msgspec.Struct):
    elapsed: _Number = None
    start: _Number = None
    end: _Number = None


class _State(msgspec.Struct):
    current: str | list[str]


class _Resource(msgspec.Struct):
    type: str
    name: str | None = None
    count: _Number = None


class _Resources(msgspec.Struct):
    allocated: list[_Resource] | None = None


class _Parent(msgspec.Struct):
    job_id: _Number = None
    task_id: _Number = None
    job_offset: _Number = None


class _Job(msgspec.Struct):
    job_id: int
    time: _Time
    state: _State
    tres: _Resources = msgspec.field(default_factory=_Resources)
    array: _Parent = msgspec.field(default_factory=_Parent)
    het: _Parent = msgspec.field(default_factory=_Parent)
    allocation_nodes: _Number = None
    account: str | None = None
    cluster: str | None = None
    constraints: str | None = None
    group: str | None = None
    name: str | None = None
    nodes: str | None = None
    partition: str | None = None
    qos: str | None = None
    user: str | None = None


def _number(value: _Number) -> int | None:
    if isinstance(value, _Wrapped):
        return value.number if value.set else None
    return value


def _job_id(job: _Job) -> str:
    if (parent := _number(job.het.job_id)) and (part := _number(job.het.job_offset)) is not None:
        return f"{parent}+{part}"
    if (parent := _number(job.array.job_id)) and (task := _number(job.array.task_id)) is not None:
        return f"{parent}_{task}"
    return str(job.job_id)


def _columns(job: _Job) -> dict[str, object]:
    state = job.state.current
    return {
        "JobID": _job_id(job),
        "JobIDRaw": job.job_id,
        # A list holds the base state first, and then its flags.
        "State": state if isinstance(state, str) else next(iter(_flags_first(state)), None),
        "Start": _number(job.time.start) or None,
        "End": _number(job.time.end) or None,
        "ElapsedRaw": _number(job.time.elapsed),
        "NNodes": _number(job.allocation_nodes),
        "AllocTRES": ",".join(
            f"{each.type}{'/' + each.name if each.name else ''}={_number(each.count) or 0}"
            for each in job.tres.allocated or ()
        ),
        "NodeList": job.nodes,
        "JobName": job.name,
        "Account": job.account,
        "Cluster": job.cluster,
        "Constraints": job.constraints,
        "Group": job.group,
        "Partition": job.partition,
        "QOS": job.qos,
        "User": job.user,
    }


def _flags_first(states: list[str]) -> list[str]:
    """Text shows ["PENDING", "REQUEUED"] as REQUEUED; any other base state says more."""
    if states[:1] in (["PENDING"], ["RUNNING"]):
        return [*filter(lambda flag: usual_end(flag) is not None, states[1:]), states[0]]
    return states


class SacctJson(Table):
    format = "sacct-json"
    place = "job record"
    from_slurm = True

    def __init__(
        self, stream: Stream, jobs: list[msgspec.Raw], meta: dict[str, Any], errors: list[Any]
    ) -> None:
        super().__init__(stream.name, list(_columns(_Job(0, _Time(), _State("")))))
        self._stream = stream
        self._jobs = jobs
        if errors:
            raise InputError(
                f"{self.name}: sacct reported an error, so jobs may be missing: "
                f"{quote(errors[0], 200)}. Export it again."
            )
        command = meta.get("command")
        self._read_command(" ".join(map(str, command)) if isinstance(command, list) else None)

    def batches(self, wanted: Sequence[str]) -> Iterator[pl.DataFrame]:
        for first in range(0, len(self._jobs), BATCH_ROWS):
            rows = []
            for number, raw in enumerate(self._jobs[first : first + BATCH_ROWS], first + 1):
                job = _columns(json_text.decode(f"{self.name}, {self.place} {number}", raw, _Job))
                rows.append(
                    [None if job[name] in (None, "") else str(job[name]) for name in wanted]
                )
            self._stream.report(first + len(rows), len(self._jobs))
            yield text_frame(rows, range(first + 1, first + len(rows) + 1), wanted)

    def _read_command(self, command: str | None) -> None:
        # Releases that do not record the command give every run of a job, whatever the flags.
        self.shows_requeues = not command or bool(re.search(r" (-[abclnpPvX]*D|--dup)", command))
        if command and re.search(r" (-[abclnpPvXD]*s|--state)", command):
            self.findings.append(
                Finding(
                    code="filtered_by_state",
                    message=f"{self.name} was exported with --state. The jobs that it omits ran "
                    "too, so the failure rate is wrong. Export every state.",
                )
            )
        if command and (start := re.search(r" (?:-S ?|--start\w*[ =])(\d\S+)", command)):
            # sacct has spellings of its own, such as "0516". The rows then show the window.
            with suppress(InputError):
                self.window_start_s = units.moment(start[1], "-S")
