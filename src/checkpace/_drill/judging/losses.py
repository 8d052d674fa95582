"""Do the losses after a relaunch match the reference, given the script's own noise?"""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from statistics import fmean

from checkpace._drill.judging.outcome import Outcome
from checkpace._drill.launch import LEDGER
from checkpace._drill.reference import Reference
from checkpace._drill.watching.trace import Trace

Losses = Mapping[int, Sequence[float]]
WITHIN, BEYOND = 3, 8
"""Times the largest difference between uninterrupted runs. Between the two, nothing is told."""
NONE_FOLLOWED = Outcome("inconclusive", "No loss followed the relaunch. Show it more often.")
_EARLY_STEPS = 10


def distance(one: Losses, other: Losses, steps: Iterable[int]) -> float | None:
    """The root mean square difference. A step counts if both have all of its ranks' values."""
    squares = [
        0.0 if str(mine) == str(theirs) else (mine - theirs) * (mine - theirs)
        for step in steps
        if step in one and len(one[step]) == len(other.get(step, ()))
        for mine, theirs in zip(one[step], other[step], strict=True)
    ]
    if not squares:
        return None
    return math.sqrt(fmean(squares)) if math.isfinite(sum(squares)) else math.inf


def noise(runs: Sequence[Trace], steps: Sequence[int]) -> float | None:
    """The largest distance between two runs that were not resumed."""
    found = (distance(a.steps.losses, b.steps.losses, steps) for a, b in combinations(runs, 2))
    return max((each for each in found if each is not None), default=None)


def judge(
    relaunch: Trace, resumed: int | None, reference: Reference, unresumed: Sequence[Trace]
) -> Outcome:
    """`unresumed` are the launches that were interrupted: more evidence of noise."""
    expected = reference.runs[0].steps.losses
    if not expected:
        return Outcome(
            "inconclusive",
            "The script shows no loss. Give --progress a group named loss, or call "
            "record(loss=...).",
        )
    steps = _comparable(relaunch, resumed, reference)
    if not steps or distance(relaunch.steps.losses, expected, steps) is None:
        return NONE_FOLLOWED
    if not all(math.isfinite(value) for step in steps for value in expected[step]):
        return Outcome("inconclusive", "The reference's own loss is not finite. Mend that first.")
    if noise([*reference.runs, *unresumed], reference.grid) == 0:
        found = _exactly(relaunch.steps.losses, expected, steps, resumed)
    else:
        found = _within_noise(relaunch.steps.losses, reference, steps)
    if found.verdict == "passed" and not _would_show(reference, steps):
        return Outcome(
            "inconclusive",
            "The loss moves no more in the whole run than it does between two runs, so even a "
            "fresh start would match. Seed the script, or run it until it learns.",
        )
    return found


def _comparable(relaunch: Trace, resumed: int | None, reference: Reference) -> list[int]:
    expected = reference.runs[0].steps.losses
    steps = sorted(s for s in relaunch.steps.losses if s in expected and s <= reference.grid[-1])
    # A logged loss may be the mean since the last one, and a resume cuts that window short.
    whole = resumed in expected
    if relaunch.source == LEDGER:
        # There, a trainer's logged loss stands one step late.
        whole = whole and resumed is not None and resumed + 1 in expected
    return steps if whole else steps[1:]


def _exactly(losses: Losses, expected: Losses, steps: list[int], resumed: int | None) -> Outcome:
    wrong = next((step for step in steps if distance(losses, expected, [step])), None)
    if wrong is None:
        return Outcome("passed", "")
    mine, theirs = next(p for p in zip(losses[wrong], expected[wrong], strict=True) if p[0] != p[1])
    hint = ""
    if any(all(losses[s] == expected.get(s + by) for s in steps[:3]) for by in (-1, 1)):
        hint = " The losses are the reference's, but their step is off by one."
    elif resumed is not None and wrong == resumed + 1:
        hint = " That is its first step: look at the model, the RNG and the data position."
    elif resumed is not None and steps[0] == resumed + 1:
        hint = " Its first step matched: look at the optimizer and the scheduler."
    return Outcome(
        "failed",
        f"The script is deterministic, but after a relaunch the loss of step {wrong:,} is "
        f"{mine!r}, not {theirs!r}.{hint}",
    )


def _within_noise(losses: Losses, reference: Reference, steps: list[int]) -> Outcome:
    """Over the steps just after the relaunch, where a fault may fade, and over them all."""
    ratios = []
    for window in (steps[:_EARLY_STEPS], steps):
        apart = [distance(losses, run.steps.losses, window) for run in reference.runs]
        nearest = min((each for each in apart if each is not None), default=0)
        # A short window can be quiet by chance.
        usual = max(noise(reference.runs, each) or 0 for each in (window, steps))
        ratios.append((nearest / usual if usual else math.inf if nearest else 0, nearest, usual))
    ratio, nearest, usual = max(ratios)
    if ratio <= WITHIN:
        return Outcome("passed", "")
    seen = (
        f"From step {steps[0]:,} the relaunch's losses are {nearest:.2g} from the nearest "
        f"reference, and the references are up to {usual:.2g} apart."
    )
    if ratio > BEYOND and usual:
        return Outcome("failed", f"{seen} That is beyond the script's noise.")
    return Outcome("inconclusive", f"{seen} That may be noise. Make the script deterministic.")


def _would_show(reference: Reference, steps: list[int]) -> bool:
    """Whether a model that had lost all its training would have been told from the reference."""
    expected = reference.runs[0].steps.losses
    untrained = dict(zip(steps, (expected[each] for each in sorted(expected)), strict=False))
    window = steps[:_EARLY_STEPS]
    return (distance(untrained, expected, window) or 0) > WITHIN * (
        noise(reference.runs, steps) or 0
    )
