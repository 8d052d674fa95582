"""Parse quantities as a page prints them: with a unit, and only as exact as their last digit."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

Dimension = Literal["time", "size", "bandwidth", "rate", "number"]

ABOUT_ERROR = 0.1
"""A figure after "about" may be off by this share of its value."""

NUMBER = r"(?:\d{1,3}(?:,\d{3}){1,6}(?!\d)(?:\.\d{1,9})?|\d{1,18}(?:\.\d{1,9}|,\d{1,2}(?!\d))?)"
_BARE_FRACTION = r"\.\d{1,9}"
# This keeps a match from starting within a name or a number, as in "H100" or "1,412".
NOT_INSIDE = r"(?<![\w.])(?<!\d,)"
ABOUT = r"~|about|around|roughly|approx(?:imately|\.)?|nearly|almost|close\sto"
_SIZE = r"[kmgtp]i?b(?:ytes?)?|(?:kilo|mega|giga|tera|peta)?bytes"
_TIME = r"(?:milli|micro)?sec(?:ond)?s?|min(?:ute)?s?|hours?|hrs?|[mu\u03bc]?s|h"
_RATE = r"(?:tok(?:en)?|req(?:uest)?|sample|step|it|image)s?\s?(?:/\s?|per\s|a\s)s(?:ec(?:ond)?)?"
UNIT = rf"(?:{_SIZE}|[mgt]bit)(?:\s?/\s?s(?:ec)?|ps|\sper\ssecond)?|{_RATE}|{_TIME}"
# This matches "57 s", "about 1 h 20 min", "4.1 +/- 0.2 GB/s" and a bare number.
_FIGURE = re.compile(
    rf"(?:(?<![a-z])(?P<about>{ABOUT}|under|more\sthan|[<>])\s?)?{NOT_INSIDE}"
    rf"(?:(?P<hours>\d{{1,3}})\s?h(?:ours?|rs?)?\s?(?=\d{{1,2}}\s?m))?"
    rf"(?:(?P<minutes>\d{{1,3}})\s?m(?:in(?:ute)?s?)?\s?(?:and\s)?(?=[\d.]{{1,6}}\s?s))?"
    rf"(?P<number>{NUMBER}|{_BARE_FRACTION})(?:\s?(?:\u00b1|\+/-)\s?{NUMBER})?"
    rf"(?:[\s-]?(?P<unit>{UNIT}|(?-i:m))(?![\w/]))?",
    re.IGNORECASE,
)
_STOPWATCH_TIME = re.compile(r"(?:(\d{1,3}):)?(\d{1,3}):(\d\d(?:\.\d{1,6})?)")
_SPACED_THOUSANDS = re.compile(r"^\d{1,3}(?: \d{3}){1,4}(?!\d)")
_PARAMETER_COUNT = re.compile(
    rf"(?<![a-z\d.])(?<!\d,)(?:(?P<experts>\d{{1,3}})x)?(?P<number>{NUMBER})"
    r"(?:[\s-]?(?P<scale>[mbt](?![a-z\d/])|thousand|million|billion|trillion)|(?=\sparam))",
    re.IGNORECASE,
)
# The keys of these two are the first letters of the word.
_SCALES = {"th": 1e3, "m": 1e6, "mi": 1e6, "b": 1e9, "bi": 1e9, "t": 1e12, "tr": 1e12}
_SECONDS = {"ms": 1e-3, "mil": 1e-3, "us": 1e-6, "\u03bcs": 1e-6, "mic": 1e-6, "m": 60, "h": 3600}


class Figure(NamedTuple):
    """A quantity is kept with its printed form, its precision and its place in the text."""

    text: str
    value: float
    """The value is in seconds, bytes or bytes a second."""
    error: float
    """The true value may lie this far from it."""
    dimension: Dimension
    start: int = 0
    end: int = 0

    @property
    def relative_error(self) -> float:
        return self.error / self.value


def parse_number(text: str) -> tuple[float, float]:
    """Return a printed number's value, and half of its last digit as its error."""
    text = re.sub(r",(?=\d{3})", "", text).replace(",", ".")
    decimals = len(text.partition(".")[2])
    return float(text), 0.5 * 10.0**-decimals


def figures_in(text: str, default_unit: str = "") -> Iterator[Figure]:
    """Yield each quantity in the text. A number with no unit of its own takes `default_unit`."""
    for match in _FIGURE.finditer(text):
        dimension, scale = _parse_unit(match["unit"] or default_unit)
        value, error = parse_number(match["number"])
        if dimension == "time" and scale >= 60 and value % 10 == 0 and error == 0.5:
            # Nobody who writes "50 minutes" means 49.5 to 50.5, nor by "10 minutes" 15.
            error = min(5, value * ABOUT_ERROR)
        value = value * scale + 60 * int(match["minutes"] or 0) + 3600 * int(match["hours"] or 0)
        error *= scale
        if match["about"]:
            error = max(error, value * ABOUT_ERROR)
        printed = " ".join(match[0].split())
        if default_unit and not match["unit"]:
            printed += f" {default_unit}"
        yield Figure(printed, value, error, dimension, *match.span())


def whole_figure(text: str, default_unit: str = "") -> Figure | None:
    """Parse a cell or a field that holds one figure, and at most a remark after it."""
    text = _SPACED_THOUSANDS.sub(lambda match: match[0].replace(" ", ","), text.strip(" *`$"))
    if stopwatch := _STOPWATCH_TIME.fullmatch(text):
        hours, minutes = int(stopwatch[1] or 0), int(stopwatch[2])
        seconds, error = parse_number(stopwatch[3])
        return Figure(text, 3600 * hours + 60 * minutes + seconds, error, "time")
    figure = next(figures_in(text, default_unit), None)
    if figure is None or figure.start > 0:
        return None
    rest = text[figure.end :]
    if re.match(r"[\w%.,:]|\s?[-+/x%]", rest):  # It begins a name, a range or a ratio.
        return None
    if figure.dimension == "number" and re.match(r"\s\w", rest):  # Its unit is not known.
        return None
    return figure


def _parse_unit(unit: str) -> tuple[Dimension, float]:
    """Return what a unit measures, and its factor to seconds, bytes or bytes a second."""
    lower = unit.lower()
    if not lower:
        return "number", 1
    if re.fullmatch(_RATE, lower):
        return "rate", 1
    if re.fullmatch(_TIME, lower) or lower == "m":
        factors = (factor for prefix, factor in _SECONDS.items() if lower.startswith(prefix))
        return "time", next(factors, 1)
    base = 1024 if lower[1:3] == "ib" else 1000
    size = base ** ("kmgtp".find(lower[0]) + 1)
    if not re.search(r"/|ps$|second", lower):
        return "size", size
    in_bits = re.match(r"[KMGT]b(?!y)|.bit|.bps", unit)
    return "bandwidth", size / (8 if in_bits else 1)


def parameter_counts(text: str) -> Iterator[tuple[float, re.Match[str]]]:
    """Yield each number that is written like a parameter count: 7B, 8x7B or 1.5 billion."""
    for match in _PARAMETER_COUNT.finditer(text):
        scale = _SCALES.get((match["scale"] or "")[:2].lower(), 1)
        value, _ = parse_number(match["number"])
        count = value * scale * int(match["experts"] or 1)
        if 1e3 <= count <= 1e14:
            yield count, match


def parameters_in(text: str) -> float | None:
    """Return the largest parameter count in a text, such as a model's name."""
    return max((count for count, _ in parameter_counts(text)), default=None)
