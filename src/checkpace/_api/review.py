import shlex
from collections.abc import Iterable
from typing import Any, Unpack

from checkpace._api.arguments import Path
from checkpace._api.options import ReviewOptions, read_options
from checkpace._api.plan import plan
from checkpace._core import files
from checkpace._core.documents.review import Proposal, Review, ReviewInputs
from checkpace._core.errors import InputError
from checkpace._core.vocabulary import Progress
from checkpace._review.next_plan import next_flags
from checkpace._review.reviewing import Reviewed, review_run


def review(
    *sources: Path | Iterable[Path],
    on_progress: Progress | None = None,
    **options: Unpack[ReviewOptions],
) -> Review:
    """Where a run's time went, and whether its plan still holds.

    `sources` are one run's ledger, its logs, or a table of its events. The options are the flags
    of `checkpace review`. Raises `InputError` for bad input.
    """
    given = read_options(sources, options, ReviewOptions.__annotations__)
    metrics = given.pop("prometheus", None)
    inputs = ReviewInputs(sources=given.pop("logs"), **given)
    if bool(inputs.step_flops) != bool(inputs.peak_flops):
        raise InputError("The MFU needs both --step-flops and --peak-flops. Add the other.")
    if inputs.treat and not inputs.scheduler_log:
        raise InputError("--treat is for the states in --scheduler-log FILE. Add that.")
    if metrics is not None:
        read = [*inputs.sources, *inputs.scheduler_log, *filter(None, [inputs.plan])]
        files.check_output(metrics, read, "--prometheus")
    reviewed = review_run(inputs, on_progress)
    document = reviewed.document.model_copy(update={"proposal": _proposal(reviewed)})
    if metrics is not None:
        from checkpace._report.metrics import write_metrics

        write_metrics(document, metrics)
    return document


def _proposal(reviewed: Reviewed) -> Proposal | None:
    """The plan is made from the command's own words, so that running it gives the same."""
    if not (flags := next_flags(reviewed)):
        return None
    words = ["checkpace", "plan"]
    for name, value in flags.items():
        for each in value if isinstance(value, list) else [value]:
            words += [f"--{name.replace('_', '-')}", *[str(each)] * (each is not True)]
    options: dict[str, Any] = flags
    new = plan(**options)
    return Proposal(
        interval_s=new.interval_s,
        goodput=1 - new.expected.total_loss if new.expected else None,
        command=shlex.join([*words, "-o", "new-plan.json"]),
    )
