"""Look for patterns in calendar time: bursts, drift, times of day and weekly windows.

Each test compares the events with what the fitted hazard expects of the attempts then running, so
that neither a changing load nor a mixture of sizes looks like a pattern. For that, an event's date
is rescaled to its *position*: the share of all expected events that came before it. The positions
of a steady process are uniform from 0 to 1.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import betainc, chdtrc, ndtr, stdtr, stdtrit, xlogy

from checkpace._core.documents.fit import CalendarFit, Drift, Period, Window
from checkpace._core.vocabulary import DAY, HOUR
from checkpace._failures.events import Events
from checkpace._failures.expected import ExpectedEvents
from checkpace._failures.rates import rate
from checkpace._failures.sample import Floats

SIGNIFICANCE = 0.002
"""This is low because each cause takes several tests, and a false alarm should be rare."""
FEWEST_INCIDENTS = 20
WORTH_SAYING = 1.25
"""A rate or a variance that differs by less than this factor is no pattern."""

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

_INCIDENTS_PER_PERIOD = 8
_FEWEST_PERIODS = 3
_MOST_PERIODS = 26


class CalendarPatterns(NamedTuple):
    """The patterns, and the factors by which they raise the variance of the count of events."""

    fit: CalendarFit
    widening: float
    burst_widening: float
    """The part of `widening` that a drift does not explain."""


def fit_calendar(
    expected: ExpectedEvents, start: Floats, events: Events
) -> CalendarPatterns | None:
    """Run every test, if the events are enough and all have dates."""
    sample = expected.sample
    dates = start[events.rows] + sample.exit_s[events.rows]
    if events.incidents < FEWEST_INCIDENTS or np.isnan(dates).any():
        return None
    first, last = float(np.nanmin(start)), sample.last_end(start)
    # The bins cover whole weeks from a Monday, so that they can be folded by day and by week.
    monday = first - (first - _FIRST_MONDAY_S) % (7 * DAY)
    hours = (int((last - monday) / HOUR) // _WEEK_HOURS + 1) * _WEEK_HOURS
    per_hour = math.ceil(min(20 * len(events), 20_000) / hours)
    by_bin = expected.by_date(start, monday, HOUR / per_hour, hours * per_hour + 1)[:-1]
    if not by_bin.any():
        return None
    bin_dates = monday + np.arange(len(by_bin) + 1) * HOUR / per_hour
    positions = np.interp(dates, bin_dates, np.r_[0, np.cumsum(by_bin)] / by_bin.sum())

    independent = len(events) / events.dispersion
    fewest_blocks = int(np.clip(independent / 8, 5, 26))
    most_blocks = min(independent / 4, (last - first) / (HOUR / per_hour) / 4)
    blocks = _count_blocks(positions, events.dispersion, fewest_blocks, most_blocks)
    # A change of rate looks like a burst, so bursts are measured again without the likeliest one.
    step = _likeliest_step(positions, last - dates, events.dispersion)
    levelled = _count_blocks(step.undo(positions), events.dispersion, fewest_blocks, most_blocks)

    drift, widening, steady = None, blocks.burst_widening, blocks
    if step.matters and (
        _is_clear(step, levelled, events.dispersion) or _has_trend(blocks, positions)
    ):
        # Positions stand still between attempts, so the date comes from the event itself.
        from_s = float(np.sort(dates)[step.events_before - 1]) + 1
        drift, widening, steady = Drift(ratio=step.ratio, from_s=from_s), blocks.widening, levelled

    seen = np.bincount(((dates - monday) / HOUR).astype(int), minlength=hours).astype(float)
    hourly = by_bin.reshape(hours, per_hour).sum(axis=1) * len(events) / by_bin.sum()
    maintenance, time_of_day = _recurring_windows(seen, hourly, events.dispersion)
    fit = CalendarFit(
        dispersion=blocks.dispersion * events.dispersion,
        bursts=steady.burst_dispersion is not None,
        drift=drift,
        time_of_day=time_of_day,
        maintenance=maintenance,
    )
    return CalendarPatterns(fit, widening, steady.burst_widening)


class _BlockCounts(NamedTuple):
    """The incidents in blocks of time that each expect the same number."""

    counts: Floats
    burst_dispersion: float | None
    """The largest dispersion that is significant on some scale of time, if any is."""

    @property
    def dispersion(self) -> float:
        return float(self.counts.var(ddof=1) / self.counts.mean())

    @property
    def widening(self) -> float:
        # The dispersion is itself an estimate, hence Student's t in place of the normal.
        t_over_normal = float(stdtrit(len(self.counts) - 1, 0.975) / 1.96)
        return max(self.dispersion, self.burst_dispersion or 1) * t_over_normal**2

    @property
    def burst_widening(self) -> float:
        return self.widening if self.burst_dispersion else 1.0


def _count_blocks(
    positions: Floats, incident_size: float, fewest: int, most: float
) -> _BlockCounts:
    """Count incidents in the fewest blocks, and test for bursts on three scales up to the most."""
    scales = np.unique(np.geomspace(fewest, max(fewest, most), 3).astype(int))
    significant = []
    for blocks in scales:
        dispersion, freedom = _local_dispersion(_histogram(positions, blocks) / incident_size)
        # Small counts have a heavier tail than chi-squared, which the factor of two allows for.
        chance = 2 * len(scales) * chdtrc(freedom, freedom * dispersion)
        if chance < SIGNIFICANCE and dispersion > WORTH_SAYING:
            significant.append(dispersion)
    counts = _histogram(positions, fewest) / incident_size
    return _BlockCounts(counts, max(significant, default=None))


def _histogram(positions: Floats, blocks: int) -> Floats:
    index = np.minimum((positions * blocks).astype(int), blocks - 1)
    return np.bincount(index, minlength=blocks).astype(float)


def _local_dispersion(counts: Floats) -> tuple[float, float]:
    """Give the variance over the mean, and its degrees of freedom (von Neumann, 1941).

    The variance comes from successive differences, which a slow drift hardly moves.
    """
    return float((np.diff(counts) ** 2).mean() / 2 / counts.mean()), 2 * (len(counts) - 1) / 3


def _has_trend(blocks: _BlockCounts, positions: Floats) -> bool:
    """Test whether the counts rise or fall from the first block to the last."""
    counts = blocks.counts
    dispersion, freedom = _local_dispersion(counts)
    place = np.arange(len(counts)) - (len(counts) - 1) / 2
    score = abs(counts @ place) / math.sqrt(counts.mean() * max(dispersion, 1) * (place @ place))
    chance = 2 * (stdtr(freedom, -score) if blocks.burst_dispersion else ndtr(-score))
    early, late = np.maximum(_histogram(positions, 2), 0.5)
    return bool(chance < SIGNIFICANCE and max(late / early, early / late) > WORTH_SAYING)


class _RateStep(NamedTuple):
    """One change of rate, just after an event."""

    position: float
    events_before: int
    ratio: float
    """The rate after the change over the rate before."""
    gain: float
    """In log-likelihood."""

    @property
    def matters(self) -> bool:
        return max(self.ratio, 1 / self.ratio) > WORTH_SAYING

    def undo(self, positions: Floats) -> Floats:
        """Give the positions that the events would have if this step were expected."""
        share = self.position / (self.position + self.ratio * (1 - self.position))
        return np.interp(positions, [0, self.position, 1], [0, share, 1])


def _likeliest_step(positions: Floats, ago_s: Floats, incident_size: float) -> _RateStep:
    """Find the likeliest change point. `ago_s` is how long before the log's end each event was."""
    positions, total = np.sort(positions), len(positions)
    early = np.arange(1, total + 1)
    late = total - early
    has_lasted = np.sort(ago_s)[::-1] >= _LASTING_S
    shortest_late_side = np.where(has_lasted, _SHORTEST_RECENT_SIDE, _SHORTEST_SIDE)
    allowed = (positions >= _SHORTEST_SIDE) & (positions <= 1 - shortest_late_side)
    is_fall = early > positions * total
    allowed &= is_fall | (late >= _FEWEST_AFTER_RISE * incident_size)
    if not allowed.any():
        return _RateStep(0.5, 0, 1.0, 0.0)
    positions, early, late = positions[allowed], early[allowed], late[allowed]
    gain = xlogy(early, early / positions / total) + xlogy(late, late / (1 - positions) / total)
    best = int(gain.argmax())
    position = float(positions[best])
    before, after = early[best] / position, max(late[best], 0.5) / (1 - position)
    return _RateStep(position, int(early[best]), float(after / before), float(gain[best]))


