"""Evidence that a failure rate has moved, which can be looked at every day.

For a day with d incidents, and exposure e in planned mean times, Page's CUSUMs (1954) are
U = max(0, U + d ln 2 - e) for a doubled rate and V = max(0, V - d ln 2 + e/2) for a halved one.
"""

import math
from dataclasses import dataclass

import numpy as np

from checkpace._core.vocabulary import DAY
from checkpace._runlogs.timeline import Floats

_LIMIT = 6.5
_DAYS_TO_ALARM = 3
"""A day adds at most this part of the limit, so no night can reach it, even across two days."""
_HEADROOM = 4.0
"""A sum stops this far above the limit, so that it falls back once the rate has."""
_ALLOWED_ERRORS = 0.75
"""Of the plan's own standard error, given to the plan before the sums begin."""
_MOST_FROM_PLAN = 2.0
"""A fit's dispersion includes the slow wandering of the rate, which is what the sums look for.
Taken whole, a real cluster's 8 would hide a doubling for months."""
_LN2 = math.log(2)
_RISE_PER_MEAN_TIME, _FALL_PER_MEAN_TIME = 2 * _LN2 - 1, (1 - _LN2) / 2


@dataclass(frozen=True)
class Record:
    """Seconds from the start of the period that is judged."""

    incidents: Floats
    clock: Floats
    exposure: Floats
    """Up to each time of `clock`."""

    def exposed(self, times: Floats) -> Floats:
        return np.asarray(np.interp(times, self.clock, self.exposure))


@dataclass(frozen=True)
class Side:
    """The case for one direction, and the stretch that it rests on."""

    strength: float
    """1 is enough."""
    from_s: float
    incidents: int
    exposure_s: float
    dispersion: float


@dataclass(frozen=True)
class Drift:
    risen: Side
    fallen: Side
    more_exposure_s: float
    """Until a doubling would have shown, or the sum that is under way would be decided."""

    @property
    def stronger(self) -> Side:
        return max(self.risen, self.fallen, key=lambda side: side.strength)


def weigh(record: Record, mtbf_s: float, error: float = 0, dispersion: float = 1) -> Drift:
    """`error` is the standard error of the planned rate's logarithm, and `dispersion` the
    clustering that the plan's own log showed."""
    wall_s = float(record.clock[-1])
    edges = np.arange(max(math.ceil(wall_s / DAY), 1) + 1, dtype=np.float64) * DAY
    exposed = record.exposed(edges)
    d, e = np.histogram(record.incidents, edges)[0], np.diff(exposed) / mtbf_s
    ages = record.exposed(record.incidents)
    dispersion = min(dispersion, _MOST_FROM_PLAN)
    overall = max(_dispersion([np.diff(ages, prepend=0)]), dispersion)

    def side(steps: Floats, lasting: float) -> Side:
        total, first = _cusum(steps, _LIMIT * overall + _HEADROOM)
        # A change of rate is no clustering, so each side of it is measured against its own mean.
        gaps = np.split(np.diff(ages, prepend=0), [int(d[:first].sum())])
        phi = max(min(_dispersion(gaps), overall), dispersion)
        if total / phi < _LIMIT < lasting / overall:
            total, first, phi = lasting, 0, overall
        rest_s = float(exposed[-1] - exposed[first])
        return Side(total / _LIMIT / phi, first * DAY, int(d[first:].sum()), rest_s, phi)

    allowance = math.exp(_ALLOWED_ERRORS * error)
    # A move of under two fifths never builds these sums, but a long run can still prove it.
    far = math.exp(2 * error)
    calm = np.argsort(d - e)[: 1 - _DAYS_TO_ALARM]
    risen = side(
        np.minimum(d * _LN2 - e * allowance, _LIMIT * dispersion / _DAYS_TO_ALARM),
        _log_likelihood_ratio(d[calm].sum(), e[calm].sum() * far),
    )
    fallen = side(e / allowance / 2 - d * _LN2, -_log_likelihood_ratio(d.sum(), e.sum() / far))

    needed = [_LIMIT * overall / _RISE_PER_MEAN_TIME - float(e.sum())]
    for each, slope in ((risen, _RISE_PER_MEAN_TIME), (fallen, _FALL_PER_MEAN_TIME)):
        if each.strength > 0.5:
            needed.append((1 - each.strength) * _LIMIT * each.dispersion / slope)
    days_s = (_DAYS_TO_ALARM * DAY - wall_s, (1 - risen.strength) * DAY * (risen.strength > 0.5))
    return Drift(risen, fallen, max(max(needed) * mtbf_s, *days_s, 0))


def _cusum(steps: Floats, most: float) -> tuple[float, int]:
    """Its value now, and the day from which it has been above zero."""
    total, first = 0.0, 0
    for day, step in enumerate(steps.tolist(), 1):
        total = min(total + step, most)
        if total <= 0:
            total, first = 0.0, day
    return total, first


def _dispersion(stretches: list[Floats]) -> float:
    """The gaps' squared coefficient of variation, less half its standard error under Poisson."""
    relative = [each / each.mean() for each in stretches if len(each) > 1 and each.any()]
    freedom = sum(len(each) - 1 for each in relative)
    if freedom < 2:
        return 1.0
    squares = sum(float(((each - 1) ** 2).sum()) for each in relative)
    return max(squares / freedom - 1 / math.sqrt(freedom), 1.0)


def _log_likelihood_ratio(incidents: float, expected: float) -> float:
    """Of the rate that was seen against the planned one. Negative where it was lower."""
    if not expected:
        return 0.0
    ratio = incidents * math.log(incidents / expected) if incidents else 0
    return math.copysign(ratio - incidents + expected, incidents - expected)
