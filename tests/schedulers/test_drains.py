"""A drain counts by its reason."""

import pytest
from pytest import approx

import checkpace
from benchmarks.synthetic import HOUR
from tests.support.logs import codes

OPTIONS = {"fleet": 400, "nodes": 128, "since": "2026-01-01", "until": "2026-01-25"}


def events(write, *rows):
    lines = []
    for n, (state, reason) in enumerate(rows):
        hour = f"2026-01-{n % 24 + 1:02}T{n // 24:02}"
        lines.append(f"n{n}|{hour}:00:00|{hour}:30:00|{state}|{reason}\n")
    return write("NodeName|TimeStart|TimeEnd|State|Reason\n" + "".join(lines))


@pytest.mark.parametrize(
    "reason",
    [
        "NHC: GPU Xid 79, fallen off the bus",
        "XID79",
        "uncorrectable ECC error on GPU 3",
        "gres/gpu count reported lower than configured (7 < 8)",
        "Low RealMemory",
        "NHC: check_hw_ib: No IB port is ACTIVE",
        "NVLink errors",
        "ib0 link down",
        "bad DIMM",
        "gpu_missing",
        "DCGM diag",
        "nvidia-smi hangs",
        "GPU3 too hot",
        "faulty cable",
        "Xid 48, scheduled for maintenance",
    ],
)
def test_a_drain_for_a_hardware_fault_counts(write, reason):
    path = events(write, *[("DOWN*", "Not responding")] * 5, *[("IDLE+DRAIN", reason)] * 45)
    fit = checkpace.fit(path, **OPTIONS)
    # 50 faults in 9,600 node-days, on 128 nodes.
    assert (fit.events, fit.mtbf.mtbf_s) == (50, approx(36 * HOUR, rel=1e-3))
    assert "drains_counted" in codes(fit)
    assert checkpace.fit(path, treat="DRAIN=censored", **OPTIONS).events == 5


@pytest.mark.parametrize(
    "reason", ["GPU driver upgrade", "planned maintenance", "Reboot ASAP", "BMC firmware update"]
)
def test_a_drain_for_planned_work_does_not(write, reason):
    fit = checkpace.fit(events(write, ("DOWN", "x"), *[("DRAIN", reason)] * 9), **OPTIONS)
    assert (fit.events, fit.readings) == (1, ())


@pytest.mark.parametrize("reason", ["ticket 4711", "Kill task failed", ""])
def test_an_unexplained_drain_is_read_both_ways(write, reason):
    path = events(write, *[("DOWN", "x")] * 5, *[("DRNG", reason)] * 45)
    plan = checkpace.plan(path, save=90, **OPTIONS)
    assert [(r.events, r.flags) for r in plan.readings] == [
        (50, "--treat DRAIN=hardware"),
        (5, "--treat DRAIN=censored"),
    ]
    assert plan.mtbf.mtbf_s == approx(36 * HOUR, rel=1e-3)
    for settled in ("DRAIN=hardware", "DRAIN=censored"):
        assert not checkpace.fit(path, treat=settled, **OPTIONS).readings


def test_a_drain_and_the_failure_that_follows_are_one_fault(write):
    path = write("""
        NodeName|TimeStart|TimeEnd|State|Reason
        a|2026-01-02T00:00:00|2026-01-02T01:00:00|DRAIN|Xid 79
        a|2026-01-02T01:00:00|2026-01-02T02:00:00|DOWN+DRAIN|Xid 79
        b|2026-01-03T00:00:00|2026-01-03T01:00:00|DRAIN|ticket
        b|2026-01-03T01:00:00|2026-01-03T02:00:00|DOWN|ticket
    """)
    fit = checkpace.fit(path, **OPTIONS)
    assert (fit.events, fit.readings) == (2, ())