def _is_clear(step: _RateStep, levelled: _BlockCounts, incident_size: float) -> bool:
    """Test a step by its own likelihood, as a sharp one hides from the test for a trend."""
    needed = _CLEAR_RISE if step.ratio > 1 else _CLEAR_STEP
    if levelled.burst_dispersion:
        needed = 2 * _CLEAR_STEP
    dispersion = max(_local_dispersion(levelled.counts)[0], levelled.burst_dispersion or 1)
    return step.gain > needed * incident_size * dispersion


def _recurring_windows(
    seen: Floats, expected: Floats, incident_size: float
) -> tuple[Window | None, Window | None]:
    """Find a weekly window beyond the daily rhythm, and then a daily one outside that window.

    `seen` and `expected` are the events in each hour of the log.
    """
    seen_daily, expected_daily = (hours.reshape(-1, 24).sum(axis=0) for hours in (seen, expected))
    rhythm = np.tile(seen_daily / np.maximum(expected_daily, 1e-12), len(seen) // 24)
    weekly = _worst_window(seen, expected * rhythm, _WEEK_HOURS, (2, 4), incident_size, 2.5)
    if weekly:
        inside = (
            np.arange(len(seen)) - weekly.from_s / HOUR
        ) % _WEEK_HOURS < weekly.length_s / HOUR
        weekly = weekly.model_copy(update={"expected": float(expected[inside].sum())})
        seen, expected = np.where(inside, 0, seen), np.where(inside, 0, expected)
    return weekly, _worst_window(seen, expected, 24, (1, 3, 6, 12), incident_size, WORTH_SAYING)


def _worst_window(
    seen: Floats,
    expected: Floats,
    period: int,
    widths: tuple[int, ...],
    incident_size: float,
    least_ratio: float,
) -> Window | None:
    """Find the window of hours that recurs with the least likely excess, if it is beyond chance."""
    if not (total := float(seen.sum())):
        return None
    expected = expected * total / expected.sum()

    def fold(hourly: Floats, width: int) -> Floats:
        """Sum each window, with a row for each day or week and a column for each opening hour."""
        sums = np.sum([np.roll(hourly, -hour) for hour in range(width)], axis=0)
        return np.asarray(sums.reshape(-1, period))

    def scores(width: int) -> Floats:
        count = fold(seen, width).sum(axis=0)
        share = np.clip(fold(expected, width).sum(axis=0) / total, 1e-12, 1)
        return np.asarray((count - total * share) / np.sqrt(total * share * (1 - share) + 1))

    by_width = {width: scores(width) for width in widths}
    width = max(widths, key=lambda width: float(by_width[width].max()))
    hour = int(by_width[width].argmax())
    seen, expected = fold(seen, width), fold(expected, width)

    # Bursts at other hours show how much chance alone can pile into one window.
    apart = (np.arange(period) - hour + width - 1) % period >= 2 * width - 1
    others, baseline = seen[:, apart], expected[:, apart]
    baseline = baseline * others.sum(axis=0) / np.maximum(baseline.sum(axis=0), 1e-12)
    dispersion = max(incident_size, float(((others - baseline) ** 2).sum() / max(others.sum(), 1)))

    # One bad night is no pattern, so the test leaves out the worst occurrence.
    inside, expected_inside = seen[:, hour], expected[:, hour]
    worst = int((inside - expected_inside).argmax())
    count, rest = inside.sum() - inside[worst], total - inside[worst]
    share = expected_inside.sum() - expected_inside[worst]
    share /= max(total - expected_inside[worst], 1e-12)
    if (inside > 0).sum() < 3 or count < least_ratio * rest * share:
        return None
    chance = betainc(count / dispersion, (rest - count) / dispersion + 1, min(share, 1))
    if chance * period * len(widths) >= SIGNIFICANCE:
        return None
    return Window(
        from_s=hour * HOUR,
        length_s=width * HOUR,
        events=int(inside.sum()),
        expected=float(expected_inside.sum()),
    )


def rates_by_period(expected: ExpectedEvents, start: Floats, events: Events) -> tuple[Period, ...]:
    """Split the log into equal periods, and compare each one's events with those expected."""
    sample = expected.sample
    dates = start[events.rows] + sample.exit_s[events.rows]
    if np.isnan(dates).any():
        return ()
    first = float(np.nanmin(start if sample.entry_s is None else start + sample.entry_s))
    count = int(np.clip(events.incidents // _INCIDENTS_PER_PERIOD, _FEWEST_PERIODS, _MOST_PERIODS))
    if (width_s := (sample.last_end(start) - first) / count) < 1:
        return ()
    by_period = expected.by_date(start, first, width_s, count + 1)[:-1]
    if not by_period.any():
        return ()
    by_period *= len(events) / by_period.sum()
    period_of_event = np.minimum((dates - first) / width_s, count - 1).astype(int)
    seen = np.bincount(period_of_event, minlength=count)
    periods = []
    # Where no attempt ran, the expected events are zero only to within rounding.
    for index in np.flatnonzero(by_period > 1e-9 * len(events)):
        inverse = rate(int(seen[index]), by_period[index], events.dispersion)
        periods.append(
            Period(
                from_s=first + index * width_s,
                length_s=width_s,
                events=inverse.events,
                expected=inverse.exposure_s,
                ratio_low=1 / (inverse.high_s or np.inf),
                ratio_high=1 / (inverse.low_s or np.inf),
            )
        )
    return tuple(periods)
