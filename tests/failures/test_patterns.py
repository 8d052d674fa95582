"""Patterns by age, by date and by node are found where planted, and rarely elsewhere."""

import numpy as np
import polars as pl
import pytest
from lifelines import KaplanMeierFitter, WeibullFitter
from pytest import approx

import checkpace
from benchmarks import coverage, false_alarms
from benchmarks.synthetic import DAY, EPOCH, HOUR
from tests.support.logs import codes, lives, message


@pytest.fixture
def random():
    return np.random.default_rng(5)


def age(path):
    return checkpace.fit(path, nodes=1).causes["preemption"].age


@pytest.mark.parametrize("shape", [0.6, 1.8])
def test_weibull_and_kaplan_meier_agree_with_lifelines(write, random, shape):
    table = lives(10 * HOUR * random.weibull(shape, 500), random.uniform(1, 40 * HOUR, 500))
    hours, ended = table["duration"].to_numpy() / HOUR, (table["state"] == "preempted").to_numpy()
    ours, weibull = age(write(table)), WeibullFitter().fit(hours, ended)
    assert ours.weibull.shape == approx(weibull.rho_, rel=2e-3)
    assert ours.weibull.scale_s / HOUR == approx(weibull.lambda_, rel=2e-3)
    assert ours.weibull.shape_low < shape < ours.weibull.shape_high

    curve = KaplanMeierFitter().fit(hours, ended)
    at = [point.age_s / HOUR for point in ours.kaplan_meier]
    theirs = curve.survival_function_.join(curve.confidence_interval_).loc[at].to_numpy()
    points = [(point.survival, point.low, point.high) for point in ours.kaplan_meier]
    assert np.array(points) == approx(theirs, abs=1e-4)


@pytest.mark.parametrize("shape", [0.6, 1.8])
def test_a_weibull_is_usually_named(write, random, shape):
    found = [age(write(lives(10 * HOUR * random.weibull(shape, 500)))).best for _ in range(10)]
    assert found.count("weibull") >= 7
    assert "constant" not in found


def test_a_bathtub_is_piecewise(write, random):
    early, late = random.exponential(10 * HOUR, 2000), 20 * HOUR + random.exponential(HOUR, 2000)
    fit = age(write(lives(np.where(early < 2 * HOUR, early, late))))
    assert fit.best == "piecewise"

    def hazard(hours):
        return [p.hazard_per_s * HOUR for p in fit.piecewise if p.from_s <= hours * HOUR][-1]

    assert (hazard(1), hazard(10), hazard(21)) == approx((0.1, 0, 1), rel=0.2, abs=0.001)


def test_a_mixture_of_sizes_is_not_a_falling_hazard(write, random):
    nodes = random.choice([1, 64], 2000)
    table = lives(random.exponential(100 * HOUR / nodes)).with_columns(nodes=nodes)
    assert age(write(table)).best == "constant"
    assert age(write(table.with_columns(nodes=1))).best != "constant"


def test_too_few_events_or_no_convergence_fall_back(write):
    assert "too few incidents" in age(write(lives(np.arange(1, 9) * HOUR))).summary
    plan = checkpace.plan(write(lives(np.arange(1, 9) * HOUR)), nodes=1, save=9, model="empirical")
    assert (plan.model, "empirical_unavailable" in codes(plan)) == ("exact", True)
    alike = checkpace.fit(write(lives(np.full(80, HOUR))), nodes=1)
    assert "weibull_not_converged" in codes(alike)
    assert alike.causes["preemption"].age.best == "piecewise"


@pytest.fixture
def fleet(write, random):
    """The fit of 600 steady faults on 400 nodes over 50 weeks, with some more planted."""

    def fit(more=(), node=None):
        times = EPOCH + np.r_[random.uniform(0, 350 * DAY, 600), more]
        nodes = random.integers(400, size=len(times))
        nodes[600:] = nodes[600:] if node is None else node
        return checkpace.fit(write(pl.DataFrame({"node": nodes, "time": times})), fleet=400)

    return fit


def test_steady_faults_show_no_pattern(fleet):
    assert not codes(fleet()) & set(false_alarms.PATTERNS)


def test_drift_is_dated(fleet, random):
    fit = fleet(random.uniform(300 * DAY, 350 * DAY, 260))
    drift = fit.causes["hardware"].calendar.drift
    assert drift.from_s - EPOCH == approx(300 * DAY, abs=5 * DAY)
    assert drift.ratio == approx(4, rel=0.2)
    assert "--since 2026-10" in message(fit, "drift")


def test_a_maintenance_window(fleet, random):
    # The epoch is a Thursday.
    fit = fleet(random.integers(50, size=60) * 7 * DAY + random.uniform(8 * HOUR, 10 * HOUR, 60))
    assert "on Thursdays from 08:00 to 10:00" in message(fit, "maintenance_window")
    assert "time_of_day" not in codes(fit)


def test_a_time_of_day(fleet, random):
    fit = fleet(random.integers(350, size=150) * DAY + random.uniform(14 * HOUR, 17 * HOUR, 150))
    assert "each day from 14:00 to 17:00" in message(fit, "time_of_day")
    assert "maintenance_window" not in codes(fit)


def test_a_bad_node(fleet, random):
    fit = fleet(random.uniform(0, 350 * DAY, 15), node=77)
    assert [bad.node for bad in fit.causes["hardware"].bad_nodes] == ["77"]


def test_a_bad_node_among_a_jobs_nodes(write, random):
    first = random.integers(0, 60, 1500)
    mtbf_s = np.where((first <= 30) & (first + 1 >= 30), 5 * HOUR, 300 * HOUR)
    table = lives(random.exponential(mtbf_s), 5 * HOUR, "node_fail").with_columns(
        nodes=2, nodelist=pl.Series([f"n[{n:02}-{n + 1:02}]" for n in first])
    )
    assert checkpace.fit(write(table)).causes["hardware"].bad_nodes[0].node == "n30"


def test_bursts_widen_the_interval(write):
    table, options, _ = coverage.bursts(seed=0)
    fit = checkpace.fit(write(table), **options)
    assert "bursts" in codes(fit)
    # Geometric storms of 4 faults have 7 times a Poisson's variance.
    assert 4 < fit.causes["hardware"].widening < 16


@pytest.mark.slow
@pytest.mark.parametrize("case", false_alarms.CASES.values())
def test_chance_rarely_raises_an_alarm(case, tmp_path):
    assert false_alarms.alarms(case, 50, tmp_path)["any"] <= 0.1
