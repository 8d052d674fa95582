"""Read and fit a plan's logs, and plan each of their segments."""

from checkpace._core.documents.fit import Estimate, Fit, FitSegment
from checkpace._core.documents.logs import LogInputs
from checkpace._core.documents.plan import Decision, PlanInputs, PlanSegment
from checkpace._core.errors import InputError
from checkpace._core.findings import Finding
from checkpace._core.vocabulary import Progress
from checkpace._core.wording import counted, format_duration
from checkpace._failures.estimate import Part, as_document, fit_segments, fit_whole, read_subject
from checkpace._planning.decision import decide
from checkpace._planning.from_log import outlook_of
from checkpace._planning.outlook import Outlook

_FEWEST_INCIDENTS = 3


def study_logs(
    inputs: PlanInputs, progress: Progress | None
) -> tuple[list[Outlook], tuple[PlanSegment, ...], Fit]:
    """Give the whole log's outlook under each reading, a plan for each segment, and the fit."""
    subject = read_subject(LogInputs.model_validate(dict(inputs)), progress)
    history, log_inputs, whole = subject.history, subject.inputs, fit_whole(subject)
    if whole.estimate.mtbf is None:
        raise InputError(
            "The log has no exposure to these causes: its attempts took no time, or none "
            f"outlasted the burn-in of {format_duration(inputs.burn_in_s)}. Export a longer period."
        )
    estimate = whole.estimate
    outlooks = [outlook_of(fitted, inputs, estimate.downtime_s) for fitted in whole.readings]
    # Their sorted copies of a large table would otherwise stay beside the segments.
    del subject, whole
    fits, plans = [], []
    for segment, part in fit_segments(history, log_inputs, estimate):
        fits.append(segment)
        plans.append(_plan_segment(segment, part, estimate, inputs))
    return outlooks, tuple(plans), as_document(history, log_inputs, estimate, fits)


def _plan_segment(
    segment: FitSegment, part: Part, whole: Estimate, inputs: PlanInputs
) -> PlanSegment:
    """Enough exposure is a few incidents, or the time for a few at the whole log's rate."""
    assert whole.mtbf
    if segment.gpus or segment.nodes:
        inputs = inputs.model_copy(update={"gpus": segment.gpus, "nodes": segment.nodes})
    worst = part.readings[0].estimate
    mtbf = worst.mtbf
    if mtbf and (
        worst.incidents >= _FEWEST_INCIDENTS or (mtbf.low_s or 0) >= whole.mtbf.planning_s
    ):
        outlooks = [outlook_of(fitted, inputs, whole.downtime_s) for fitted in part.readings]
        decision = decide(outlooks, inputs, in_full=False)
    else:
        finding = Finding(
            code="too_little_exposure",
            message=f"{counted(segment.incidents, 'incident')} in "
            f"{counted(segment.attempts, 'attempt')} cannot set an interval. Use the whole log's.",
        )
        decision = Decision(interval_s=None, mtbf=mtbf, findings=(finding,))
    return PlanSegment._extending(
        decision,
        labels=segment.labels,
        gpus=segment.gpus,
        nodes=segment.nodes,
        attempts=segment.attempts,
        events=worst.events,
        findings=decision.findings + segment.findings,
    )
