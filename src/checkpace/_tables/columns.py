"""Which column holds which field."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from checkpace._core.errors import InputError, quote
from checkpace._core.wording import listing

_DURATIONS = (
    "elapsedraw elapsed duration runtime elapsedtime runduration jobduration runningtime "
    "executiontime resourcesusedwalltime lifetime uptime"
)
# Often a limit rather than a measurement, so these yield to a start and an end.
_DOUBTFUL_DURATIONS = ("walltime", "wallclock", "seconds", "minutes", "hours")

# Each list runs from the most to the least trusted name.
_JOB_NAMES = {
    "id": "jobid job id jobnumber runid instanceid vmid",
    "raw_id": "jobidraw",
    "cluster": "cluster clustername",
    "state": "state jobstate finalstate finalstatus jobstatus status endstate exitstate "
    "outcome result phase endreason",
    "start": "start starttime timestart startedat started startdate startat startts "
    "starttimestamp jobstart jobstarttime begin begintime launchtime launchedat",
    "end": "end endtime timeend endedat ended enddate endat endts endtimestamp jobend "
    "jobendtime finish finishtime finishedat finished stop stoptime stoppedat "
    "completiontime completedat terminatedat",
    "duration": _DURATIONS,
    "suspended": "suspended",
    "gpus": "gpus gpu numgpus numgpu ngpus ngpu gpunum gpucount numberofgpus totalgpus "
    "allocgpus gpusalloc gpusallocated numchips chips accelerators numaccelerators "
    "gpusreq reqgpus gpusrequested requestedgpus",
    "nodes": "nnodes allocnodes nodes numnodes nodenum nodecount numberofnodes nodesalloc "
    "nodesallocated numhosts nhosts nodesreq reqnodes nodesrequested requestednodes",
    "tres": "alloctres tresalloc tres reqtres",
    "gres": "allocgres gresalloc gres reqgres",
    "nodelist": "nodelist hostlist node nodename nodeid host hostname",
    "user": "user username userid uid owner",
    "name": "jobname name",
}
_FAULT_NAMES = {
    "node": "node nodename nodeid host hostname hostid machine machineid server",
    "time": "failedat failuretime faulttime failtime failed downat timestart eventtime "
    "timestamp time datetime start starttime startedat date",
    "repair": "repairedat repairtime repaired recoveredat recoverytime resolvedat restoredat "
    "fixedat upat repair resolved recovered restored fixed timeend end endtime endedat",
    "duration": "repairduration downtime duration",
    "kind": "kind state level faulttype failuretype type category class cause event status",
    "reason": "reason drainreason comment description message",
    "cluster": "cluster clustername",
}
JOB_FIELDS = {field: names.split() for field, names in _JOB_NAMES.items()}
FAULT_FIELDS = {field: names.split() for field, names in _FAULT_NAMES.items()}
SIZE_FIELDS = ("gpus", "nodes", "tres", "gres")
_TIMED_FIELDS = ("start", "end", "duration", "time", "repair")

_UNITS = {
    1e-9: "ns nanoseconds",
    1e-6: "us microseconds",
    1e-3: "ms millis milliseconds",
    1.0: "s sec secs seconds",
    60.0: "m min mins minutes",
    3600.0: "h hr hrs hours",
    86400.0: "d days",
}
_SECONDS_IN = {name: scale for scale, names in _UNITS.items() for name in names.split()}
_KNOWN = {
    name for fields in (JOB_FIELDS, FAULT_FIELDS) for names in fields.values() for name in names
} | {*_DOUBTFUL_DURATIONS, "partition", "account", "exitcode", "submit"}


class NotJobs(InputError):
    """A file lacks the columns of a table of jobs, and may be another kind of record."""


@lru_cache(4096)
def _words(column: str) -> tuple[str, ...]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", column))
    return tuple(re.findall(r"[^\W_]+", spaced.casefold()))


def key(column: str) -> str:
    """A name without its letter case, spaces and punctuation."""
    return "".join(_words(column)) or column


def _stem(column: str) -> str:
    """The key without a trailing unit or zone, as in "duration_s" and "Start (UTC)"."""
    words = list(_words(column))
    while len(words) > 1 and (words[-1] in _SECONDS_IN or words[-1] in ("utc", "in", "epoch")):
        words.pop()
    return "".join(words)


def unit_s(column: str) -> float | None:
    """The seconds in the unit that ends a column's name, or that the name spells out."""
    words = _words(column)
    spelled = (word for word in words if word.endswith(("seconds", "minutes", "hours", "days")))
    return next(
        (_SECONDS_IN[word] for word in (*words[-1:], *spelled) if word in _SECONDS_IN), None
    )


def known_names(cells: Iterable[str], mapped: Iterable[str]) -> int:
    """How many of these would be understood as column names."""
    extra = {key(name) for name in mapped}
    short = {cell for cell in cells if len(cell) < 100}
    return sum(key(cell) in _KNOWN or _stem(cell) in _KNOWN or key(cell) in extra for cell in short)


def find(header: Sequence[str], name: str) -> str | None:
    if name in header:
        return name
    return next((column for column in header if key(column) == key(name)), None)


def no_such_column(file: str, header: Sequence[str], flag: str) -> InputError:
    return InputError(f"{file}: has no column for {flag}. {describe(header)}")


def describe(header: Sequence[str]) -> str:
    return f"Its columns are {listing((quote(name, 30) for name in header if name), 30)}."


def resolve(
    header: Sequence[str], fields: Mapping[str, Sequence[str]], mapped: Mapping[str, str]
) -> dict[str, str]:
    """The column of each field that the table has, with `mapped` taking precedence.

    A field that is mapped to nothing is not read.
    """
    found = {
        field: column
        for field, name in mapped.items()
        if field in fields and name and (column := find(header, name))
    }
    free = [column for column in reversed(header) if column not in found.values()]
    plain = {key(column): column for column in free}
    timed = {_stem(column): column for column in free} | plain
    for field, names in fields.items():
        known = timed if field in _TIMED_FIELDS else plain
        if field not in found and (name := next((n for n in names if n in known), None)):
            found[field] = known[name]
    doubtful = [timed[name] for name in _DOUBTFUL_DURATIONS if name in timed]
    if doubtful and not {"start", "end"} <= found.keys():
        found.setdefault("duration", doubtful[0])
    if {"start", "end"} <= mapped.keys() and "duration" not in mapped:
        found.pop("duration", None)
    return {field: column for field, column in found.items() if mapped.get(field) != ""}
