"""Read a run from any of its records."""

from pathlib import Path

from checkpace._core.documents.review import RunInputs
from checkpace._core.errors import InputError
from checkpace._core.vocabulary import Progress
from checkpace._core.wording import listing
from checkpace._runlogs import ledger_files
from checkpace._runlogs.ledgers import read_ledger
from checkpace._runlogs.repair import repair_timeline
from checkpace._runlogs.timeline import Timeline


def read_run(inputs: RunInputs, progress: Progress | None) -> Timeline:
    """Read one run's ledger, log or table of events into its repaired attempts."""
    if not inputs.sources:
        raise InputError("Give a run's ledger, its log, or a table of its events.")
    ledgers, others = ledger_files.find(inputs.sources)
    if len(ledgers) > 1 or (ledgers and others):
        raise InputError(
            f"{listing(inputs.sources, 3)} are not one run's ledger. Review one at a time, and "
            "give a scheduler's log in --scheduler-log."
        )
    if ledgers:
        if inputs.progress or inputs.saved:
            raise InputError(
                "--progress and --saved are for a log, and this is a ledger. Drop them."
            )
        timeline = read_ledger(ledgers[0], progress)
    else:
        # This is imported late because it loads Polars, which a ledger does not need.
        from checkpace._runlogs.logs import read_logs

        # A file that is named twice, by whichever paths, is read once.
        once = {path if path == "-" else Path(path).resolve(): path for path in others}
        timeline = read_logs(list(once.values()), inputs, progress)
    if not timeline.attempts:
        raise InputError(f"{timeline.name}: holds no attempt yet. Try again once the job runs.")
    return repair_timeline(timeline)
