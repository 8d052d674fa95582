"""Hold the answer to one question about a trial, and combine several answers into a check."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from checkpace._core.documents.drill import Check, Verdict

_WORST_FIRST: tuple[Verdict, ...] = ("failed", "inconclusive", "passed")


class Judgement(NamedTuple):
    """A verdict, with the words that explain it and any output that supports it."""

    verdict: Verdict
    detail: str
    output: tuple[str, ...] = ()

    def as_check(self, name: str) -> Check:
        passed = None if self.verdict == "inconclusive" else self.verdict == "passed"
        return Check(
            name=name, passed=passed, verdict=self.verdict, detail=self.detail, output=self.output
        )


PASSED = Judgement("passed", "")
"""One trial's pass needs no words, as `combine` has a sentence for them all."""


def worst_verdict(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=_WORST_FIRST.index)


def combine(judgements: Sequence[Judgement], plural: str, if_passed: str) -> Judgement:
    """Return the worst judgement, led by how many went that way, as in "2 of 3 kills."."""
    verdict = worst_verdict(judgement.verdict for judgement in judgements)
    if verdict == "passed":
        return Judgement("passed", if_passed)
    worst = [judgement for judgement in judgements if judgement.verdict == verdict]
    if len(judgements) == 1:
        return worst[0]
    return worst[0]._replace(
        detail=f"{len(worst)} of {len(judgements)} {plural}. {worst[0].detail}"
    )
