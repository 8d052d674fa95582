"""A replay, against an event-by-event simulation and sums done by hand."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import checkpace
from benchmarks import backtest
from benchmarks.synthetic import HOUR
from checkpace import InputError
from checkpace._core.documents.plan_inputs import Costs, Limits
from checkpace._planning.constraints import Constraints
from checkpace._planning.replay import replay_attempts
from tests.support.logs import codes, lives
from tests.support.simulation import losses, simulate


def replayed(lengths, schedule, **costs):
    constraints = Constraints(Limits(), Costs(**{f"{k}_s": v for k, v in costs.items()}))
    return replay_attempts(
        np.array(lengths, float), np.ones(len(lengths), bool), [tuple(schedule)], constraints
    )[0]


@given(
    st.lists(st.integers(1, 5000), min_size=1, max_size=30),
    st.lists(st.integers(20, 900), min_size=1, max_size=4),
    st.integers(1, 100),
    st.integers(0, 20),
    st.integers(0, 300),
)
def test_a_replay_is_the_simulation(lengths, schedule, save, lag, restore):
    costs = {"save": save, "lag": lag, "restore": restore, "downtime": 50}
    expected = simulate(lengths, schedule, **costs)
    assert losses(replayed(lengths, schedule, **costs)) == approx(expected, abs=1e-9)


def test_a_long_log_is_the_simulation_too():
    lengths = np.ceil(np.random.default_rng(0).exponential(1000, 70_000))
    costs = {"save": 30, "lag": 20, "restore": 60}
    assert losses(replayed(lengths, [600], **costs)) == approx(simulate(lengths, [600], **costs))


def test_a_censored_attempt_loses_no_work(write):
    path = write("state,duration,nodes\npreempted,1000,1\ncompleted,1000,1\nfailed,50,1\n")
    replay = checkpace.replay(path, save=10, restore=100, candidates=[390])
    assert replay.interruptions == 1
    assert np.array(losses(replay.candidates[0])) * 2050 == approx((40, 100, 250))


def test_the_spread_covers_the_true_loss():
    true = checkpace.plan(mtbf="8h", save=60, candidates="30m").expected.total_loss
    logs = np.random.default_rng(0).exponential(8 * HOUR, (200, 300))
    found = [replayed(log, [1800], save=60) for log in logs]
    assert (
        0.9
        <= np.mean([result.total_loss_low < true < result.total_loss_high for result in found])
        < 1
    )


def test_a_saved_plan_brings_its_costs_and_schedule(write, tmp_path):
    table = lives(backtest.SHAPES["bathtub with a cap"](np.random.default_rng(0), 800))
    path = write(table.rename({"state": "why"}))
    plan = checkpace.plan(path, nodes=1, save="2m", restore="1m", column="state=why")
    plan.save(tmp_path / "plan.json")
    replay = checkpace.replay(path, plan=tmp_path / "plan.json")
    assert replay.candidates[-1].schedule_s == plan.schedule_s
    expected = simulate(table["duration"], plan.schedule_s, save=120, restore=60)
    assert losses(replay.candidates[-1]) == approx(expected)
    assert checkpace.replay(path, plan=tmp_path / "plan.json", save="9s").inputs.save_s == 9


def test_only_attempts_like_the_job_are_replayed(write):
    path = write("state,duration,gpus\nNF,1000,1\nNF,1000,64\nNF,1000,128\n")
    replay = checkpace.replay(path, gpus=64, save=10)
    assert (replay.attempts, {"similar_sizes_only", "few_events"} <= codes(replay)) == (2, True)
    assert "mixed_sizes" in codes(checkpace.replay(path, save=10))
    with pytest.raises(InputError, match="cannot extrapolate"):
        checkpace.replay(path, gpus=4096, save=10)


def test_a_job_on_the_whole_fleet_lives_from_fault_to_fault(write):
    path = write("node,time\na,2026-01-01T01:00\nb,2026-01-01T03:30\n")
    period = {"since": "2026-01-01", "until": "2026-01-01T04:00"}
    replay = checkpace.replay(path, fleet=9, save=600, candidates="50m", **period)
    assert np.array(losses(replay.candidates[0])) * 240 == approx((30, 30, 0))
