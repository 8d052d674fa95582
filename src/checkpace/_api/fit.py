from collections.abc import Iterable
from typing import Unpack

from checkpace._api.arguments import Path
from checkpace._api.options import FitOptions, read_options
from checkpace._core.documents.fit import Fit
from checkpace._core.documents.logs import LogInputs
from checkpace._core.vocabulary import Progress
from checkpace._failures.estimate import fit_logs


def fit(
    *logs: Path | Iterable[Path], on_progress: Progress | None = None, **options: Unpack[FitOptions]
) -> Fit:
    """Mean time between interruptions = exposure / events, for each cause, with 95% intervals.

    The options are the flags of `checkpace fit`, such as `gpus=64` and `burn_in="5m"`.
    Raises `InputError` for bad options or a bad log.
    """
    return fit_logs(
        LogInputs(**read_options(logs, options, FitOptions.__annotations__)), on_progress
    )
