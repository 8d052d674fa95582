"""Read a run's ledger as a log of jobs, with a row for each attempt and a GPU for each rank."""

from collections.abc import Iterator, Sequence

import polars as pl

from checkpace._core.endings import END_OF_ENDING, Ending, StateMeaning
from checkpace._core.vocabulary import Progress
from checkpace._core.wording import counted
from checkpace._runlogs.ledger_files import LedgerFiles
from checkpace._runlogs.ledgers import read_ledger
from checkpace._runlogs.repair import missing_finding, repair_timeline
from checkpace._runlogs.timeline import RunAttempt
from checkpace._schedulers.jobs import JobReader
from checkpace._tables.table import LINE, InputTable

# One --treat FAILED=censored should reach a ledger as it does a scheduler's log.
_TREAT_SYNONYMS: dict[Ending, str] = {
    "finished": "completed",
    "hardware": "nodefail",
    "silent": "nodelost",
    "preemption": "preempted",
    "signal": "evicted",
    "crash": "failed",
}
_STATES: dict[str, StateMeaning] = {
    ending: StateMeaning(end, synonym=_TREAT_SYNONYMS.get(ending))
    for ending, end in END_OF_ENDING.items()
}
_SCHEMA = {"job": str, "state": str, "start_s": float, "duration_s": float, "gpus": int}


class LedgerReader(JobReader):
    """A reader whose states are the run's own endings."""

    own_states = _STATES
    sees_what_runs = True


class LedgerTable(InputTable):
    """A ledger's attempts. They share one job id, so that the gap before each is a downtime."""

    format = "ledger"
    place = "attempt"

    def __init__(self, files: LedgerFiles, progress: Progress | None) -> None:
        timeline = read_ledger(files, progress)
        attempts = repair_timeline(timeline).attempts if timeline.attempts else []
        super().__init__(timeline.name, list(_SCHEMA))
        rows = []
        for attempt in attempts:
            duration_s = attempt.end_s - attempt.start_s
            rows.append((self.name, attempt.ended, attempt.start_s, duration_s, attempt.ranks or 1))
        self._frame = pl.DataFrame(rows, _SCHEMA, orient="row").with_row_index(LINE, 1)
        # A rate does not depend on the step at which the record starts.
        self.findings += [found for found in timeline.findings if found.code != "starts_midway"]
        self.findings += missing_finding(attempts)
        self._report_guessed_causes(attempts)

    def batches(self, wanted: Sequence[str]) -> Iterator[pl.DataFrame]:
        yield self._frame.select(LINE, *wanted)

    def _report_guessed_causes(self, attempts: list[RunAttempt]) -> None:
        silent = sum(attempt.ended == "silent" for attempt in attempts)
        signalled = sum(attempt.ended == "signal" for attempt in attempts)
        if silent or signalled:
            self.add_finding(
                code="causes_assumed",
                message=f"In {self.name}, {counted(silent, 'attempt')} fell silent (taken for "
                f"hardware) and {signalled:,} got a signal (taken for preemption). A cancellation "
                "looks the same. Fit the scheduler's log, or say what they were: "
                "--treat silent=censored or --treat signal=censored",
            )
