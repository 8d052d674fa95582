"""What one trial showed about one thing, and several of those as a check."""

from collections.abc import Sequence
from typing import NamedTuple

from checkpace._core.documents.drill import Check, Verdict

WORST_FIRST: tuple[Verdict, ...] = ("failed", "inconclusive", "passed")


class Outcome(NamedTuple):
    verdict: Verdict
    detail: str
    output: tuple[str, ...] = ()


def check(name: str, outcome: Outcome) -> Check:
    passed = None if outcome.verdict == "inconclusive" else outcome.verdict == "passed"
    return Check(name=name, passed=passed, **outcome._asdict())


def worst(outcomes: Sequence[Outcome], of: str, if_passed: str) -> Outcome:
    """`of` names what was counted, such as "kills"."""
    found = min(outcomes, key=lambda each: WORST_FIRST.index(each.verdict))
    if found.verdict == "passed":
        return Outcome("passed", if_passed)
    alike = sum(each.verdict == found.verdict for each in outcomes)
    count = f"{alike} of {len(outcomes)} {of}. " * (len(outcomes) > 1)
    return found._replace(detail=count + found.detail)
