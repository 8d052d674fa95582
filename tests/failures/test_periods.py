"""The rate in each period of calendar time, which the report charts."""

import numpy as np
import polars as pl
from pytest import approx
from scipy.stats import chi2

import checkpace
from benchmarks.synthetic import DAY, EPOCH, HOUR
from tests.support.logs import lives


def periods(write, table):
    return checkpace.fit(write(table), nodes=1).causes["preemption"].periods


def test_a_planted_rise_is_counted_in_its_periods(write):
    random = np.random.default_rng(0)
    table = lives(np.r_[random.exponential(8 * HOUR, 300), random.exponential(2 * HOUR, 300)])
    ends = (table["start"] + table["duration"]).to_numpy()
    found = periods(write, table)
    counts, _ = np.histogram(ends, len(found), (EPOCH, ends[-1]))
    assert [period.events for period in found] == counts.tolist()
    assert sum(period.expected for period in found) == approx(600)
    before = [p.events / p.expected for p in found if p.from_s + p.length_s < ends[299]]
    after = [p.events / p.expected for p in found if p.from_s > ends[299]]
    assert np.mean(after) / np.mean(before) == approx(4, rel=0.3)
    for period in found:
        assert period.ratio_low <= chi2.ppf(0.025, 2 * period.events) / 2 / period.expected + 1e-9
        assert (
            period.ratio_high >= chi2.ppf(0.975, 2 * period.events + 2) / 2 / period.expected - 1e-9
        )


def test_a_busy_month_is_not_a_bad_one_and_an_idle_one_is_left_out(write):
    random = np.random.default_rng(1)

    def month(from_day):
        table = lives(random.exponential(8 * HOUR, 90))
        return table.with_columns(pl.col("start") + from_day * DAY)

    found = periods(write, pl.concat([month(0), *(month(90) for _ in range(8))]))
    assert np.mean([period.ratio_low <= 1 <= period.ratio_high for period in found]) > 0.85
    assert not [period for period in found if 45 * DAY < period.from_s - EPOCH < 80 * DAY]


def test_a_log_without_dates_has_none(write):
    assert periods(write, lives(np.arange(1, 50) * HOUR).drop("start")) == ()
