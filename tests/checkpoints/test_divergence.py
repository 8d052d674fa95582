"""What is a divergence and what is not, against PyTorch's own view of each value."""

import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from checkpace import DivergedError, Run, Store, checkpoints
from checkpace._checkpoints.divergence import Level, level
from checkpace._store.watching import scan_live
from tests.support.processes import call
from tests.support.training import new_state, train
from tests.support.writers import Model, statuses

DTYPES = ["float16", "bfloat16", "float32", "float64", "float8_e5m2", "float8_e4m3fn"]


def by_pytorch(values):
    values = values.double()
    if values.isnan().any():
        return Level.NAN
    if values.isposinf().any():
        return Level.INFINITY
    return Level.MINUS_INFINITY if values.isneginf().any() else Level.FINITE


@pytest.mark.parametrize("name", DTYPES)
@given(st.lists(st.sampled_from([0, 0x7B, 0x7C, 0x7F, 0x80, 0xF0, 0xFC, 0xFF]), min_size=8))
def test_any_bits_are_judged_as_pytorch_judges_them(name, octets):
    data = bytearray(octets[: len(octets) // 8 * 8])
    values = torch.frombuffer(data, dtype=getattr(torch, name))
    assert level(memoryview(data), name) == by_pytorch(values)
    live = scan_live({"weight": torch.nn.Parameter(values)})
    assert live.get("weight", Level.FINITE) == by_pytorch(values)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_one_value_at_the_end_of_a_large_tensor_is_found(tmp_path, dtype, value):
    weight = torch.nn.Parameter(torch.full((3_000_001,), torch.finfo(dtype).max, dtype=dtype))
    with Store(tmp_path) as store:
        store.restore(state := {"weight": weight})
        store.save(1, state).wait()
        weight.data[-1] = value
        with pytest.raises(DivergedError, match="last good checkpoint is step 1"):
            store.save(2, state).wait()


class Holder:
    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return {"inner": self.model.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["inner"])


@pytest.mark.parametrize(
    "shape",
    [
        lambda model: {"all": Holder(model)},
        lambda model: {"model": model.state_dict()},
        lambda model: {"models": [torch.compile(model)]},
        lambda model: {"optimizer": torch.optim.SGD(model.parameters(), 0.1), "w": model.weight},
    ],
)
def test_weights_are_watched_however_the_state_holds_them(tmp_path, shape):
    def loop():
        with Run(tmp_path, shape(model), every="1 steps") as run:
            for step in run.steps(9):
                if step == 3:
                    model.weight.data[0] = torch.nan

    model = torch.nn.Linear(2, 2)
    with pytest.raises(DivergedError, match="step 2"):
        loop()


def test_skipped_steps_masks_and_metrics_are_no_divergence(tmp_path):
    state = new_state() | {"scaler": torch.amp.GradScaler("cpu"), "best": torch.tensor(torch.inf)}
    model, optimizer, scaler = state["model"], state["optimizer"], state["scaler"]
    model.register_buffer("mask", torch.zeros(3))
    model.unused = torch.nn.Parameter(torch.full((2,), torch.nan))
    state["losses"] = torch.zeros(6)
    with Run(tmp_path, state, every="1 steps") as run:
        for step in run.steps(6):
            loss = model(torch.randint(31, (8,))).sum() * (torch.nan if step in (1, 4) else 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            # The gradients are still NaN when the step is saved.
            state["losses"][step - 1], model.mask[0] = loss.detach(), -torch.inf
            run.record(loss=loss)
            if step in (2, 5):
                optimizer.zero_grad()
    assert scaler.get_scale() < 2**16
    assert set(statuses(tmp_path).values()) == {"complete"}


def test_a_loss_that_turns_nan_is_looked_into_before_the_interval_is_over(tmp_path, monkeypatch):
    def loop():
        with Run(tmp_path, {"model": model}, every="1h") as run:
            for step in run.steps(2000):
                if step == 3:
                    model.weight.data[0] = torch.nan
                run.record(loss=model.weight.sum())
                time.sleep(0.01)

    monkeypatch.setattr("checkpace._pacing.progress.HEARTBEAT_S", 0.05)
    model = torch.nn.Linear(2, 2)
    with pytest.raises(DivergedError):
        loop()
    assert max(statuses(tmp_path)) < 1000


def test_an_export_passes_over_a_diverged_checkpoint(tmp_path):
    with Store(tmp_path / "run") as store:
        store.save(1, state := train(new_state(), 1)).wait()
        state["model"].embed.weight.data[0] = torch.nan
        assert isinstance(store.save(2, state).exception(), DivergedError)
    assert checkpoints(tmp_path / "run", export=tmp_path / "model").exported.step == 1


def diverge_in_one_shard(folder):
    from torch.distributed.fsdp import fully_shard

    def loop():
        with Run(folder, {"model": model}, every="2 steps") as run:
            for step in run.steps(500):
                if step == 3 and torch.distributed.get_rank() == 1:
                    model.weight.to_local().data[0] = torch.nan

    model = fully_shard(torch.nn.Linear(4, 4))
    with pytest.raises(DivergedError, match=r"NaN in model\.weight.*step 2"):
        loop()


@pytest.mark.slow
def test_one_ranks_shard_stops_every_rank(tmp_path):
    call(diverge_in_one_shard, tmp_path, ranks=2)
    assert statuses(tmp_path)[2] == "complete"


def test_nan_in_batch_norms_statistics_is_a_divergence(tmp_path):
    with Store(tmp_path) as store:
        store.restore(state := {"model": torch.nn.BatchNorm1d(2)})
        state["model"](torch.tensor([[1, torch.inf], [2, 3]]))
        with pytest.raises(DivergedError, match=r"NaN in model\.running_var"):
            store.save(1, state).wait()


def test_a_metric_beside_a_state_dict_is_no_weight(tmp_path):
    state = {"model": torch.nn.Linear(2, 2).state_dict(), "by_class": torch.zeros(3)}
    with Store(tmp_path) as store:
        store.restore(state)
        state["by_class"][0] = torch.nan
        assert store.save(1, state).wait().step == 1


def test_a_frozen_mask_that_is_unfrozen_with_the_rest_is_still_a_mask(tmp_path):
    for steps in (2, 4):
        model = Model().requires_grad_(False)
        with Run(tmp_path, {"model": model}, every="1 steps") as run:
            for step in run.steps(steps):
                model.requires_grad_(step > 2)
    assert set(statuses(tmp_path).values()) == {"complete"}
