"""How an attempt ended, from the state that its log gives."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from enum import IntEnum

import polars as pl

from checkpace._core.errors import InputError, quote
from checkpace._core.vocabulary import Cause, Treatment
from checkpace._core.wording import counted, listing
from checkpace._tables.cells import Cells
from checkpace._tables.columns import key


class End(IntEnum):
    """In order of precedence: where records of one attempt differ, the lowest tells most."""

    HARDWARE = 0
    PREEMPTION = 1
    CRASH = 2
    COMPLETED = 3
    CENSORED = 4
    RESIZED = 5
    RUNNING = 6
    PENDING = 7

    @classmethod
    def of(cls, treatment: Cause | Treatment) -> "End":
        return cls[treatment.upper()]


class Stop(IntEnum):
    """What more the log says of a censored attempt's end."""

    PLAIN = 0
    TIMEOUT = 1
    REQUEUED = 2
    VANISHED = 3
    DRAINED = 4


_STOP_SPELLINGS = {
    Stop.TIMEOUT: "timeout to timedout timelimit deadlineexceeded",
    Stop.REQUEUED: "requeued rq requeue requeuehold requeuefed specialexit",
    Stop.VANISHED: "vanished",
}
_STOPS = {name: stop for stop, names in _STOP_SPELLINGS.items() for name in names.split()}
_SPELLINGS = {
    End.HARDWARE: "nodefail nf nodefailed nodefailure nodelost hardware hardwarefailure "
    "deletionbytaintmanager deletionbypodgc",
    End.PREEMPTION: "preempted pr preemption preempt evicted spotinterruption reclaimed "
    "preemptionbyscheduler preemptionbykubescheduler evictionbyevictionapi terminationbykubelet",
    End.CRASH: "failed f fail failure error errored crash crashed outofmemory oom oomkilled",
    End.COMPLETED: "completed cd complete succeeded success successful finished done ok "
    "pass passed",
    End.CENSORED: "cancelled canceled ca cancel killed stopped timeout to timedout timelimit "
    "deadline dl deadlineexceeded requeued rq requeue requeuehold requeuefed specialexit "
    "bootfail bf revoked rv vanished censored",
    End.RESIZED: "resizing rs",
    End.RUNNING: "running r suspended s completing cg configuring cf signaling stageout active",
    End.PENDING: "pending pd queued waiting held resvdelhold",
}
_KNOWN = {name: end for end, names in _SPELLINGS.items() for name in names.split()}


def usual_end(state: str) -> End | None:
    return _KNOWN.get(key(state))


class States:
    """Maps one file's states, and gathers the unknown ones so that one error names them all."""

    def __init__(self, treat: Mapping[str, Treatment]) -> None:
        self._treat = {key(state): End.of(treatment) for state, treatment in treat.items()}
        self._unknown: Counter[str] = Counter()
        self._first_line: int | None = None
        self.seen: set[str] = set()

    def read(self, cells: Cells, usual: Callable[[str], End | None] = usual_end) -> pl.DataFrame:
        """Give each row's `ended` and `stop`.

        `usual` gives the meaning of a state that `--treat` does not name.
        """
        text = cells.values.cast(pl.String)
        cells.refuse(text.is_null(), "every row needs a state. Fill it in, or remove that row.")
        written = text.unique()
        meanings = pl.DataFrame(
            [self._meaning(state, usual) for state in written],
            {"ended": pl.UInt8, "stop": pl.UInt8},
            orient="row",
        )
        rows = meanings[text.cast(pl.Enum(written)).to_physical()] if len(text) else meanings
        ends = rows["ended"]
        if ends.has_nulls():
            unknown = text.filter(ends.is_null())
            names = unknown.unique(maintain_order=True)
            self._unknown.update(dict(zip(names, unknown.unique_counts(), strict=True)))
            self._first_line = self._first_line or cells.lines.filter(ends.is_null())[0]
        return rows

    def is_treated(self, state: str) -> bool:
        return key(state) in self._treat

    def refuse_unknown(self, place: str) -> None:
        if self._unknown:
            common = self._unknown.most_common()
            names = (f"{quote(state, 40)} ({counted(rows, 'row')})" for state, rows in common)
            raise InputError(
                f"{place} {self._first_line}: unknown state {listing(names)}. Say what each "
                f"means, as in --treat {quote(common[0][0].strip() + '=censored')}. "
                "The choices are hardware, preemption, crash and censored."
            )

    def _meaning(self, state: str, usual: Callable[[str], End | None]) -> tuple[int | None, int]:
        plain = re.sub(r"(?i)^\s*(cancell?ed) by\b.*", r"\1", state)
        name = key(plain)
        if plain.endswith("+"):
            # Fixed-width output cut it short, which is harmless while one state alone fits.
            fits = [full for full in _KNOWN | self._treat if full.startswith(name)]
            if len({self._treat.get(full, _KNOWN.get(full)) for full in fits}) == 1:
                name = fits[0]
        self.seen |= {key(state), name}
        default = usual(name if plain.endswith("+") else plain)
        stop = _STOPS.get(name, Stop.PLAIN)
        spellings = [key(state), name]
        if stop == Stop.REQUEUED:
            # One flag settles every requeue, whether the log says RQ or REQUEUE_HOLD.
            spellings.append("requeued")
            self.seen.add("requeued")
        treated = next((self._treat[s] for s in spellings if s in self._treat), None)
        end = default if treated is None else treated
        if default == End.RUNNING and end == End.CENSORED:
            # It is censored already, and must still count as open where it has no duration.
            end = End.RUNNING
        if end != End.CENSORED or (treated is not None and stop != Stop.TIMEOUT):
            # Once the user has said what a state means, it is no longer in doubt.
            stop = Stop.PLAIN
        return None if end is None else int(end), int(stop)
