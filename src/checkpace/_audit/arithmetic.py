"""Whether a pair of figures gives the multiplier or the percentage that is claimed for it."""

import re
from collections.abc import Iterator, Sequence
from statistics import fmean, geometric_mean, median
from typing import Literal, NamedTuple

from checkpace._audit.figures import ABOUT, ABOUT_ERROR, NOT_INSIDE, NUMBER, Figure, number
from checkpace._core.documents.audit import Form, Ratio, Verdict

Pair = tuple[Figure, Figure]
Bound = Literal["about", "up to", "over", "under"]

_SIGN = r"x(?!\w)|%|per\s?cent\b|times\b|-?fold\b"
_BOUNDS: dict[Bound, str] = {
    "about": ABOUT,
    "up to": r"up\sto|as\s(?:much|high)\sas",
    "over": r"over|more\sthan|at\sleast|[>\u2265]",
    "under": r"under|below|less\sthan|at\smost|within|[<\u2264]",
}
_WORDS = {"twice": 2, "doubl": 2, "tripl": 3, "half": 2, "halv": 2}
_NUMBERS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7, "eight": 8}
_NUMBERS |= {"nine": 9, "ten": 10, "twenty": 20, "thirty": 30, "fifty": 50, "hundred": 100}
_CLAIMED = re.compile(
    rf"(?:(?<![a-z])(?P<bound>{'|'.join(_BOUNDS.values())})\s?)?(?:{NOT_INSIDE}(?:"
    rf"(?:between\s(?P<first>{NUMBER})\s?[x%]?\sand\s|(?P<low>{NUMBER})[x%]?\s?(?:-|to\s)\s?)?"
    rf"(?:(?<![\w)%])[-+])?(?P<high>{NUMBER})(?P<plus>\+)?\s?(?P<sign>{_SIGN})"
    rf"|x(?P<after>\d{{1,4}}\.\d{{1,3}})(?![\w.]\w))"
    rf"|\bfactor\sof\s(?P<factor>{NUMBER})(?![\d.,-]{{0,9}}x|[\d.,]\d)"
    rf"|\b(?P<spelt>{'|'.join(_NUMBERS)})(?:\stimes|-?fold)\b"
    r"|\b(?P<word>twice(?=\sas)|(?:in|by)\shalf|halve[sd]|(?:doubl|tripl)e[sd](?=\sthe))\b)",
    re.IGNORECASE,
)
_TOO_COARSE = 0.01
_VERDICTS: tuple[Verdict, ...] = ("reproduces", "within_rounding", "does_not_reproduce")


class Claimed(NamedTuple):
    text: str
    ends: tuple[tuple[float, float], ...]
    """One value, or a range's two, each with half of its last digit."""
    percent: bool
    bound: Bound | None
    start: int
    end: int

    @property
    def value(self) -> float:
        return self.ends[-1][0]


def claims_in(text: str) -> Iterator[Claimed]:
    for found in _CLAIMED.finditer(text):
        percent = (found["sign"] or "").lower().startswith(("%", "p"))
        if word := found["word"]:
            ends = [(float(n), 0.25) for key, n in _WORDS.items() if key in word.lower()]
        elif spelt := found["spelt"]:
            ends = [(float(n), 0.5) for key, n in _NUMBERS.items() if key == spelt.lower()]
        else:
            given = filter(None, found.group("first", "low", "high", "after", "factor"))
            ends = sorted(map(number, given))
        if percent:
            ends = [(value / 100, error / 100) for value, error in ends]
        said = found["bound"] or "over" * bool(found["plus"])
        bound = next((key for key in _BOUNDS if re.fullmatch(_BOUNDS[key], said, re.I)), None)
        if ends:
            yield Claimed(" ".join(found[0].split()), tuple(ends), percent, bound, *found.span())


def computed(pair: Pair, form: Form) -> float:
    ratio = pair[0].value / pair[1].value
    return abs(ratio - 1) if form == "change" else ratio


def verdict(claimed: Claimed, pairs: Sequence[Pair], form: Form) -> Verdict:
    """A range is judged on the lowest and the highest pair, and one value on the highest."""
    if not pairs:
        return "no_operands"
    at = _at_ends(claimed, pairs, form)
    return max(
        (_of_end(claimed, *each, form) for each in zip(claimed.ends, at, strict=True)),
        key=_VERDICTS.index,
    )


def holds(claimed: Claimed, pairs: Sequence[Pair], form: Form) -> bool:
    return verdict(claimed, pairs, form) in _VERDICTS[:2]


def judged(
    line: int, claimed: Claimed, pairs: Sequence[Pair], form: Form, *, searched: bool = False
) -> Ratio:
    found = verdict(claimed, pairs, form)
    at = _at_ends(claimed, pairs, form) if pairs else []
    values = [computed(each, form) for each in at]
    operands = pairs if form == "mean" else at
    doubt = max((figure.doubt for pair in at for figure in pair), default=0)
    rounded = doubt >= (_TOO_COARSE if found == "within_rounding" else ABOUT_ERROR * 0.999)
    # Many pairs lie near a whole number, so one that was looked for proves less.
    loose = any(
        error >= 0.25 and abs(value - end) > 0.01 * end
        for value, (end, error) in zip(values, claimed.ends, strict=False)
    )
    return Ratio(
        line=line,
        claimed=claimed.text,
        verdict="within_rounding" if searched and loose and found == "reproduces" else found,
        form=form,
        operands=tuple((first.text, second.text) for first, second in operands),
        computed=tuple(values),
        rounded=rounded,
        searched=searched and bool(at),
    )


def _at_ends(claimed: Claimed, pairs: Sequence[Pair], form: Form) -> list[Pair]:
    if form == "mean":
        return [_mean(pairs, value) for value, _ in claimed.ends]
    ends = (min, max)[-len(claimed.ends) :]
    return [end(pairs, key=lambda each: computed(each, form)) for end in ends]


def _mean(pairs: Sequence[Pair], near: float) -> Pair:
    """As one pair. A page seldom says which mean it took, so it is the nearest."""
    ratios = [computed(each, "multiple") for each in pairs]
    of_sums = sum(above.value for above, _ in pairs) / sum(below.value for _, below in pairs)
    means = (fmean(ratios), geometric_mean(ratios), median(ratios), of_sums)
    mean = min(means, key=lambda each: abs(each - near))
    doubt = fmean(above.doubt + below.doubt for above, below in pairs)
    return Figure("", mean, mean * doubt, "number"), Figure("", 1, 0, "number")


def _of_end(claimed: Claimed, end: tuple[float, float], pair: Pair, form: Form) -> Verdict:
    (value, error), (above, below) = end, pair
    low, high = value - error * (1 + 1e-9), value + error * (1 + 1e-9)
    if len(claimed.ends) == 1 and claimed.bound in ("over", "under"):
        low, high = (value, float("inf")) if claimed.bound == "over" else (0, value)
    if low <= computed(pair, form) <= high:
        return "reproduces"
    if claimed.bound == "about":
        low, high = min(low, value * (1 - ABOUT_ERROR)), max(high, value * (1 + ABOUT_ERROR))
    least = (above.value - above.error) / (below.value + below.error)
    most = (above.value + above.error) / max(below.value - below.error, 1e-12)
    if form == "change":
        least, most = max(least - 1, 1 - most, 0), max(most - 1, 1 - least)
    return "within_rounding" if least <= high and low <= most else "does_not_reproduce"
