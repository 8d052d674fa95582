"""How an attempt ended, from the state that its log gives."""

import re
from collections import Counter
from collections.abc import Callable, Mapping

import polars as pl

from checkpace._core.endings import AttemptEnd, StopReason
from checkpace._core.errors import InputError, quote
from checkpace._core.vocabulary import Treatment
from checkpace._core.wording import counted, listing
from checkpace._tables.cells import Cells
from checkpace._tables.columns import key

_STOP_SPELLINGS = {
    StopReason.TIMEOUT: "timeout to timedout timelimit deadlineexceeded",
    StopReason.REQUEUED: "requeued rq requeue requeuehold rh requeuefed rf specialexit se",
    StopReason.VANISHED: "vanished",
}
_STOPS = {name: stop for stop, names in _STOP_SPELLINGS.items() for name in names.split()}
_SPELLINGS = {
    AttemptEnd.HARDWARE: "nodefail nf nodefailed nodefailure nodelost hardware hardwarefailure "
    "deletionbytaintmanager deletionbypodgc",
    AttemptEnd.PREEMPTION: "preempted pr preemption preempt evicted spotinterruption reclaimed "
    "preemptionbyscheduler preemptionbykubescheduler evictionbyevictionapi terminationbykubelet",
    AttemptEnd.CRASH: "failed f fail failure error errored crash crashed outofmemory oom oomkilled",
    AttemptEnd.COMPLETED: "completed cd complete succeeded success successful finished done ok "
    "pass passed",
    AttemptEnd.CENSORED: "cancelled canceled ca cancel killed stopped timeout to timedout "
    "timelimit deadline dl deadlineexceeded requeued rq requeue requeuehold requeuefed specialexit "
    "rh rf se bootfail bf revoked rv vanished censored",
    AttemptEnd.RESIZED: "resizing rs",
    AttemptEnd.RUNNING: "running r suspended s completing cg configuring cf signaling stageout "
    "active",
    AttemptEnd.PENDING: "pending pd queued waiting held resvdelhold",
}
_KNOWN = {name: end for end, names in _SPELLINGS.items() for name in names.split()}


def usual_end(state: str) -> AttemptEnd | None:
    return _KNOWN.get(key(state))


class States:
    """Maps one file's states, and gathers the unknown ones so that one error names them all."""

    def __init__(self, treat: Mapping[str, Treatment]) -> None:
        self._treat = {key(state): AttemptEnd.of(treatment) for state, treatment in treat.items()}
        self._unknown: Counter[str] = Counter()
        self._first_line: int | None = None
        self.seen: set[str] = set()

    def read(
        self, cells: Cells, usual: Callable[[str], AttemptEnd | None] = usual_end
    ) -> pl.DataFrame:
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

    def _meaning(
        self, state: str, usual: Callable[[str], AttemptEnd | None]
    ) -> tuple[int | None, int]:
        plain = re.sub(r"(?i)^\s*(cancell?ed) by\b.*", r"\1", state)
        name = key(plain)
        if plain.endswith("+"):
            # Fixed-width output cut it short, which is harmless while one state alone fits.
            fits = [full for full in _KNOWN | self._treat if full.startswith(name)]
            if len({self._treat.get(full, _KNOWN.get(full)) for full in fits}) == 1:
                name = fits[0]
        self.seen |= {key(state), name}
        default = usual(name if plain.endswith("+") else plain)
        stop = _STOPS.get(name, StopReason.PLAIN)
        spellings = [key(state), name]
        if stop == StopReason.REQUEUED:
            # One flag settles every requeue, whether the log says RQ or REQUEUE_HOLD.
            spellings.append("requeued")
            self.seen.add("requeued")
        treated = next((self._treat[s] for s in spellings if s in self._treat), None)
        end = default if treated is None else treated
        if default == AttemptEnd.RUNNING and end == AttemptEnd.CENSORED:
            # It is censored already, and must still count as open where it has no duration.
            end = AttemptEnd.RUNNING
        if end != AttemptEnd.CENSORED or (treated is not None and stop != StopReason.TIMEOUT):
            # Once the user has said what a state means, it is no longer in doubt.
            stop = StopReason.PLAIN
        return None if end is None else int(end), int(stop)
