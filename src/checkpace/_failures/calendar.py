"""Patterns in calendar time: bursts, drift, times of day and weekly windows.

Each compares the events with what the fitted hazard expects of the attempts then running, so
that neither a changing load nor a mixture of sizes looks like a pattern.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import betainc, chdtrc, ndtr, stdtr, stdtrit, xlogy

from checkpace._core.documents.fit import CalendarFit, Drift, Window
from checkpace._core.vocabulary import DAY, HOUR
from checkpace._failures.events import Events
from checkpace._failures.expected import Expected
from checkpace._failures.sample import Floats

SIGNIFICANCE = 0.002
"""Low, because each cause takes several tests and a log should rarely raise a false alarm."""
FEWEST_INCIDENTS = 20
_WORTH_SAYING = 1.25
_FIRST_MONDAY_S = 4 * DAY
_WEEK_HOURS = 168
_SHORTEST_SIDE = 0.04
"""The share of the exposure that each side of a change must have, so that one night is none."""
_SHORTEST_RECENT_SIDE = 0.01
_LASTING_S = 36 * HOUR
"""A change that has lasted this long is more than one night, so it needs less of the exposure."""
_FEWEST_AFTER_RISE = 10
_CLEAR_STEP = 9.0
"""The log-likelihood that the best single step gains by chance in about one log of a thousand."""
_CLEAR_RISE = 7.0
"""A missed rise loses far more than a false one does, so a rise needs less evidence."""


class Calendar(NamedTuple):
    """The patterns, and the further factors by which they widen a count's variance."""

    fit: CalendarFit
    widening: float
    burst_widening: float
    """Without what a drift explains."""


