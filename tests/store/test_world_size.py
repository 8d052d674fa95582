"""Checkpoints of four ranks, restored on two, on five and in one process, and exported.

Each case builds a rank's state. One that is `saved` holds the values that a restore must find.
"""

import json
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard

import checkpace
from checkpace import InputError, PerRank, RestoreError
from checkpace._store import replicas
from tests.store.helpers import Wrapper, lookalikes
from tests.support.processes import call
from tests.support.training import folder_of, frozen

pytestmark = pytest.mark.slow


def world():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def noise(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def layer(seed):
    torch.manual_seed(seed)
    return nn.Linear(4, 4)


def stepped(optimizer, saved, push=0):
    """Give each parameter moments that follow from its values, and leave those as they are."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = parameter.detach() + push
    if saved:
        optimizer.step()
    return optimizer


def adam(model, saved, push=0):
    return stepped(torch.optim.Adam(model.parameters(), lr=0), saved, push)


def holding(name, value):
    module = nn.Module()
    if isinstance(value, nn.Parameter):
        module.register_parameter(name, value)
    else:
        module.register_buffer(name, value)
    return module


def zero(model, saved):
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0)
    return stepped(optimizer, saved)


def layers(numbers, saved):
    return nn.ModuleDict({f"l{n}": layer(n if saved else 99) for n in numbers})


KEEP_ALIVE = []


def state_dict_of(module):
    KEEP_ALIVE.append(module)
    return module.state_dict()


def frozen_parameter(seed):
    return nn.Parameter(noise(seed, 4), requires_grad=False)


def optimizer_differs(seed, saved):
    return {"model": (model := layer(0)), "x": adam(model, saved, push=seed)}


# In each, the part "x" differs with the seed, though every shape is the same.
UNPLACEABLE = {
    "tensor parallel": lambda seed, saved: {"x": layer(seed % 2)},
    "only the last rank": lambda seed, saved: {"x": layer(seed // 3)},
    "frozen": lambda seed, saved: {"x": holding("gate", frozen_parameter(seed))},
    "quantized": lambda seed, saved: {"x": holding("weight", torch.full((4, 4), seed).char())},
    "optimizer": optimizer_differs,
    "optimizer's dict": lambda seed, saved: {"x": adam(layer(0), True, seed).state_dict()},
    "state_dict": lambda seed, saved: {"x": state_dict_of(holding("mean", frozen_parameter(seed)))},
    "copied": lambda seed, saved: {"x": OrderedDict(bias=noise(seed, 4)), "model": layer(0)},
    "parameter": lambda seed, saved: {"x": [nn.Parameter(noise(seed, 1))], "model": layer(0)},
    "matrix": lambda seed, saved: {"x": noise(seed, 4, 4), "model": layer(0)},
    "vector alone": lambda seed, saved: {"x": noise(seed, 4)},
    "array": lambda seed, saved: {"x": {"w": np.full((2, 2), seed / 2)}, "model": layer(0)},
    "holder": lambda seed, saved: {"x": Wrapper(net=layer(seed))},
    "marked": lambda seed, saved: {"x": PerRank(holding("gate", frozen_parameter(seed)))},
    "into None": lambda seed, saved: {"x": layer(seed) if saved else None},
    "none on rank 0": lambda seed, saved: {"x": layer(0) if saved and seed else None},
}


def on_mesh(seed, mesh, placements):
    return {"x": nn.Parameter(DTensor.from_local(noise(seed, 2, 3), mesh, placements))}


def dtensors(saved):
    """Those that only four ranks can save. On another number, a plain tensor stands in."""
    rank, size = world()
    if size != 4:
        whole = ["stages", "drifted", "equal sub-meshes", "saved apart"]
        return {name: {"x": nn.Parameter(torch.zeros(4, 3))} for name in whole}
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    own, shared = (rank, rank % 2) if saved else (99, 99)
    return {
        "stages": on_mesh(own, mesh["inner"], [Shard(0)]),
        "drifted": on_mesh(own if rank == 3 else shared, mesh, [Replicate(), Shard(0)]),
        "equal sub-meshes": on_mesh(shared, mesh["inner"], [Shard(0)]),
        "saved apart": on_mesh(shared, mesh["inner"], [Shard(0)]),
    }


def pipeline(saved, numbers=None):
    rank, size = world()
    model = layers(range(5)[rank::size] if numbers is None else numbers, saved)
    return {"model": model, "optimizer": adam(model, saved)}


def named_stages(saved):
    rank, size = world()
    return {f"stage{n}": layer(n if saved else 99) for n in range(4)[rank::size]}


def ordinary(seed, wrap=lambda model: model):
    """A data-parallel job, in which all but the weights differs between ranks."""
    model = nn.Sequential(layer(0), nn.BatchNorm1d(4))
    model[1].running_mean.fill_(seed)
    model.register_buffer("prototypes", noise(seed, 4, 4))
    model.register_buffer("expert_load", noise(seed, 4))
    return {
        "model": wrap(model),
        "losses": [noise(seed, 1)[0] for _ in range(seed % 9)],
        "running_loss": noise(seed, 1)[0],
        "per_class": noise(seed, 10),
        "tokens_per_expert": noise(seed, 8),
        "metrics": {"confusion": noise(seed, 3, 3), "hits": torch.full((3, 3), seed)},
        "hidden": noise(seed, 2, 3, 4),
        "order": np.arange(5) + seed,
        "generator": torch.Generator().manual_seed(seed),
        "mine": PerRank({"weight": noise(seed, 4, 4)}),
    }


WRAPS = {
    "module": lambda model: model,
    "dict": state_dict_of,
    "holder": lambda model: Wrapper(net=model),
}


def save(folder, state):
    with checkpace.Store(folder) as store:
        store.save(1, state)


def restore(folder, state, **options):
    with checkpace.Store(folder, read_only=True) as store:
        assert store.restore(state, **options) == 1
    return store.findings


def comparable(value):
    if isinstance(value, PerRank):
        return comparable(value.value)
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    return frozen(value.to_local() if isinstance(value, DTensor) else value)


def refused(folder, state, match, **options):
    before = comparable(state)
    with pytest.raises(RestoreError, match=match) as caught:
        restore(folder, state, **options)
    assert not caught.value.state_modified, folder
    assert comparable(state) == before, folder


def save_on_four(folder):
    rank, _ = world()
    for name, build in UNPLACEABLE.items():
        save(folder / name, build(rank, True))
    for name, state in dtensors(True).items():
        with pytest.MonkeyPatch.context() as patch:
            if name == "saved apart":
                # Earlier releases stored a DTensor once for each sub-mesh, without comparing.
                patch.setattr(replicas, "hash_all", lambda named: dict.fromkeys(named, bytes(rank)))
            save(folder / name, state)
    for name, state in dtensors(False).items():
        restore(folder / name, state)
        assert comparable(state) == comparable(dtensors(True)[name]), name

    mine = {name: pair[rank % 2].clone() for name, pair in lookalikes().items()}
    save(folder / "lookalikes", mine)
    restore(folder / "lookalikes", back := {k: torch.ones_like(t) for k, t in mine.items()})
    assert frozen(back) == frozen(mine)

    save(folder / "pipeline", pipeline(True))
    state = pipeline(True)
    state["optimizer"].param_groups[0]["lr"] = rank
    save(folder / "own rates", state)
    save(folder / "named stages", named_stages(True))
    model = layers(range(5), True)
    save(folder / "zero", {"model": model, "optimizer": zero(model, True)})
    save(folder / "zero alone", {"optimizer": zero(model, True)})
    for name, wrap in WRAPS.items():
        save(folder / f"ordinary {name}", ordinary(rank, wrap))
    save(folder / "ordinary fsdp", ordinary(rank, fully_shard))
    model = ordinary(rank)["model"]
    save(folder / "to export", {"model": model, "optimizer": adam(model, True)})
    del model.prototypes
    save(folder / "to export alone", {"model": model})


@pytest.fixture(scope="module")
def saved_on_four(tmp_path_factory):
    folder = tmp_path_factory.mktemp("four")
    call(save_on_four, folder, ranks=4)
    return folder


def refuse_what_cannot_be_placed(folder):
    for name, build in UNPLACEABLE.items():
        refused(folder / name, state := build(50, False), r"Launch on 4 ranks again.*skip=\['x")
        before = comparable(state["x"])
        restore(folder / name, state, skip="x")
        assert comparable(state["x"]) == before, name
    for name in ("stages", "drifted"):
        refused(folder / name, dtensors(False)[name], "different values for x")
    # Every rank finds its layers, but one of those that were saved is on none.
    refused(folder / "pipeline", pipeline(False, range(4)), r"model\.l4\.weight.* no rank here")
    restore(folder / "pipeline", pipeline(False, range(4)), skip=["model.l4", "optimizer"])
    # The stages had learning rates of their own, so their optimizers cannot be mixed.
    refused(folder / "own rates", pipeline(False, range(5)), "does not match the state: optimizer")


def place_by_name(folder):
    for name, build in {"pipeline": pipeline, "named stages": named_stages}.items():
        findings = restore(folder / name, state := build(False))
        assert frozen(state) == frozen(build(True)), name
        assert [finding.code for finding in findings] == ["world_size_changed"]
        assert "rank 0's" not in findings[0].message
    for name in ("equal sub-meshes", "saved apart"):
        restore(folder / name, state := dtensors(False)[name])
        assert torch.equal(state["x"], torch.cat([noise(0, 2, 3), noise(1, 2, 3)]))


def share_out_zeros_shards(folder):
    model, expected = layers(range(5), False), zero(layers(range(5), True), True)
    restore(folder / "zero", {"model": model, "optimizer": (optimizer := zero(model, False))})
    assert optimizer.optim.state
    assert frozen(optimizer.optim) == frozen(expected.optim)
    # With no module in the state, the parameters have no names to be placed by.
    with pytest.raises(RestoreError, match="Launch on 4 ranks"):
        restore(folder / "zero alone", {"optimizer": zero(model, False)})


def take_an_ordinary_job(folder):
    for name, wrap in WRAPS.items():
        restore(folder / f"ordinary {name}", state := ordinary(54, wrap))
        expected = ordinary(0, wrap)
        for part in expected.keys() - {"generator", "mine"}:
            assert frozen(state[part]) == frozen(expected[part]), (name, part)
    wrap = fully_shard if dist.is_initialized() else WRAPS["module"]
    restore(folder / "ordinary fsdp", state := ordinary(54, wrap))
    assert frozen(state["model"]) == frozen(ordinary(0)["model"])


CHECKS = [refuse_what_cannot_be_placed, place_by_name, take_an_ordinary_job]


def check_all(folder):
    for check in [*CHECKS, share_out_zeros_shards]:
        check(folder)


@pytest.mark.parametrize("ranks", [2, 5])
def test_on_fewer_and_more_ranks(saved_on_four, ranks):
    call(check_all, saved_on_four, ranks=ranks)


@pytest.mark.parametrize("check", CHECKS)
def test_in_one_process(saved_on_four, check):
    check(saved_on_four)


def test_equal_copies_on_sub_meshes_are_stored_once(saved_on_four):
    def keys(name):
        manifest = json.loads((folder_of(saved_on_four / name, 1) / "manifest.json").read_text())
        return sorted(manifest["checkpoint"]["tensors"])

    assert keys("equal sub-meshes") == ["x"]
    assert keys("drifted") == keys("stages") == keys("saved apart") == ["x", "x@2"]


@pytest.mark.parametrize(
    "name", ["tensor parallel", "only the last rank", "frozen", "quantized", "marked", "holder"]
)
def test_an_export_refuses_weights_that_differed(saved_on_four, tmp_path, name):
    part = "x.net" if name == "holder" else "x"
    with pytest.raises(InputError, match=r"different values for x\..*Restore it on 4 ranks"):
        checkpace.checkpoints(saved_on_four / name, export=tmp_path / "out", part=part)
    assert not list(tmp_path.iterdir())


def test_an_export_joins_a_pipeline_and_takes_rank_0s_statistics(saved_on_four, tmp_path):
    plain = ordinary(0)["model"]
    del plain.prototypes
    expected = {
        "pipeline": layers(range(5), True),
        "to export": ordinary(0)["model"],
        "to export alone": plain,
    }
    for name, model in expected.items():
        checkpace.checkpoints(saved_on_four / name, export=tmp_path / name)
        assert frozen(load_file(tmp_path / name)) == frozen(model)
