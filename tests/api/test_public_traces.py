"""Real logs, against values that were computed without checkpace."""

import numpy as np
import polars as pl
import pytest
from pytest import approx

import checkpace
from benchmarks import backtest, job_logs
from benchmarks.synthetic import DAY, HOUR
from checkpace import InputError
from tests.support.logs import attempts, codes, message


def ends(mtbf, unit_s):
    return np.array([mtbf.mtbf_s, mtbf.low_s, mtbf.high_s]) / unit_s


@pytest.mark.parametrize(
    ("name", "gpu_seconds"),
    [
        ("parsable2.txt", 1306),
        ("parsable2-with-steps.txt", 1290),
        ("parsable-with-steps.txt", 1290),
        ("22.05.json", 1314),
        ("fixed-width.txt", None),
    ],
)
def test_slurm_exports(data, name, gpu_seconds):
    fit = checkpace.fit(data / "slurm" / name)
    hardware = fit.causes["hardware"]
    assert (fit.attempts, hardware.incidents) == (26, 1)
    assert [cause.events for cause in fit.causes.values()] == [2, 2, 0]
    assert (hardware.per_gpu and hardware.per_gpu.exposure_s) == gpu_seconds


def test_other_slurm_files(data):
    folder = data / "slurm"
    fit = checkpace.fit(folder / "parsable2-no-duplicates.txt")
    assert (fit.attempts, fit.events) == (21, 2)
    assert "--duplicates" in message(fit, "no_duplicates")
    assert len(attempts(folder / "parsable2.txt", folder / "22.05.json")) == 26
    both = folder / "21.08.json", folder / "23.11.json"
    # The second is a real runaway, which had been RUNNING for over three years.
    assert (len(attempts(*both)), len(attempts(*both, treat="RUNNING=censored"))) == (1, 2)
    assert checkpace.fit(folder / "node-events.txt", fleet=1).events == 1
    with pytest.raises(InputError, match="no column for a duration"):
        checkpace.fit(folder / "default-columns.txt")


def test_helios(data):
    path = data / "jobs/helios-venus.csv"
    fit = checkpace.fit(path, gpus=64)
    hardware, crash = fit.causes["hardware"], fit.causes["crash"]
    assert fit.attempts == 1867
    assert ends(hardware.per_gpu, DAY) == approx((4929.9, 884.8, 194_721), rel=1e-4)
    assert (crash.events, crash.size_exponent) == (18, 0)
    assert crash.per_gpu.mtbf_s / DAY == approx(266.4, abs=0.05)
    assert message(fit, "crashes_concentrated").startswith("14 of 18")
    assert ends(fit.mtbf, HOUR) == approx((145, 82, 242), abs=1)
    # Beyond the log's largest job, of 144 GPUs, the rate grows in proportion.
    largest, far = (ends(checkpace.fit(path, gpus=n).mtbf, HOUR) for n in (144, 1024))
    assert far == approx((largest[0] * 144 / 1024, 9, 333), abs=1)
    every = checkpace.fit(path, burn_in=0).causes["crash"].per_gpu
    assert (every.events, every.mtbf_s / DAY) == (491, approx(10.04, abs=0.005))


def test_nrel(data):
    fit = checkpace.fit(data / "jobs/nrel-eagle.csv")
    rate = fit.causes["hardware"].per_node
    assert (fit.attempts, fit.events, rate.mtbf_s) == (1000, 0, None)
    assert (rate.exposure_s / DAY, rate.low_s / DAY) == approx((964.9, 261.6), abs=0.05)


def test_gcp(data):
    path = data / "jobs/gcp-preemptible.csv"
    cause = checkpace.fit(path, nodes=1).causes["preemption"]
    assert cause.events == 717
    # Four pairs share their second, which widens the ends by a hundredth of an hour.
    assert ends(cause.per_node, HOUR) == approx((16.905, 15.71, 18.21), abs=0.015)
    assert cause.age.weibull.shape == approx(0.809, abs=0.001)
    assert cause.age.weibull.scale_s / HOUR == approx(16.97, abs=0.01)
    curve = cause.age.kaplan_meier
    at = [[p.survival for p in curve if p.age_s <= hours * HOUR][-1] for hours in (1, 12, 23)]
    assert at == approx((0.8507, 0.6825, 0.6178), abs=5e-5)

    # The job's interval allows for the bursts, which the rate for one machine does not.
    assert ends(cause.mtbf, HOUR) == approx((16.905, 14.05, 20.55), abs=0.3)

    filtered = checkpace.fit(path, where="state=preempted")
    assert filtered.causes["preemption"].per_node.mtbf_s / HOUR == approx(13.75, abs=0.005)
    assert "filtered_by_state" in codes(filtered)


def test_infinitehbd(data):
    path = data / "faults/infinitehbd.csv"
    period = {"fleet": 400, "gpus_per_node": 8, "since": "2024-03-30", "until": "2025-03-14"}
    fit = checkpace.fit(path, **period)
    rate = fit.causes["hardware"].per_node
    assert (rate.events, rate.exposure_s / DAY) == (584, approx(400 * 349 - 3231, abs=1))
    assert rate.mtbf_s / DAY == approx(233.5, abs=0.05)
    assert "bursts" in codes(fit)
    some = checkpace.fit(path, where="level=Hardware Failure", **period).causes["hardware"].per_gpu
    assert (some.events, some.mtbf_s / DAY) == (298, approx(3661, abs=0.5))


def test_backtests(data, tmp_path):
    gcp = pl.read_csv(data / "jobs/gcp-preemptible.csv").sort("start", maintain_order=True)
    assert max(backtest.ratios(gcp, tmp_path)) <= 0.85
    assert max(backtest.ratios(backtest.infinitehbd(), tmp_path)) <= 1.08


def test_philly(data, tmp_path):
    jobs = job_logs.philly().filter(gpus=16)
    options = {"gpus": 16, "where": "gpus=16", "save": 60, "restore": 180, "current": "1h"}
    plan = checkpace.plan(data / "jobs/philly.csv", **options)
    hourly, scheduled, fixed = (
        job_logs.replayed_loss(jobs, choice, 60)
        for choice in ([HOUR], plan.schedule_s, [plan.interval_s])
    )
    assert hourly == approx(1 - 0.959, abs=0.001)
    assert scheduled < fixed <= hourly
    assert plan.expected.total_loss >= scheduled - 0.005
    unseen = job_logs.excesses(job_logs.philly(), tmp_path, saves_s=[60]).values()
    assert np.mean([case.ours for case in unseen]) <= 0.4
    assert max(case.ours for case in unseen) <= 2


def test_pod_lists(data):
    folder = data / "kubernetes"
    assert attempts(folder / "oomkill-pod.json")[0][0] == "crash"
    assert "restarts_missing" in codes(checkpace.fit(folder / "pod-crashloop-backoff.json"))
    with pytest.raises(InputError, match="never ran: 1"):
        checkpace.fit(folder / "pending-pod-resources.json")
