"""Did a relaunch pass over a damaged checkpoint, and go on from an older one?"""

from checkpace._core.wording import listing
from checkpace._drill.judging import resume
from checkpace._drill.judging.outcome import Outcome
from checkpace._drill.reference import Reference
from checkpace._drill.trials import Trial


def judge(trial: Trial, reference: Reference, losses: Outcome | None) -> Outcome:
    if not trial.second:
        return Outcome(
            "inconclusive", "Two saves did not finish before the run's end. Save more often."
        )
    if not trial.damaged:
        return Outcome(
            "inconclusive", "The newest checkpoint's files were not found in {dir}. Save it there."
        )
    after = f"With bits flipped in {listing(trial.damaged, 2)},"
    if problem := resume.went_wrong(trial.second, reference):
        remedy = "Keep two checkpoints, and use the older if the newer does not verify."
        return problem._replace(detail=f"{after} {problem.detail} {remedy}")
    first = trial.second.steps.first or 0
    if first > (reference.after(trial.damaged_step) or first) + (not reference.sees_saves):
        return Outcome(
            "inconclusive", "A later save finished as the kill came. Try another --seed."
        )
    if first > trial.damaged_step:
        wrong = ", and its losses were wrong" * bool(losses and losses.verdict == "failed")
        return Outcome(
            "failed",
            f"{after} the relaunch still went on from that checkpoint{wrong}. Store a checksum of "
            "each file, and verify it before loading.",
        )
    return Outcome("passed", f"{after} the relaunch fell back, and went on at step {first:,}.")
