"""Quantities as a page prints them: with a unit, and only as exact as their last digit."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

Dimension = Literal["time", "size", "bandwidth", "rate", "number"]

NUMBER = r"(?:\d{1,3}(?:,\d{3}){1,6}(?!\d)(?:\.\d{1,9})?|\d{1,18}(?:\.\d{1,9}|,\d{1,2}(?!\d))?)"
_BARE_FRACTION = r"\.\d{1,9}"
NOT_INSIDE = r"(?<![\w.])(?<!\d,)"
ABOUT = r"~|about|around|roughly|approx(?:imately|\.)?|nearly|almost|close\sto"
_SIZE = r"[kmgtp]i?b(?:ytes?)?|(?:kilo|mega|giga|tera|peta)?bytes"
_TIME = r"(?:milli|micro)?sec(?:ond)?s?|min(?:ute)?s?|hours?|hrs?|[mu\u03bc]?s|h"
_RATE = r"(?:tok(?:en)?|req(?:uest)?|sample|step|it|image)s?\s?(?:/\s?|per\s|a\s)s(?:ec(?:ond)?)?"
UNIT = rf"(?:{_SIZE}|[mgt]bit)(?:\s?/\s?s(?:ec)?|ps|\sper\ssecond)?|{_RATE}|{_TIME}"
_FIGURE = re.compile(
    rf"(?:(?<![a-z])(?P<about>{ABOUT}|under|more\sthan|[<>])\s?)?{NOT_INSIDE}"
    rf"(?:(?P<hours>\d{{1,3}})\s?h(?:ours?|rs?)?\s?(?=\d{{1,2}}\s?m))?"
    rf"(?:(?P<minutes>\d{{1,3}})\s?m(?:in(?:ute)?s?)?\s?(?:and\s)?(?=[\d.]{{1,6}}\s?s))?"
    rf"(?P<number>{NUMBER}|{_BARE_FRACTION})(?:\s?(?:\u00b1|\+/-)\s?{NUMBER})?"
    rf"(?:[\s-]?(?P<unit>{UNIT}|(?-i:m))(?![\w/]))?",
    re.IGNORECASE,
)
_CLOCK = re.compile(r"(?:(\d{1,3}):)?(\d{1,3}):(\d\d(?:\.\d{1,6})?)")
_SPACED = re.compile(r"^\d{1,3}(?: \d{3}){1,4}(?!\d)")
_COUNT = re.compile(
    rf"(?<![a-z\d.])(?<!\d,)(?:(?P<experts>\d{{1,3}})x)?(?P<number>{NUMBER})"
    r"(?:[\s-]?(?P<scale>[mbt](?![a-z\d/])|thousand|million|billion|trillion)|(?=\sparam))",
    re.IGNORECASE,
)
_SCALES = {"th": 1e3, "m": 1e6, "mi": 1e6, "b": 1e9, "bi": 1e9, "t": 1e12, "tr": 1e12}
_SECONDS = {"ms": 1e-3, "mil": 1e-3, "us": 1e-6, "\u03bcs": 1e-6, "mic": 1e-6, "m": 60, "h": 3600}
ABOUT_ERROR = 0.1


class Figure(NamedTuple):
    text: str
    value: float
    """In seconds, bytes or bytes a second."""
    error: float
    """How far the true value may lie from it."""
    dimension: Dimension
    start: int = 0
    end: int = 0

    @property
    def doubt(self) -> float:
        return self.error / self.value


def number(text: str) -> tuple[float, float]:
    """The value, and half of its last digit."""
    text = re.sub(r",(?=\d{3})", "", text).replace(",", ".")
    return float(text), 0.5 * 10.0 ** -len(text.partition(".")[2])


def figures(text: str, unit: str = "") -> Iterator[Figure]:
    """`unit` is that of a number which has none of its own."""
    for found in _FIGURE.finditer(text):
        dimension, scale = measure(found["unit"] or unit)
        value, error = number(found["number"])
        if scale >= 60 and dimension == "time" and value % 10 == 0 and error == 0.5:
            # Nobody who writes "50 minutes" means 49.5 to 50.5, nor by "10 minutes" 15.
            error = min(5, value * ABOUT_ERROR)
        value = value * scale + 60 * int(found["minutes"] or 0) + 3600 * int(found["hours"] or 0)
        error = max(error * scale, value * ABOUT_ERROR * bool(found["about"]))
        shown = " ".join(found[0].split()) + f" {unit}" * bool(unit and not found["unit"])
        yield Figure(shown, value, error, dimension, *found.span())


def whole_figure(text: str, unit: str = "") -> Figure | None:
    """The figure that a cell or a field holds, which only a remark may follow."""
    text = _SPACED.sub(lambda found: found[0].replace(" ", ","), text.strip(" *`$"))
    if clock := _CLOCK.fullmatch(text):
        seconds, error = number(clock[3])
        return Figure(text, 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + seconds, error, "time")
    found = next(figures(text, unit), None)
    if found is None or found.start or re.match(r"[\w%.,:]|\s?[-+/x%]", text[found.end :]):
        return None
    if found.dimension == "number" and re.match(r"\s\w", text[found.end :]):
        return None
    return found


def measure(unit: str) -> tuple[Dimension, float]:
    lower = unit.lower()
    if not lower:
        return "number", 1
    if re.fullmatch(_RATE, lower):
        return "rate", 1
    if re.fullmatch(_TIME, lower) or lower == "m":
        return "time", next((_SECONDS[key] for key in _SECONDS if lower.startswith(key)), 1)
    size = (1024 if lower[1:3] == "ib" else 1000) ** ("kmgtp".find(lower[0]) + 1)
    if not re.search(r"/|ps$|second", lower):
        return "size", size
    return "bandwidth", size / (8 if re.match(r"[KMGT]b(?!y)|.bit|.bps", unit) else 1)


def parameter_counts(text: str) -> Iterator[tuple[float, re.Match[str]]]:
    """Each number that is written as a count of parameters is: 7B, 8x7B, 1.5 billion."""
    for found in _COUNT.finditer(text):
        scale = _SCALES.get((found["scale"] or "")[:2].lower(), 1)
        count = number(found["number"])[0] * scale * int(found["experts"] or 1)
        if 1e3 <= count <= 1e14:
            yield count, found
