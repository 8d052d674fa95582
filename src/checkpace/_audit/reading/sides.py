"""Which of a sentence's two times is the baseline's."""

import re

from checkpace._audit.arithmetic import Pair
from checkpace._audit.figures import Figure
from checkpace._audit.reading.names import pattern

_THEIRS = pattern(r"cold|baseline|native|without")
OURS = pattern(r"restor|snapshot|resum|ours?\b")
_TURN = pattern(r"(?:vs|versus|against|compared|instead|than|while|whereas|and)\b")
_ROSE = re.compile(r"(?i)\b(?:went|goes|rose|grew|increased)(?: up)? from $")


def baseline_first(text: str, first: Figure, second: Figure) -> Pair | None:
    """By the words alone, as ours need not be the quicker. None where they do not say."""
    if _ROSE.search(text[: first.start][-30:]) and text[first.end : second.start] == " to ":
        return first, second
    if not (turn := _TURN.search(text, first.end, second.start)):
        return None
    # What follows a comma or a colon is the sentence's conclusion, and names both.
    rest = re.split(r"[,:;(]", text[second.end :], maxsplit=1)[0]
    halves = text[: turn.start()], text[turn.end() : second.end] + rest
    said = [(bool(_THEIRS.search(each)), bool(OURS.search(each))) for each in halves]
    if said == [(True, False), (False, True)]:
        return first, second
    return (second, first) if said == [(False, True), (True, False)] else None
