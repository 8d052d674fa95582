"""Judge whether a notice led to a save that was durable in time, and that the relaunch used."""

import signal
from collections.abc import Collection

from checkpace._core import ledger
from checkpace._core.exits import describe_exit
from checkpace._core.wording import format_duration, format_seconds
from checkpace._drill.judging.judgement import PASSED, Judgement
from checkpace._drill.judging.resume import NOT_INTERRUPTED, find_relaunch_failure
from checkpace._drill.reference import Reference
from checkpace._drill.trial import DrillTrial

# Both count the steps that the script shows.
_PROMPT_STEPS = 3
"""A save that comes later than this after the notice is no answer to it, if training goes on."""
_STOP_WITHIN_STEPS = 40
"""Ranks agree on a notice in fewer steps than this, so a job that goes further is not stopping."""


def judge_notice(
    trial: DrillTrial, reference: Reference, signal_name: str, grace_s: float
) -> Judgement:
    """Pass the trial if its save fit the grace period, and the relaunch went on from it."""
    trace, relaunch = trial.interrupted, trial.relaunch
    if not relaunch:
        return NOT_INTERRUPTED
    opening = f"After SIG{signal_name} at step {trial.at_step:,},"
    took_s = time_to_durable_s(trial, reference)
    if took_s is None or trace.workers_died:
        crashed = trace.status is not None and trace.status > 0
        reason = _explain_missing_save(trial, reference, grace_s)
        return Judgement("failed", f"{opening} {reason}", trace.last_lines if crashed else ())
    if took_s > grace_s:
        return Judgement(
            "failed",
            f"{opening} the save was durable in {format_seconds(took_s)}, which outlasts the grace "
            f"period of {format_duration(grace_s)}.",
        )
    if trace.steps.last >= reference.last_step and not relaunch.steps.seen and not relaunch.status:
        # The save was of the last step, so the relaunch had nothing left to do.
        return PASSED
    if failure := find_relaunch_failure(relaunch, reference):
        return failure._replace(detail=f"{opening} it saved, but {failure.detail}")
    return PASSED


def time_to_durable_s(trial: DrillTrial, reference: Reference) -> float | None:
    """Time a notice until its save was seen to finish. Return None if it led to no usable save."""
    if reference.has_ledger:
        finished_at = _finish_in_ledger(trial)
    elif reference.sees_saves:
        finished_at = _finish_in_output(trial, reference)
    else:
        finished_at = _finish_in_files(trial, reference)
    if finished_at is None or _lost_work(trial, reference):
        return None
    return trial.interrupted.elapsed_s(trial.notified_at, finished_at)


def time_to_cut_off_s(trial: DrillTrial, reference: Reference, grace_s: float) -> float | None:
    """Give the time that a save had, if it was still unfinished after the grace period."""
    trace = trial.interrupted
    if not trial.relaunch or trace.workers_died or _kept_training(trial, reference):
        return None
    if time_to_durable_s(trial, reference) is not None:
        return None
    waited_s = trace.ended - trial.notified_at
    return waited_s if waited_s > grace_s else None


def _lost_work(trial: DrillTrial, reference: Reference) -> bool:
    """Tell whether the relaunch repeated a step that was finished before the notice."""
    if trial.first_step is None:
        return False
    if reference.counts_from_zero:
        # Such a script's steps are known only to within one.
        return trial.first_step < trial.at_step
    return trial.first_step <= trial.at_step


def _finish_in_ledger(trial: DrillTrial) -> float | None:
    trace = trial.interrupted
    notices = trace.records_of(ledger.Notice)
    if not notices:
        return None
    return min((save.at for save in trace.saves if save.step >= notices[0].step), default=None)


def _finish_in_output(trial: DrillTrial, reference: Reference) -> float | None:
    times = []
    for save in trial.interrupted.saves:
        step = reference.step_of(save)
        is_after_notice = save.at > trial.notified_at and step >= trial.at_step
        if is_after_notice and not _is_routine(step, reference.fixed_saves, trial, reference):
            times.append(save.at)
    if not times:
        return None
    # If the job stopped, a regular save may have been under way before the one that it stopped on.
    return min(times) if _kept_training(trial, reference) else times[-1]


def _finish_in_files(trial: DrillTrial, reference: Reference) -> float | None:
    """Take the script's exit, or its next step, as the end of a save that it does not announce."""
    trace, usual_steps = trial.interrupted, reference.write_steps(reference.runs[0])
    begun = [
        write.at
        for write in reference.save_writes(trace)
        if write.at > trial.notified_at
        and not _is_routine(write.shown, usual_steps, trial, reference)
    ]
    # A small file, such as a note that says "preempted", is no checkpoint.
    left_a_checkpoint = any(
        begun_at > trial.notified_at and 2 * size >= reference.largest_file_bytes
        for begun_at, size in trace.final_files
    )
    if not begun or not left_a_checkpoint:
        return None
    if _kept_training(trial, reference):
        return min((at for at in trace.steps.seen.values() if at > begun[0]), default=None)
    was_killed = trace.status is None or trace.status == -signal.SIGKILL
    return None if was_killed else trace.ended


def _is_routine(
    step: int, usual_steps: Collection[int], trial: DrillTrial, reference: Reference
) -> bool:
    """Tell whether a script that kept training would have saved at this step anyway."""
    if not _kept_training(trial, reference):
        return False
    return step in usual_steps or step > trial.at_step + _PROMPT_STEPS * reference.stride


def _kept_training(trial: DrillTrial, reference: Reference) -> bool:
    last = trial.interrupted.steps.last
    stop_by = trial.at_step + _STOP_WITHIN_STEPS * reference.stride
    return last >= reference.last_step or last > stop_by


def _explain_missing_save(trial: DrillTrial, reference: Reference, grace_s: float) -> str:
    trace = trial.interrupted
    if trial.orphaned_workers:
        return (
            "the launcher died and its workers ran on: the signal never reached them. Start them "
            "with exec, or pass the signal on."
        )
    if trace.workers_died:
        return (
            "the loader's workers died of the signal, which breaks off a save. Shield them: "
            "checkpace.protect(loader)"
        )
    if _kept_training(trial, reference):
        return "training went on with no save. The signal is ignored, or never reaches the workers."
    waited = format_seconds(max(trace.ended - trial.notified_at, 0))
    if time_to_cut_off_s(trial, reference, grace_s):
        return (
            f"no save had finished {waited} later, past the grace period of "
            f"{format_duration(grace_s)}."
        )
    how = "still ran" if trace.status is None else describe_exit(trace.status)
    return f"the command {how} {waited} later, with no save that the relaunch could use."
