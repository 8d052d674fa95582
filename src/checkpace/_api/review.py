"""The function behind `checkpace review`."""

import shlex
from collections.abc import Iterable
from typing import Unpack

from checkpace._api.keywords import ReviewKeywords
from checkpace._api.options import read_file_names, read_progress, takes_options
from checkpace._api.plan import make_plan
from checkpace._core import files
from checkpace._core.documents.plan_inputs import PlanInputs
from checkpace._core.documents.review import Proposal, Review, ReviewInputs, ReviewOptions
from checkpace._core.errors import InputError
from checkpace._core.options import read_options, write_flags
from checkpace._core.values import Path
from checkpace._core.vocabulary import Progress
from checkpace._review.next_plan import next_plan_options
from checkpace._review.reviewing import ReviewResult, review_run
from checkpace._runlogs.frameworks import PRESETS


@takes_options(ReviewOptions)
def review(
    *sources: Path | Iterable[Path],
    on_progress: Progress | None = None,
    **options: Unpack[ReviewKeywords],
) -> Review:
    """Show where a run's time went, and whether its plan still holds.

    `sources` are one run's ledger, its logs, or a table of its events. The options are the flags
    of `checkpace review`. Raises `InputError` for bad input.
    """
    given = read_options(ReviewOptions, options)
    if "progress" in given:
        given["progress"] = read_progress(given["progress"], PRESETS)
    metrics_file = given.pop("prometheus", None)
    inputs = ReviewInputs(sources=read_file_names(sources), **given)
    _check(inputs, metrics_file)
    result = review_run(inputs, on_progress)
    document = result.document.model_copy(update={"proposal": _propose_plan(result)})
    if metrics_file is not None:
        from checkpace._report.metrics import write_metrics

        write_metrics(document, metrics_file)
    return document


def _check(inputs: ReviewInputs, metrics_file: str | None) -> None:
    if bool(inputs.step_flops) != bool(inputs.peak_flops):
        raise InputError("The MFU needs both --step-flops and --peak-flops. Add the other.")
    if inputs.treat and not inputs.scheduler_log:
        raise InputError("--treat is for the states in --scheduler-log FILE. Add that.")
    if metrics_file is not None:
        input_files = [*inputs.sources, *inputs.scheduler_log]
        if inputs.plan:
            input_files.append(inputs.plan)
        files.check_output(metrics_file, input_files, "--prometheus")


def _propose_plan(result: ReviewResult) -> Proposal | None:
    """Make the plan that should follow, and the command that gives the same plan."""
    options = next_plan_options(result)
    if options is None:
        return None
    plan = make_plan(PlanInputs(**options))
    flags = write_flags(PlanInputs, options)
    return Proposal(
        interval_s=plan.interval_s,
        goodput=1 - plan.expected.total_loss if plan.expected else None,
        command=shlex.join(["checkpace", "plan", *flags, "-o", "new-plan.json"]),
    )
