"""Judge whether the losses after a relaunch match the reference, given the script's own noise."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from statistics import fmean

from checkpace._drill.judging.judgement import PASSED, Judgement
from checkpace._drill.reference import Reference
from checkpace._drill.watching.trace import LEDGER, LaunchTrace

Losses = Mapping[int, Sequence[float]]
"""Each step has the loss of every rank that shows one."""

NO_LOSSES_FOLLOWED = Judgement("inconclusive", "No loss followed the relaunch. Show it more often.")
# These are multiples of the noise. Between the two, a difference is inconclusive.
_PASS_WITHIN, _FAIL_BEYOND = 3, 8
_EARLY_STEPS = 10


def judge_losses(
    relaunch: LaunchTrace, resumed_step: int | None, reference: Reference, noise: float | None
) -> Judgement:
    """Demand equal losses of a script whose `noise` is 0, and close ones of any other."""
    losses, expected = relaunch.steps.losses, reference.runs[0].steps.losses
    if not expected:
        return Judgement(
            "inconclusive",
            "The script shows no loss. Give --progress a group named loss, or call "
            "record(loss=...).",
        )
    steps = _comparable_steps(relaunch, resumed_step, reference)
    if _distance(losses, expected, steps) is None:
        return NO_LOSSES_FOLLOWED
    if not all(math.isfinite(loss) for step in steps for loss in expected[step]):
        return Judgement("inconclusive", "The reference's own loss is not finite. Mend that first.")

    if noise == 0:
        judgement = _compare_exactly(losses, expected, steps, resumed_step)
    else:
        judgement = _compare_within_noise(losses, reference, steps)
    if judgement.verdict == "passed" and not _fresh_start_would_differ(reference, steps):
        return Judgement(
            "inconclusive",
            "The loss moves no more in the whole run than it does between two runs, so even a "
            "fresh start would match. Seed the script, or run it until it learns.",
        )
    return judgement


def measure_noise(runs: Sequence[LaunchTrace], steps: Sequence[int]) -> float | None:
    """Give the largest distance between the losses of two launches that started afresh."""
    distances = [
        _distance(one.steps.losses, other.steps.losses, steps)
        for one, other in combinations(runs, 2)
    ]
    return max((distance for distance in distances if distance is not None), default=None)


def _distance(one: Losses, other: Losses, steps: Iterable[int]) -> float | None:
    """Give the root mean square difference over the steps at which both have every rank's loss."""
    squares: list[float] = []
    for step in steps:
        if step in one and len(one[step]) == len(other.get(step, ())):
            squares += map(_squared_difference, one[step], other[step])
    if not squares:
        return None
    return math.sqrt(fmean(squares)) if math.isfinite(sum(squares)) else math.inf


def _squared_difference(one: float, other: float) -> float:
    """Count two NaNs, or two equal infinities, as no difference."""
    if one == other or (math.isnan(one) and math.isnan(other)):
        return 0.0
    # A product overflows to infinity, where a power would raise.
    return (one - other) * (one - other)


def _comparable_steps(
    relaunch: LaunchTrace, resumed_step: int | None, reference: Reference
) -> list[int]:
    """List the steps for which the relaunch and the reference should show the same loss."""
    expected = reference.runs[0].steps.losses
    steps = sorted(
        step for step in relaunch.steps.losses if step in expected and step <= reference.last_step
    )
    # A logged loss may be the mean since the last one. A resume from any other step than one that
    # was logged cuts the first such window short.
    if resumed_step is None or resumed_step not in expected:
        return steps[1:]
    # In a ledger, a trainer's logged loss stands one step late.
    if relaunch.source == LEDGER and resumed_step + 1 not in expected:
        return steps[1:]
    return steps


def _compare_exactly(
    losses: Losses, expected: Losses, steps: list[int], resumed_step: int | None
) -> Judgement:
    """Name the first loss that differs, and what that suggests was not restored."""
    wrong = next((step for step in steps if _distance(losses, expected, [step])), None)
    if wrong is None:
        return PASSED
    pairs = zip(losses[wrong], expected[wrong], strict=True)
    got, wanted = next((got, wanted) for got, wanted in pairs if got != wanted)

    def is_shifted(by: int) -> bool:
        return all(losses[step] == expected.get(step + by) for step in steps[:3])

    hint = ""
    if is_shifted(-1) or is_shifted(1):
        hint = " The losses are the reference's, but their step is off by one."
    elif resumed_step is not None and wrong == resumed_step + 1:
        hint = " That is its first step: look at the model, the RNG and the data position."
    elif resumed_step is not None and steps[0] == resumed_step + 1:
        hint = " Its first step matched: look at the optimizer and the scheduler."
    return Judgement(
        "failed",
        f"The script is deterministic, but after a relaunch the loss of step {wrong:,} is "
        f"{got!r}, not {wanted!r}.{hint}",
    )


def _compare_within_noise(losses: Losses, reference: Reference, steps: list[int]) -> Judgement:
    """Compare with the nearest reference, over the first steps, as a fault may fade, and all."""
    overall_noise = measure_noise(reference.runs, steps) or 0
    comparisons = []
    for window in (steps[:_EARLY_STEPS], steps):
        distances = [_distance(losses, run.steps.losses, window) for run in reference.runs]
        nearest = min((distance for distance in distances if distance is not None), default=0)
        # A short window can be quiet by chance, so its noise is no less than the whole run's.
        noise = max(measure_noise(reference.runs, window) or 0, overall_noise)
        comparisons.append((_in_units_of(noise, nearest), nearest, noise))

    ratio, nearest, noise = max(comparisons)
    if ratio <= _PASS_WITHIN:
        return PASSED
    seen = (
        f"From step {steps[0]:,} the relaunch's losses are {nearest:.2g} from the nearest "
        f"reference, and the references are up to {noise:.2g} apart."
    )
    if ratio > _FAIL_BEYOND and noise > 0:
        return Judgement("failed", f"{seen} That is beyond the script's noise.")
    return Judgement("inconclusive", f"{seen} That may be noise. Make the script deterministic.")


def _in_units_of(noise: float, distance: float) -> float:
    if noise > 0:
        return distance / noise
    return math.inf if distance > 0 else 0


def _fresh_start_would_differ(reference: Reference, steps: list[int]) -> bool:
    """Tell whether a model that had lost all its training would have failed to match."""
    expected = reference.runs[0].steps.losses
    from_the_start = [expected[step] for step in sorted(expected)]
    untrained = dict(zip(steps, from_the_start, strict=False))
    distance = _distance(untrained, expected, steps[:_EARLY_STEPS]) or 0
    return distance > _PASS_WITHIN * (measure_noise(reference.runs, steps) or 0)
