"""The function behind `checkpace fit`."""

from collections.abc import Iterable
from typing import Unpack

from checkpace._api.keywords import FitKeywords
from checkpace._api.options import read_log_options, takes_options
from checkpace._core.documents.fit import Fit
from checkpace._core.documents.logs import LogInputs
from checkpace._core.values import Path
from checkpace._core.vocabulary import Progress
from checkpace._failures.estimate import fit_logs


@takes_options(LogInputs)
def fit(
    *logs: Path | Iterable[Path],
    on_progress: Progress | None = None,
    **options: Unpack[FitKeywords],
) -> Fit:
    """Fit the failure rate from a scheduler's logs, for each cause and with 95% intervals.

    The mean time between interruptions is the exposure divided by the events. The options are the
    flags of `checkpace fit`, such as `gpus=64`. Raises `InputError` for bad options or a bad log.
    """
    return fit_logs(LogInputs(**read_log_options(LogInputs, logs, options)), on_progress)
