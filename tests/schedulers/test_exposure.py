"""Time that could never have shown a failure is not exposure."""

import numpy as np
import polars as pl
import pytest
from pytest import approx

import checkpace
from benchmarks.synthetic import DAY, EPOCH, HOUR, Cluster
from tests.support.logs import chain, codes, message, read, spread


def mean_time(*paths, **options):
    return checkpace.fit(*paths, gpus=256, **options).mtbf.mtbf_s


@pytest.mark.parametrize("days", [12, 60, 300])
def test_records_that_were_never_closed_are_left_out(write, days):
    closed = chain(spread(10 * HOUR, 50))
    now = closed["Start"].max()
    stale = [chain([days * DAY], "RUNNING", start=now - days * DAY, JobID=n) for n in (7, 8)]
    live = chain([20 * HOUR], "RUNNING", start=now, JobID=9)
    path = write(pl.concat([closed, *stale, live]))
    assert mean_time(path) == approx(520 * HOUR / 50, rel=1e-3)
    assert read(path).rows.left_out == {"was never closed": 2}
    assert mean_time(path, treat="RUNNING=censored") > 20 * HOUR


def test_a_short_log_has_runaways_too(write):
    closed = chain(spread(10 * HOUR, 8))
    stale = chain([120 * DAY], "RUNNING", start=closed["Start"].max() - 120 * DAY, JobID=7)
    assert mean_time(write(pl.concat([closed, stale]))) == approx(10 * HOUR, rel=1e-3)


def test_the_launch_that_finally_worked_is_no_runaway(write):
    log = chain([HOUR] * 12 + [12 * DAY], ["NODE_FAIL"] * 12 + ["RUNNING"])
    assert mean_time(write(log)) == approx(25 * HOUR)


def test_a_long_job_among_long_jobs_is_no_runaway(write):
    rows = [chain(spread(60 * DAY, 12)), chain([200 * DAY], "RUNNING", JobID=2)]
    assert "runaway_jobs" not in codes(read(write(pl.concat(rows))))


def test_a_running_row_with_no_duration_can_be_vouched_for(write):
    path = write("state,start,end,gpus\nNF,2026-01-01,2026-01-02,1\nRUNNING,2024-01-01,,1\n")
    assert (len(read(path).attempts), len(read(path, treat="RUNNING=censored").attempts)) == (1, 2)


def export(from_day, until_day, mtbf_s=10 * DAY, jobs=200):
    """What sacct -S lists of jobs that have run, and been requeued, since day 0."""
    opens, closes = EPOCH + from_day * DAY, EPOCH + until_day * DAY
    random = np.random.default_rng(1)
    rows = [chain(random.exponential(mtbf_s, 60), JobID=job) for job in range(jobs)]
    end = pl.col("Start") + pl.col("ElapsedRaw")
    return (
        pl.concat(rows)
        .filter(end >= opens, pl.col("Start") < closes)
        .with_columns(
            State=pl.when(end > closes).then(pl.lit("RUNNING")).otherwise("State"),
            ElapsedRaw=pl.min_horizontal(end, closes) - pl.col("Start"),
        )
    )


def rate_within(table, days, jobs=200):
    return jobs * days * DAY / (table["State"] == "NODE_FAIL").sum()


def test_a_text_export_counts_from_its_window(write):
    table = export(100, 107)
    fit = checkpace.fit(path := write(table), gpus=256)
    assert fit.mtbf.mtbf_s == approx(rate_within(table, 7), rel=0.02)
    since = message(fit, "export_window").split("--since ")[1]
    hardware = checkpace.fit(path, since=since).causes["hardware"].per_gpu
    assert hardware.exposure_s == approx(256 * table["ElapsedRaw"].sum())


def test_the_time_between_two_exports_does_not_count(write):
    first, second = export(100, 107), export(160, 167)
    expected = rate_within(pl.concat([first, second]), 14)
    assert mean_time(write(second), write(first)) == approx(expected, rel=0.02)


def test_exports_that_follow_each_other_lose_no_time(write):
    paths = [write(export(day, day + 2)) for day in (100, 102, 104, 106)]
    assert mean_time(*paths) == approx(rate_within(export(100, 108), 8), rel=0.02)


def test_a_log_that_simply_begins_is_not_cut(write):
    wave = pl.concat([chain([4 * HOUR] * 3, "TIMEOUT", JobID=job) for job in range(30)])
    for table in (export(0, 7), wave, Cluster(300).sacct(seed=0)):
        assert "export_window" not in codes(read(write(table)))