def fit_calendar(expected: Expected, start: Floats, events: Events) -> Calendar | None:
    sample = expected.sample
    times = start[events.rows] + sample.exit[events.rows]
    if events.incidents < FEWEST_INCIDENTS or np.isnan(times).any():
        return None
    first, last = float(np.nanmin(start)), sample.last_end(start)
    origin = first - (first - _FIRST_MONDAY_S) % (7 * DAY)
    hours = (int((last - origin) / HOUR) // _WEEK_HOURS + 1) * _WEEK_HOURS
    split = math.ceil(min(20 * len(events), 20_000) / hours)
    by_bin = expected.by_bin(start, origin, HOUR / split, hours * split + 1)[:-1]
    if not by_bin.any():
        return None
    # On the clock of expected events, a steady process is uniform.
    grid = origin + np.arange(len(by_bin) + 1) * HOUR / split
    clock = np.r_[0, np.cumsum(by_bin)] / by_bin.sum()
    uniform = np.interp(times, grid, clock)

    independent = len(events) / events.dispersion
    counts = _counts(uniform, int(np.clip(independent / 8, 5, 26))) / events.dispersion
    finest = min(independent / 4, (last - first) / (HOUR / split) / 4)
    burst = _burst_dispersion(uniform, events.dispersion, len(counts), finest)
    overall = float(counts.var(ddof=1) / counts.mean())
    widening = burst_widening = _widening(counts, burst) if burst else 1.0

    drift, step = None, _likeliest_step(uniform, last - times, events.dispersion)
    level = step.levelled(uniform)
    level_counts = _counts(level, len(counts)) / events.dispersion
    level_burst = _burst_dispersion(level, events.dispersion, len(counts), finest)
    # A sharp step makes the counts too rough for the test of a trend, so it has its own test.
    noise = events.dispersion * max(_roughness(level_counts)[0], level_burst or 1)
    needed = _CLEAR_RISE if step.ratio > 1 else _CLEAR_STEP
    if level_burst:
        needed = 2 * _CLEAR_STEP
    is_sharp = step.gain > needed * noise
    matters = max(step.ratio, 1 / step.ratio) > _WORTH_SAYING
    if matters and (is_sharp or _drifts(counts, uniform, bursts=burst is not None)):
        # The clock stands still between attempts, so the date comes from the event itself.
        from_s = float(np.sort(times)[step.events_before - 1]) + 1
        drift = Drift(ratio=step.ratio, from_s=from_s)
        widening, burst = _widening(counts, burst), level_burst
        burst_widening = _widening(level_counts, burst) if burst else 1.0

    seen = np.bincount(((times - origin) / HOUR).astype(int), minlength=hours).astype(float)
    due = by_bin.reshape(hours, split).sum(axis=1) * len(events) / by_bin.sum()
    maintenance, time_of_day = _recurring(seen, due, events.dispersion)
    fit = CalendarFit(
        dispersion=overall * events.dispersion,
        bursts=burst is not None,
        drift=drift,
        time_of_day=time_of_day,
        maintenance=maintenance,
    )
    return Calendar(fit, widening, burst_widening)


def _widening(counts: Floats, burst: float | None) -> float:
    dispersion = max(float(counts.var(ddof=1) / counts.mean()), burst or 1)
    # The dispersion is itself an estimate, hence Student's t in place of the normal.
    return dispersion * float(stdtrit(len(counts) - 1, 0.975) / 1.96) ** 2


def _counts(uniform: Floats, blocks: int) -> Floats:
    index = np.minimum((uniform * blocks).astype(int), blocks - 1)
    return np.bincount(index, minlength=blocks).astype(float)


def _roughness(counts: Floats) -> tuple[float, float]:
    """Variance over mean from successive differences, which a slow drift hardly moves, and its
    degrees of freedom (von Neumann 1941)."""
    return float((np.diff(counts) ** 2).mean() / 2 / counts.mean()), 2 * (len(counts) - 1) / 3


def _burst_dispersion(uniform: Floats, known: float, coarsest: int, finest: float) -> float | None:
    """The largest dispersion, beyond the `known`, that is significant on some scale of time."""
    scales = np.unique(np.geomspace(coarsest, max(coarsest, finest), 3).astype(int))
    found = []
    for blocks in scales:
        roughness, freedom = _roughness(_counts(uniform, blocks) / known)
        # Small counts have a heavier tail than chi-squared, which the factor of two allows for.
        chance = 2 * len(scales) * chdtrc(freedom, freedom * roughness)
        if chance < SIGNIFICANCE and roughness > _WORTH_SAYING:
            found.append(roughness)
    return max(found, default=None)


def _drifts(counts: Floats, uniform: Floats, *, bursts: bool) -> bool:
    roughness, freedom = _roughness(counts)
    place = np.arange(len(counts)) - (len(counts) - 1) / 2
    score = abs(counts @ place) / math.sqrt(counts.mean() * max(roughness, 1) * (place @ place))
    chance = 2 * (stdtr(freedom, -score) if bursts else ndtr(-score))
    early, late = np.maximum(_counts(uniform, 2), 0.5)
    return bool(chance < SIGNIFICANCE and max(late / early, early / late) > _WORTH_SAYING)


class _Step(NamedTuple):
    """One change of rate, just after an event."""

    place: float
    """On the clock of expected events, which runs from 0 to 1."""
    events_before: int
    ratio: float
    gain: float
    """In log-likelihood."""

    def levelled(self, uniform: Floats) -> Floats:
        """Give the events' places on a clock that allows for this step."""
        share = self.place / (self.place + self.ratio * (1 - self.place))
        return np.interp(uniform, [0, self.place, 1], [0, share, 1])


def _likeliest_step(uniform: Floats, ago_s: Floats, known: float) -> _Step:
    places, total = np.sort(uniform), len(uniform)
    early = np.arange(1, total + 1)
    late = total - early
    has_lasted = np.sort(ago_s)[::-1] >= _LASTING_S
    shortest_late_side = np.where(has_lasted, _SHORTEST_RECENT_SIDE, _SHORTEST_SIDE)
    allowed = (places >= _SHORTEST_SIDE) & (places <= 1 - shortest_late_side)
    allowed &= (early > places * total) | (late >= _FEWEST_AFTER_RISE * known)
    if not allowed.any():
        return _Step(0.5, 0, 1.0, 0.0)
    places, early, late = places[allowed], early[allowed], late[allowed]
    gain = xlogy(early, early / places / total) + xlogy(late, late / (1 - places) / total)
    best = int(gain.argmax())
    before, after = early[best] / places[best], max(late[best], 0.5) / (1 - places[best])
    return _Step(float(places[best]), int(early[best]), float(after / before), float(gain[best]))


def _recurring(seen: Floats, due: Floats, known: float) -> tuple[Window | None, Window | None]:
    """A weekly window beyond the daily rhythm, and then a daily one without that window."""
    seen_daily, due_daily = (x.reshape(-1, 24).sum(axis=0) for x in (seen, due))
    rhythm = np.tile(seen_daily / np.maximum(due_daily, 1e-12), len(seen) // 24)
    weekly = _hot_window(seen, due * rhythm, _WEEK_HOURS, (2, 4), known, ratio=2.5)
    if weekly:
        hour = (np.arange(len(seen)) - weekly.from_s / HOUR) % _WEEK_HOURS
        outside = hour >= weekly.length_s / HOUR
        weekly = weekly.model_copy(update={"expected": float(due[~outside].sum())})
        seen, due = seen * outside, due * outside
    return weekly, _hot_window(seen, due, 24, (1, 3, 6, 12), known, ratio=_WORTH_SAYING)


def _hot_window(
    seen: Floats, due: Floats, period: int, widths: tuple[int, ...], known: float, ratio: float
) -> Window | None:
    """The recurring window with the least likely excess, if it is beyond chance."""
    if not (total := float(seen.sum())):
        return None
    due = due * total / due.sum()
    tried = []
    for width in widths:
        # A row for each day or week, and a column for each hour at which the window may open.
        cells, expected = (
            np.sum([np.roll(x, -hour) for hour in range(width)], axis=0).reshape(-1, period)
            for x in (seen, due)
        )
        count, share = cells.sum(axis=0), np.clip(expected.sum(axis=0) / total, 1e-12, 1)
        score = (count - total * share) / np.sqrt(total * share * (1 - share) + 1)
        tried.append((float(score.max()), width, int(score.argmax()), cells, expected))
    _, width, hour, cells, expected = max(tried, key=lambda each: each[0])

    # Bursts at other hours show how much chance alone can pile into one window.
    apart = (np.arange(period) - hour + width - 1) % period >= 2 * width - 1
    others, their_due = cells[:, apart], expected[:, apart]
    their_due = their_due * others.sum(axis=0) / np.maximum(their_due.sum(axis=0), 1e-12)
    dispersion = max(known, float(((others - their_due) ** 2).sum() / max(others.sum(), 1)))
    # One bad night is no pattern, so the test leaves out the worst occurrence.
    inside, due_inside = cells[:, hour], expected[:, hour]
    worst = int((inside - due_inside).argmax())
    count, rest = inside.sum() - inside[worst], total - inside[worst]
    share = (due_inside.sum() - due_inside[worst]) / max(total - due_inside[worst], 1e-12)
    if (inside > 0).sum() < 3 or count < ratio * rest * share:
        return None
    chance = betainc(count / dispersion, (rest - count) / dispersion + 1, min(share, 1))
    if chance * period * len(widths) >= SIGNIFICANCE:
        return None
    return Window(
        from_s=hour * HOUR,
        length_s=width * HOUR,
        events=int(inside.sum()),
        expected=float(due_inside.sum()),
    )
