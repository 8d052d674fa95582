"""Judge whether a relaunch passed over a damaged checkpoint, and went on from an older one."""

from checkpace._core.wording import listing
from checkpace._drill.judging.judgement import Judgement
from checkpace._drill.judging.resume import find_relaunch_failure
from checkpace._drill.reference import Reference
from checkpace._drill.trial import DrillTrial


def judge_damage(trial: DrillTrial, reference: Reference, *, losses_failed: bool) -> Judgement:
    """Pass the trial if the relaunch began before the damaged step and trained to the end."""
    if not trial.relaunch:
        return Judgement(
            "inconclusive", "Two saves did not finish before the run's end. Save more often."
        )
    if not trial.damaged_files:
        return Judgement(
            "inconclusive", "The newest checkpoint's files were not found in {dir}. Save it there."
        )
    opening = f"With bits flipped in {listing(trial.damaged_files, 2)},"
    if failure := find_relaunch_failure(trial.relaunch, reference):
        remedy = "Keep two checkpoints, and use the older if the newer does not verify."
        return failure._replace(detail=f"{opening} {failure.detail} {remedy}")

    first = trial.first_step or 0
    if first <= trial.damaged_step:
        return Judgement(
            "passed", f"{opening} the relaunch fell back, and went on at step {first:,}."
        )
    start_from_damaged = reference.step_after(trial.damaged_step) or first
    # The step of a save that is not announced is known only to within one.
    slack = 0 if reference.sees_saves else 1
    if first > start_from_damaged + slack:
        return Judgement(
            "inconclusive", "A later save finished as the kill came. Try another --seed."
        )
    effect = ", and its losses were wrong" if losses_failed else ""
    return Judgement(
        "failed",
        f"{opening} the relaunch still went on from that checkpoint{effect}. Store a checksum of "
        "each file, and verify it before loading.",
    )
