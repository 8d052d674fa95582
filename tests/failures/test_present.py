"""The job's rate is the one that it will meet: now, and at its own size."""

import numpy as np
import polars as pl
import pytest
from pytest import approx

import checkpace
from benchmarks.synthetic import DAY, EPOCH, HOUR
from tests.support.logs import chain, codes, lives, spread


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ((72, 12), (8, 36)),
        ((200, 10), (4, 30)),
        ((72, 40), (8, 120)),
        ((40, 60), (10, 60)),
        ((6, 60), (60, 25)),
        ((48, 30), (4, 12)),
    ],
    ids=["rise", "late and sharp", "enough to test ages", "fourfold", "fall", "two days old"],
)
def test_after_a_drift_the_plan_is_for_the_present(write, earlier, later):
    seconds = np.concatenate([spread(hours * HOUR, count) for hours, count in (earlier, later)])
    plan = checkpace.plan(write(chain(seconds)), gpus=256, save=90, restore=300)
    known = checkpace.plan(mtbf=later[0] * HOUR, save=90, restore=300, downtime=300)
    assert "drift" in codes(plan)
    assert plan.mtbf.mtbf_s == approx(later[0] * HOUR, rel=0.2)
    assert (plan.model, plan.fit.mtbf) == ("exact", plan.mtbf)
    assert plan.interval_s <= known.interval_s
    assert plan.expected.total_loss == approx(known.expected.total_loss, rel=0.15)


def test_a_drift_shows_in_causes_that_are_each_too_few_to_test(write):
    seconds = np.r_[spread(72 * HOUR, 12), spread(8 * HOUR, 36)] + 600
    states = ["NODE_FAIL", "PREEMPTED", "FAILED"] * 16
    plan = checkpace.plan(write(chain(seconds, states)), gpus=256, save=90, restore=300)
    assert "drift" in codes(plan)
    assert (plan.model, plan.mtbf.mtbf_s) == ("exact", approx(8 * HOUR, rel=0.1))


def test_a_steady_cause_keeps_its_whole_history_when_another_drifts(write):
    faults = chain(np.r_[spread(72 * HOUR, 12), spread(8 * HOUR, 36)])
    crashes = chain([144 * HOUR] * 8, "FAILED", JobID=2)
    fit = checkpace.fit(write(pl.concat([faults, crashes])), gpus=256)
    assert fit.causes["hardware"].calendar.drift.ratio > 2
    assert fit.causes["crash"].calendar is None


def test_the_latest_of_two_changes_counts(write):
    seconds = np.concatenate([spread(hours * HOUR, 60) for hours in (100, 20, 4)])
    fit = checkpace.fit(write(chain(seconds)), gpus=256)
    assert fit.mtbf.mtbf_s == approx(4 * HOUR, rel=0.2)


def test_a_fleet_drifts_too(write):
    random = np.random.default_rng(0)
    days = np.r_[random.uniform(0, 200, 100), random.uniform(200, 240, 160)]
    faults = pl.DataFrame({"node": random.integers(400, size=260), "time": EPOCH + days * DAY})
    plan = checkpace.plan(write(faults), fleet=400, nodes=100, save=60)
    assert plan.mtbf.mtbf_s == approx(DAY, rel=0.1)
    assert plan.expected.replayed_loss == approx(plan.expected.total_loss, rel=0.2)


def test_bursts_of_preemptions_widen_the_jobs_interval(write):
    random = np.random.default_rng(0)
    batch_is_bad = np.repeat(random.random(60) < 0.4, 10)
    seconds = np.where(batch_is_bad, random.exponential(HOUR, 600), 24 * HOUR)
    starts = EPOCH + np.repeat(np.arange(60) * 2 * DAY, 10) + random.integers(900, size=600)
    table = lives(seconds, 24 * HOUR).with_columns(start=starts)
    fit = checkpace.fit(write(table), nodes=1)
    one_by_one = fit.causes["preemption"].per_node
    assert "bursts" in codes(fit)
    assert fit.mtbf.low_s < 0.9 * one_by_one.low_s < 1.1 * one_by_one.high_s < fit.mtbf.high_s


def crashes(mean_s, gpus, count=25):
    return lives(spread(mean_s, count) + 600, state="failed").drop("start").with_columns(gpus=gpus)


def test_beyond_the_log_the_rate_grows_with_size(write):
    path = write(pl.concat([crashes(5 * DAY, 1), crashes(5 * DAY, 8)]))
    near, far = (checkpace.plan(path, gpus=gpus, save=60) for gpus in (8, 1024))
    assert near.fit.causes["crash"].size_exponent == 0
    assert far.mtbf.mtbf_s == approx(5 * DAY / 128, rel=1e-3)
    assert far.interval_s < near.interval_s / 4


def test_beyond_the_log_the_hazard_at_each_age_grows_too(write):
    seconds = DAY * np.random.default_rng(0).weibull(0.6, 400)
    path = write(lives(seconds).with_columns(nodes=pl.Series([1, 8] * 200)))
    near, far = (checkpace.fit(path, nodes=n).causes["preemption"].age for n in (8, 80))
    assert far.piecewise[0].hazard_per_s == approx(10 * near.piecewise[0].hazard_per_s)


@pytest.mark.parametrize("gpus", [1, 8, 16384])
@pytest.mark.parametrize("count", [1, 2, 25])
def test_leaving_a_cause_out_never_shortens_the_mean_time(write, gpus, count):
    path = write(pl.concat([crashes(5 * DAY, 1, count), crashes(5 * DAY, 8, 1)]))
    every = checkpace.plan(path, gpus=gpus, save=60)
    some = checkpace.plan(path, gpus=gpus, save=60, causes="hardware,preemption")
    assert some.mtbf.low_s >= every.mtbf.mtbf_s
    assert every.fit.mtbf_without_crashes.low_s >= every.mtbf.mtbf_s
    assert every.sensitivity.scenarios[-1].mtbf_s >= every.mtbf.mtbf_s


@pytest.mark.parametrize("column", ["gpus", "num_gpus"])
def test_by_a_size_column_each_row_has_its_own_size(write, column):
    table = pl.concat([crashes(10 * DAY, 1), crashes(5 * DAY, 64)]).rename({"gpus": "num_gpus"})
    plan = checkpace.plan(path := write(table), gpus=64, save=90, by=column)
    expected = [(1, approx(10 * DAY, rel=1e-3)), (64, approx(5 * DAY, rel=1e-3))]
    assert [(row.gpus, row.mtbf.mtbf_s) for row in plan.segments] == expected
    one = plan.segments[0]
    assert one.bill.gpu_hours_lost_per_day == approx(24 * one.expected.total_loss)
    rows = checkpace.fit(path, by=column).segments
    assert [(row.gpus, row.mtbf.mtbf_s) for row in rows] == expected


def test_a_size_that_fails_unlike_its_neighbours_gets_its_own_rate(write):
    sizes = ((1, 10 * DAY), (16, DAY / 2), (256, 10 * DAY))
    path = write(pl.concat([crashes(mean_s, gpus, 40) for gpus, mean_s in sizes]))
    plan = checkpace.plan(path, gpus=16, save=60, model="exact")
    assert plan.fit.mtbf.mtbf_s > 5 * DAY
    assert plan.mtbf.mtbf_s == approx(DAY / 2, rel=0.4)
    assert "like_sized_differ" in codes(plan)
