"""The rate in each stretch of calendar time, relative to the whole log's."""

import numpy as np

from checkpace._core.documents.fit import Period
from checkpace._failures.events import Events
from checkpace._failures.expected import Expected
from checkpace._failures.rates import rate
from checkpace._failures.sample import Floats

_INCIDENTS_EACH = 8
_FEWEST, _MOST = 3, 26


def fit_periods(expected: Expected, start: Floats, events: Events) -> tuple[Period, ...]:
    """Events over what the fitted hazard expects of the attempts then running.

    So a busy month, or one of large jobs, does not look like a bad one.
    """
    sample = expected.sample
    times = start[events.rows] + sample.exit[events.rows]
    if np.isnan(times).any():
        return ()
    first = float(np.nanmin(start if sample.entry is None else start + sample.entry))
    last = sample.last_end(start)
    count = int(np.clip(events.incidents // _INCIDENTS_EACH, _FEWEST, _MOST))
    if (width_s := (last - first) / count) < 1:
        return ()
    due = expected.by_bin(start, first, width_s, count + 1)[:-1]
    if not due.any():
        return ()
    due *= len(events) / due.sum()
    seen = np.bincount(np.minimum((times - first) / width_s, count - 1).astype(int), None, count)
    periods = []
    # Where no attempt ran, the sums that give `due` cancel only to within rounding.
    for index in np.flatnonzero(due > 1e-9 * len(events)):
        inverse = rate(int(seen[index]), due[index], events.dispersion)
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
