"""Check the benchmarks' statistics against NumPy and SciPy, and their signs of noise."""

import numpy as np
import pytest
from scipy import stats

from checkpace._bench import findings, ratios
from checkpace._core import samples


def test_a_summary_agrees_with_numpy():
    values = np.random.default_rng(0).lognormal(size=10)
    found = samples.summary(values)
    expected = [values.mean(), values.std(ddof=1), np.median(values), values.min(), values.max()]
    assert [found.mean, found.stdev, found.median, found.min, found.max] == pytest.approx(expected)


@pytest.mark.parametrize("runs", [2, 3, 4, 5, 7, 10, 20])
def test_an_interval_covers_as_often_as_it_says(runs):
    dice = np.random.default_rng(runs)

    def draw(scale):
        # Timings are skewed, with a rare stall.
        return samples.summary(scale * (1 + dice.pareto(3, runs)))

    found = [ratios.ratio(draw(3), draw(2)) for _ in range(1500)]
    covered = np.mean([ratio.low <= 1.5 <= ratio.high for ratio in found])
    assert found[0].confidence - 0.03 < covered < min(found[0].confidence + 0.045, 0.99)


def test_the_ends_are_where_scipys_exact_test_turns():
    dice = np.random.default_rng(1)
    above, below = dice.lognormal(size=10), dice.lognormal(size=10)
    found = ratios.ratio(samples.summary(above), samples.summary(below))

    def p(scale):
        return stats.mannwhitneyu(above, below * scale, method="exact").pvalue

    assert p(found.low * 0.9999) < 0.05 < p(found.low * 1.0001)
    assert p(found.high * 1.0001) < 0.05 < p(found.high * 0.9999)


@pytest.mark.parametrize("runs", [6, 10, 25])
def test_paired_ratios_agree_with_scipy(runs):
    values = np.random.default_rng(runs).lognormal(size=runs)
    found = ratios.paired(samples.summary(values))
    assert (found.low, found.high) == stats.quantile_test(values).confidence_interval(0.95)


def test_one_run_gives_no_interval():
    found = ratios.ratio(samples.summary([2.0]), samples.summary([1.0]))
    assert (found.ratio, found.low, found.beyond_noise) == (2, None, False)


@pytest.mark.parametrize(
    ("values", "codes"),
    [
        ([1, 1.1, 0.9, 1, 1.05, 1, 0.95, 1.1, 1, 1], []),
        ([1, 3, 1, 1, 0.5, 1, 2, 1, 1, 1], ["noisy"]),
        ([1, 1.1, 1, 1, 1.1, 1.5, 1.5, 1.4, 1.5, 1.5], ["slowed_down"]),
        ([1, 1], ["few_runs"]),
    ],
)
def test_noise_and_spent_burst_credits(values, codes):
    found = findings.noise_findings({"a write": samples.summary(values)}, len(values))
    assert [finding.code for finding in found] == codes


def test_a_cpu_quota_and_a_busy_neighbour():
    before = findings.CpuUsage(0, 0, 0, 0, 0)
    calm = findings.CpuUsage(wall=100, busy=150, ours=148, stolen=0, throttled=1)

    def codes(after):
        return [finding.code for finding in findings.cpu_findings(before, after, alone=True)]

    assert codes(calm) == []
    assert codes(calm._replace(throttled=30)) == ["cpu_throttled"]
    (quota,) = findings.cpu_findings(before, calm._replace(throttled=30), alone=True)
    assert quota.message.startswith("A CPU quota withheld the CPU for 30% of the time")
    assert codes(calm._replace(busy=1e6)) == ["busy_machine"]
