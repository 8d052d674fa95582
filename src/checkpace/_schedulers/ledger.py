"""A ledger as a table of attempts, for a fit."""

from collections.abc import Iterator, Sequence

import polars as pl

from checkpace._core.endings import Ending
from checkpace._core.findings import Finding
from checkpace._core.vocabulary import Progress
from checkpace._core.wording import counted
from checkpace._runlogs.ledger_files import Files
from checkpace._runlogs.ledgers import read_ledger
from checkpace._runlogs.repair import mend, missing_finding
from checkpace._tables.table import LINE, Table

_STATES: dict[Ending, str] = {
    "finished": "COMPLETED",
    "stopped": "STOPPED",
    "running": "RUNNING",
    "hardware": "NODE_FAIL",
    "silent": "NODE_LOST",
    "preemption": "PREEMPTED",
    "signal": "EVICTED",
    "crash": "FAILED",
}


class LedgerTable(Table):
    format = "ledger"
    place = "attempt"

    def __init__(self, files: Files, progress: Progress | None) -> None:
        timeline = read_ledger(files, progress)
        attempts = mend(timeline).attempts if timeline.attempts else []
        self._frame = pl.DataFrame(
            [
                # One id for the run, so that the gap before each relaunch is a downtime.
                (timeline.name, _STATES[e.ended], e.start_s, e.end_s - e.start_s, e.ranks or 1)
                for e in attempts
            ],
            {"job": str, "state": str, "start_s": float, "duration_s": float, "gpus": int},
            orient="row",
        ).with_row_index(LINE, 1)
        super().__init__(timeline.name, self._frame.columns[1:])
        self.findings = [each for each in timeline.findings if each.code != "starts_midway"]
        self.findings += missing_finding(attempts)
        silent, signalled = (sum(e.ended == how for e in attempts) for how in ("silent", "signal"))
        if silent or signalled:
            self.findings.append(
                Finding(
                    code="causes_assumed",
                    message=f"In {self.name}, {counted(silent, 'attempt')} fell silent (NODE_LOST, "
                    f"taken for hardware) and {signalled:,} got a signal (EVICTED, taken for "
                    "preemption). A cancellation looks the same. Fit the scheduler's log, or say "
                    "what they were: --treat EVICTED=censored",
                )
            )

    def batches(self, wanted: Sequence[str]) -> Iterator[pl.DataFrame]:
        yield self._frame.select(LINE, *wanted)
