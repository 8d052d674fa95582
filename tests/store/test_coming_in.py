"""A Run goes on from a torch.save file or a DCP folder as the script that wrote it would have."""

import argparse
import collections
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import checkpace
from checkpace import InputError
from tests.support.processes import call

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def new_state(seed, wrap=lambda model: model, lr=0.1):
    torch.manual_seed(seed)
    model = wrap(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 2)))
    matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    optimizer = torch.optim.AdamW(
        [{"params": matrices}, {"params": vectors, "weight_decay": 0}], lr
    )
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def take_step(state, step):
    batch = torch.randn(3, 4, generator=torch.Generator().manual_seed(step))
    loss = state["model"](batch).square().mean()
    loss.backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["scheduler"].step()
    return step, loss.item()


def after_three_steps(**options):
    state = new_state(0, **options)
    for step in (1, 2, 3):
        take_step(state, step)
    return state


def go_on(folder, source, given=("model", "optimizer", "scheduler"), state=None, **options):
    state = state or new_state(1)
    parts = {name: state[name] for name in given}
    with checkpace.Run(folder / "run", parts, mtbf="8h", start_from=source, **options) as run:
        return [take_step(state, step) for step in run.steps(6)]


def expected(**options):
    state = after_three_steps(**options)
    return [take_step(state, step) for step in (4, 5, 6)]


def dicts():
    return [part.state_dict() for part in after_three_steps().values()]


