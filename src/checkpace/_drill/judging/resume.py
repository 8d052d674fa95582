"""Did the relaunch go on from the last finished save, and what did that cost?"""

from checkpace._core import ledger
from checkpace._core.endings import ending
from checkpace._core.errors import quote
from checkpace._drill.judging.outcome import Outcome
from checkpace._drill.launch import LEDGER
from checkpace._drill.reference import Reference
from checkpace._drill.trials import Trial
from checkpace._drill.watching.trace import Trace

TOO_FAST = Outcome(
    "inconclusive",
    "The run was over before it could be interrupted after a save. Run more steps, save more "
    "often, and flush each step's line.",
)


def saved_step(trial: Trial, reference: Reference) -> int | None:
    """Where the script's words leave a choice, the relaunch decides."""
    if not (saved := reference.last_saved(trial.first)):
        return None
    told = max(each.step for each in trial.first.saves)
    first = trial.second.steps.first if trial.second else None
    if first is None or not saved[0] < first <= (reference.after(saved[1]) or first):
        return told
    return first - 1 if reference.stride == 1 else min(told, first - 1)


def resumed_step(trial: Trial, reference: Reference) -> int | None:
    """None where the script shows too few steps to tell."""
    if not trial.second or (first := trial.second.steps.first) is None:
        return None
    if restores := trial.second.all(ledger.Restore):
        return restores[-1].step or 0
    if reference.stride == 1 and not reference.is_sampled:
        return first - 1
    saved = saved_step(trial, reference)
    return saved if saved is not None and saved < first <= (reference.after(saved) or 0) else None


def restore_s(trial: Trial, reference: Reference) -> float | None:
    """Through the first finished step, which a script may not show."""
    if not trial.second or (first := trial.second.steps.first) is None:
        return None
    resumed = resumed_step(trial, reference)
    unseen = 0 if resumed is None else max(first - resumed - 1, 0)
    shown_s = trial.second.between(trial.second.began, trial.second.steps.seen[first])
    return max(shown_s - unseen * reference.step_s, 0)


def was_in_save(trial: Trial, reference: Reference) -> bool:
    """The kill came after a save had begun, and the relaunch could not use that save."""
    trace, writes = trial.first, reference.writes(trial.first)
    first = (trial.second.steps.first if trial.second else None) or -1
    begun = trace.all(ledger.Saving)
    if begun and begun[-1].step != saved_step(trial, reference):
        return first <= begun[-1].step
    if not writes or not (trial.aimed or writes[-1][0] == trace.steps.last):
        return False
    shown, at = writes[-1]
    if trace.saves:
        return at > trace.saves[-1].at and first <= shown and not _is_tidying(trace, shown)
    return first <= shown and trial.aimed


def _is_tidying(trace: Trace, shown: int) -> bool:
    """A ledger tells of each save as it begins, so a file between them is from pruning."""
    return bool(trace.records) and shown < trace.steps.last


def went_wrong(relaunch: Trace, reference: Reference) -> Outcome | None:
    """The end of a sentence, if the relaunch did not resume and train on to the end."""
    first = relaunch.steps.first
    when = "before its first step" if first is None else f"after step {relaunch.steps.last:,}"
    if first is not None and first <= reference.start:
        return Outcome("failed", "the relaunch started again from the first step.")
    if relaunch.hung:
        return Outcome("failed", f"the relaunch hung {when}.", relaunch.lines)
    if relaunch.status:
        return Outcome("failed", f"the relaunch {ending(relaunch.status)} {when}.", relaunch.lines)
    if first is None:
        return Outcome("failed", "the relaunch ended without a step.", relaunch.lines)
    end = min(reference.grid[-1], *(run.steps.last for run in reference.runs))
    if relaunch.steps.last < end - reference.stride and not reference.is_sampled:
        return Outcome("failed", f"the relaunch ended {when}, short of {end:,}.", relaunch.lines)
    return None


def judge(trial: Trial, reference: Reference) -> Outcome:
    if not trial.second:
        return TOO_FAST
    where = " in mid-save" * was_in_save(trial, reference)
    after = f"After a kill{where} at step {trial.at_step:,},"
    went_on = (trial.second.steps.first or 0) > reference.start
    if went_on and (wrong := _wrong_step(trial, trial.second, reference)):
        return Outcome("failed", f"{after} {wrong}")
    if problem := went_wrong(trial.second, reference):
        advice = "" if went_on else _advice(trial, trial.second, reference)
        return problem._replace(detail=f"{after} {problem.detail} {advice}".strip())
    return Outcome("passed", "")


def _advice(trial: Trial, relaunch: Trace, reference: Reference) -> str:
    in_save = was_in_save(trial, reference)
    if in_save and reference.only_copy:
        return (
            f"The file {reference.only_copy} is overwritten in place. Write a new one, sync it, "
            "and rename it."
        )
    if in_save and not relaunch.steps.seen:
        return (
            "It may have taken the half-written checkpoint for the newest. Resume only from one "
            "that is marked complete, or rename each into place."
        )
    if not relaunch.steps.seen:
        return ""
    late = ", and save in the run's first half" * (not reference.sees_saves)
    return f"The same command must resume from what it finds in {{dir}}{late}."


def _wrong_step(trial: Trial, relaunch: Trace, reference: Reference) -> str | None:
    first = relaunch.steps.first or 0
    restored = next((each.step for each in reversed(relaunch.all(ledger.Restore))), None)
    if restored and relaunch.source == LEDGER and first != restored + 1:
        off = _off(first - restored - 1)
        return f"it restored step {restored:,} and went on with step {first:,}: {off}."
    if not (saved := reference.last_saved(trial.first)):
        return None
    lowest, highest = saved
    if restored and restored >= highest:
        # What the script prints may be counted otherwise than what it tells its ledger.
        return None
    latest = reference.after(highest) or first
    others = _after_other_saves(reference)
    # A save can be complete a moment before it is announced.
    unannounced = reference.has_ledger or reference.is_sampled or not others or first in others
    if first > lowest and (first <= latest or unannounced):
        return None
    wanted = latest if first > lowest else reference.after(lowest) or latest
    older = first in others and first < lowest
    line = relaunch.steps.first_line
    return (
        f"the last finished save was of step {saved_step(trial, reference):,}, and the relaunch "
        f"began at step {first:,}, not {wanted:,}: "
        f"{'an older checkpoint was used' if older else _off(first - wanted)}."
        + f" Its line: {quote(line, 100)}"
        * bool(line)
    )


def _after_other_saves(reference: Reference) -> set[int]:
    """The steps with which a relaunch can begin, if the script saves at fixed ones."""
    exact = all(
        each.named and each.step == reference.saved_step(each) for each in reference.runs[0].saves
    )
    steps = {step + more for step in reference.fixed_saves for more in ((0,) if exact else (0, 1))}
    return {each for step in steps for each in (step + 1, reference.after(step)) if each}


def _off(by: int) -> str:
    if abs(by) == 1:
        return f"off by one, so a step is {'skipped' if by > 0 else 'done twice'}"
    return "steps are skipped" if by > 0 else "saved work is done again"
