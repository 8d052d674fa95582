"""Write quantities for people. Whatever these give can be typed back as a flag."""

import math
from collections.abc import Iterable
from datetime import UTC, datetime

from checkpace._core.vocabulary import DAY, HOUR, MINUTE, SizeUnit


def figure(value: float) -> str:
    """Three significant digits, or the whole number where that is longer."""
    if value >= 99.95:
        return f"{value:,.0f}"
    return f"{value:.3g}" if value >= 1e-3 else f"{value:.2g}"


def span(seconds: float, *, up: bool = False) -> str:
    """A duration in its two largest units. `up` never rounds down, for use as a remedy."""

    def whole(value: float) -> int:
        return math.ceil(value - 1e-9) if up else round(value)

    if seconds < 59.5:
        scale = 1000 if seconds < 1 else 10
        return f"{whole(seconds * scale) / scale:g}s"
    if seconds >= 30 * DAY:
        return f"{whole(seconds / DAY)}d"
    if seconds < HOUR - 0.5:
        names, (large, small) = "ms", divmod(whole(seconds), 60)
    elif seconds < 2 * DAY:
        names, (large, small) = "hm", divmod(whole(seconds / MINUTE), 60)
    else:
        names, (large, small) = "dh", divmod(whole(seconds / HOUR), 24)
    return f"{large}{names[0]} {small}{names[1]}" if small else f"{large}{names[0]}"


def seconds(value: float) -> str:
    """A measured time, to three digits however short it is."""
    return f"{figure(value)}s" if value >= 0.1 else f"{figure(value * 1000)}ms"


def exact_span(seconds: float) -> str:
    """To the second, for an interval that rounding would carry past a limit or a cliff."""
    whole = round(seconds)
    if not HOUR < whole < 2 * DAY or whole % 60 == 0:
        return span(seconds)
    return f"{span(whole - whole % 60)} {whole % 60}s"


def flag_span(seconds: float) -> str:
    return span(seconds, up=True).replace(" ", "")


def volume(size: float, *, up: bool = False) -> str:
    power = min(max(int(math.log10(min(max(size, 1), 1e21)) // 3), 0), 6)
    value = size / 1000**power
    if up:
        step = 10.0 ** (math.floor(math.log10(value)) - 2)
        value = math.ceil(value / step - 1e-9) * step
    return f"{float(f'{value:.3g}'):g}{('B', 'kB', 'MB', 'GB', 'TB', 'PB', 'EB')[power]}"


def counted(count: float, noun: str) -> str:
    plural = noun + ("es" if noun.endswith("sh") else "s")
    return f"{count:,.0f} {noun if count == 1 else plural}"


def job_size(size: float, unit: SizeUnit) -> str:
    return counted(size, "GPU" if unit == "gpus" else "node")


def clock_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M")


def listing(items: Iterable[str], most: int = 8, word: str = "and") -> str:
    names = list(items)
    if len(names) > most:
        names = [*names[:most], f"{len(names) - most:,} more"]
    return f"{', '.join(names[:-1])} {word} {names[-1]}" if len(names) > 1 else "".join(names)