def prefixed(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


LAYOUTS = {
    "tutorial": lambda m, o, s: {
        "epoch": 1,
        "model_state_dict": m,
        "optimizer_state_dict": o,
        "scheduler_state_dict": s,
    },
    "counting from 0": lambda m, o, s: {
        "model": prefixed("_orig_mod.", m),
        "optimizer": o,
        "sched": s,
        "iter_num": 2,
        "config": {"steps": 600},
    },
    "with an average and objects": lambda m, o, s: {
        "state_dict": prefixed("module.", m),
        "state_dict_ema": new_state(5)["model"].state_dict(),
        "opt": o,
        "lr_scheduler": s,
        "step": np.int64(3),
        "args": argparse.Namespace(out=Path("out")),
        "rng": np.random.RandomState(0).get_state(),
        "log": collections.defaultdict(list, loss=[np.float32(1)]),
    },
    "lightning": lambda m, o, s: {
        "global_step": 3,
        "state_dict": prefixed("net.", m),
        "optimizer_states": [o],
        "lr_schedulers": [s],
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_file_starts_a_run_at_its_step(tmp_path, layout):
    torch.save(LAYOUTS[layout](*dicts()), tmp_path / "last.pt")
    assert go_on(tmp_path, tmp_path / "last.pt") == expected()


@pytest.fixture
def file(tmp_path):
    torch.save(LAYOUTS["tutorial"](*dicts()), tmp_path / "last.pt")
    return tmp_path / "last.pt"


def test_it_is_used_only_until_the_run_has_a_checkpoint(tmp_path, file):
    go_on(tmp_path, file)
    file.unlink()
    assert go_on(tmp_path, file) == []


def test_a_scheduler_outside_the_state_is_loaded_too(tmp_path, file):
    assert go_on(tmp_path, file, given=("model", "optimizer")) == expected()


def test_the_script_can_overrule_the_files_rate(tmp_path, file):
    state = new_state(1, lr=0.2)
    go_on(tmp_path, file, state=state, settings_from="script")
    assert state["scheduler"].get_last_lr()[0] == pytest.approx(0.1 * (1 + np.cos(0.6 * np.pi)))


def start(folder, source, state, **options):
    with checkpace.Run(folder / "run", state, mtbf="8h", start_from=source, **options) as run:
        return run.step


@pytest.mark.parametrize(
    ("name", "options", "step"),
    [("step_000120.pt", {}, 120), ("checkpoint-7.bin", {}, 7), ("best.pt", {"start_step": 9}, 9)],
)
def test_the_step_of_bare_weights(tmp_path, name, options, step):
    weights, model = dicts()[0], new_state(1)["model"]
    torch.save(weights, tmp_path / name)
    assert start(tmp_path, tmp_path / name, {"model": model}, **options) == step
    assert torch.equal(model[0].weight, weights["0.weight"])


@pytest.mark.parametrize(
    ("contents", "problem"),
    [
        (
            lambda m, o, s: {"model": m, "epoch": 2},
            "does not say what its step is. Pass start_step",
        ),
        (lambda m, o, s: {"step": 1, "iteration": 9}, "as 1 in step and 9 in iteration"),
        (lambda m, o, s: {"a": m, "b": m, "opt": o}, "several entries that fit model: a and b"),
        (lambda m, o, s: {"model": m, "step": 3}, r"Nothing fits optimizer.*'optimizer': None"),
        (lambda m, o, s: {"model": nn.Linear(1, 1), "opt": o}, "Nothing fits model"),
        (
            lambda m, o, s: {"model": {"0.weight": m["0.weight"]}, "opt": o},
            "The closest lacks 0.bias",
        ),
        (
            lambda m, o, s: {"model": m | {"3.weight": torch.ones(1)}, "opt": o, "sched": s},
            "also has 3.weight",
        ),
        (
            lambda m, o, s: {
                "step": 3,
                "model": m,
                "opt": torch.optim.SGD(new_state(0)["model"].parameters()).state_dict(),
                "sched": s,
            },
            "not saved by a AdamW",
        ),
    ],
)
def test_what_is_unclear_is_refused_with_the_remedy(tmp_path, contents, problem):
    torch.save(contents(*dicts()), tmp_path / "epoch_2.pt")
    with pytest.raises(InputError, match=problem):
        go_on(tmp_path, tmp_path / "epoch_2.pt")


def test_start_keys_settles_it(tmp_path):
    weights, optimizer, _ = dicts()
    other, state = new_state(5)["model"].state_dict(), new_state(1)
    torch.save({"a": other, "b": weights, "opt": optimizer}, tmp_path / "last.pt")
    keys = {"model": "b", "scheduler": None}
    assert start(tmp_path, tmp_path / "last.pt", state, start_keys=keys) == 3
    assert torch.equal(state["model"][0].weight, weights["0.weight"])


def test_master_weights_follow_the_loaded_model(tmp_path, file):
    model = new_state(1)["model"]
    masters = [parameter.detach().clone() for parameter in model.parameters()]
    state = {"model": model, "optimizer": torch.optim.SGD(masters)}
    start(tmp_path, file, state, start_keys={"optimizer": None})
    assert torch.equal(masters[0], dicts()[0]["0.weight"])


class Touches:
    """Makes a file when an ordinary unpickler loads it."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_code_is_run_from_a_file_or_a_folder(tmp_path):
    mark = tmp_path / "mark"
    pickle.loads(pickle.dumps(Touches(mark))).close()
    mark.unlink()
    torch.save(LAYOUTS["tutorial"](*dicts()) | {"x": Touches(mark)}, tmp_path / "last.pt")
    assert go_on(tmp_path, tmp_path / "last.pt") == expected()
    state = after_three_steps()
    dcp.save({"model": state["model"], "step": 3, "x": Touches(mark)}, checkpoint_id=tmp_path / "a")
    assert start(tmp_path / "b", tmp_path / "a", {"model": state["model"]}) == 3
    (tmp_path / "a/.metadata").write_bytes(pickle.dumps(Touches(mark)))
    with pytest.raises(InputError, match="cannot be read as data"):
        start(tmp_path / "c", tmp_path / "a", {"model": state["model"]})
    assert not mark.exists()


def save_dcp(state, folder, **options):
    weights, optimizer = get_state_dict(
        state["model"], state["optimizer"], options=StateDictOptions(**options)
    )
    app = {"model": weights, "optim": optimizer, "scheduler": state["scheduler"].state_dict()}
    dcp.save({"app": app}, checkpoint_id=folder)


@pytest.mark.parametrize("form", ["by name", "flattened", "by position"])
def test_a_dcp_folder_starts_a_run(tmp_path, form):
    state = after_three_steps()
    if form == "by position":
        dcp.save(state, checkpoint_id=tmp_path / "step-3")
    else:
        save_dcp(state, tmp_path / "step-3", flatten_optimizer_state_dict=form == "flattened")
    assert go_on(tmp_path, tmp_path / "step-3") == expected()


def test_a_dcp_folder_that_lacks_a_file_is_refused(tmp_path):
    save_dcp(after_three_steps(), tmp_path / "step-3")
    next((tmp_path / "step-3").glob("*.distcp")).unlink()
    with pytest.raises(InputError, match=r"distcp is missing or damaged"):
        go_on(tmp_path, tmp_path / "step-3")


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def save_and_go_on(folder):
    save_dcp(after_three_steps(wrap=sharded), folder / "step-3")
    assert go_on(folder, folder / "step-3", state=new_state(1, sharded)) == expected(wrap=sharded)


@pytest.mark.slow
def test_a_sharded_folder_starts_a_run_on_any_number_of_ranks(tmp_path):
    call(save_and_go_on, tmp_path, ranks=2)
    assert np.allclose(go_on(tmp_path / "alone", tmp_path / "step-3"), expected())


def test_numpy_classes_that_another_library_has_allowed_do_no_harm(tmp_path):
    saved = {"model": torch.nn.Linear(1, 1).state_dict(), "step": np.int64(3), "seen": np.ones(2)}
    torch.save(saved, tmp_path / "last.pt")
    state = {"model": torch.nn.Linear(1, 1)}
    with torch.serialization.safe_globals([np.dtype, np.ndarray]):
        with checkpace.Run(
            tmp_path / "run", state, every="1h", start_from=tmp_path / "last.pt"
        ) as run:
            assert run.step == 3
        assert np.dtype in torch.serialization.get_safe_globals()
