"""Did a notice lead to a save that was durable in time, and that the relaunch used?"""

from collections.abc import Sequence

from checkpace._core import ledger
from checkpace._core.documents.measured import NoticeShare
from checkpace._core.endings import ending
from checkpace._core.samples import notice_share
from checkpace._core.wording import seconds, span
from checkpace._drill.judging import resume
from checkpace._drill.judging.outcome import Outcome
from checkpace._drill.reference import Reference
from checkpace._drill.trials import Trial

_PROMPT_STEPS = 3
_AGREED_STEPS = 40
"""More than ranks need to agree on a notice."""


def durable_s(trial: Trial, reference: Reference) -> float | None:
    """From the notice until its save was seen to finish. None if it led to none."""
    trace = trial.first
    if reference.has_ledger:
        steps = [each.step for each in trace.all(ledger.Notice)]
        ends = [each.at for each in trace.saves if steps and each.step >= steps[0]]
    else:
        ends = (_announced if reference.sees_saves else _written)(trial, reference)
    first = trial.second.steps.first if trial.second else None
    unused = first is not None and first <= trial.at_step - (reference.grid[0] == 0)
    return trace.between(trial.notified_at, min(ends)) if ends and not unused else None


def _announced(trial: Trial, reference: Reference) -> list[float]:
    ends = [
        each.at
        for each in trial.first.saves
        if each.at > trial.notified_at
        and (step := reference.saved_step(each)) >= trial.at_step
        and not _is_routine(trial, step, reference.fixed_saves, reference)
    ]
    # A regular save may have been under way, ahead of the one with which it stopped.
    return ends if _trained_on(trial, reference) else ends[-1:]


def _written(trial: Trial, reference: Reference) -> list[float]:
    """All that shows the end of an unseen save is the script's exit, or its next step."""
    trace, usual = trial.first, [shown for shown, _ in reference.writes(reference.runs[0])]
    begun = [
        at
        for shown, at in reference.writes(trace)
        if at > trial.notified_at and not _is_routine(trial, shown, usual, reference)
    ]
    # A note that says "preempted" is no checkpoint.
    if not any(
        at > trial.notified_at and 2 * size >= reference.bulk_bytes for at, size in trace.files
    ):
        return []
    if begun and _trained_on(trial, reference):
        return [at for at in trace.steps.seen.values() if at > begun[0]]
    return [trace.ended] if begun and trace.status is not None and trace.status != -9 else []


def _is_routine(trial: Trial, step: int, usual: Sequence[int], reference: Reference) -> bool:
    """A script that trains on saves at its usual steps, notice or none."""
    late = step > trial.at_step + _PROMPT_STEPS * reference.stride
    return _trained_on(trial, reference) and (late or step in usual)


def _trained_on(trial: Trial, reference: Reference) -> bool:
    last = trial.first.steps.last
    return last >= reference.grid[-1] or last > trial.at_step + _AGREED_STEPS * reference.stride


def cut_off_s(trial: Trial, reference: Reference, grace_s: float) -> float | None:
    """How long a save had, if it was still unfinished after the grace period."""
    waited_s = trial.first.ended - trial.notified_at
    stalled = trial.second and not _trained_on(trial, reference) and not trial.first.workers_died
    unsaved = durable_s(trial, reference) is None
    return waited_s if stalled and unsaved and waited_s > grace_s else None


def judge(trial: Trial, reference: Reference, signal: str, grace_s: float) -> Outcome:
    if not trial.second:
        return resume.TOO_FAST
    after = f"After SIG{signal} at step {trial.at_step:,},"
    took_s = durable_s(trial, reference)
    first = trial.second.steps.first
    if took_s is None or trial.first.workers_died:
        lines = trial.first.lines if (trial.first.status or 0) > 0 else ()
        return Outcome("failed", f"{after} {_why_not(trial, reference, grace_s)}", lines)
    if took_s > grace_s:
        return Outcome(
            "failed",
            f"{after} the save was durable in {seconds(took_s)}, which outlasts the grace period "
            f"of {span(grace_s)}.",
        )
    at_the_end = (
        first is None and not trial.second.status and trial.first.steps.last >= reference.grid[-1]
    )
    if not at_the_end and (problem := resume.went_wrong(trial.second, reference)):
        return problem._replace(detail=f"{after} it saved, but {problem.detail}")
    return Outcome("passed", "")


def _why_not(trial: Trial, reference: Reference, grace_s: float) -> str:
    trace = trial.first
    waited = seconds(max(trace.ended - trial.notified_at, 0))
    if trial.outlived:
        return (
            "the launcher died and its workers ran on: the signal never reached them. Start them "
            "with exec, or pass the signal on."
        )
    if trace.workers_died:
        return (
            "the loader's workers died of the signal, which breaks off a save. Shield them: "
            "checkpace.protect(loader)"
        )
    if _trained_on(trial, reference):
        return "training went on with no save. The signal is ignored, or never reaches the workers."
    if cut_off_s(trial, reference, grace_s):
        return f"no save had finished {waited} later, past the grace period of {span(grace_s)}."
    how = "still ran" if trace.status is None else ending(trace.status)
    return f"the command {how} {waited} later, with no save that the relaunch could use."


def share(outcomes: Sequence[Outcome]) -> NoticeShare | None:
    sent = sum(each.verdict != "inconclusive" for each in outcomes)
    saved = sum(each.verdict == "passed" for each in outcomes)
    return notice_share(saved, sent)
