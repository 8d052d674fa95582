"""The stored format, read as docs/format.md describes it, and from the sample of version 1."""

import json
import math
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from xxhash import xxh3_64_hexdigest

import checkpace
from tests.store import values
from tests.support.processes import call
from tests.support.training import folder_of, frozen, new_state

SAMPLE = Path(__file__).parents[1] / "samples/checkpoints-v1"
"""It stands for what users have stored. Never write it again."""


def sample_state(rank, ranks=1, blank=False):
    """Build what the sample holds, by arithmetic that is the same on every machine."""

    def counted(like):
        if blank:
            return torch.zeros(like.shape)
        return torch.arange(like.numel()).view(like.shape) / 8

    state = new_state()
    with torch.no_grad():
        for parameter in state["model"].parameters():
            parameter.copy_(counted(parameter))
            moments = {
                "step": torch.tensor(3.0),
                "exp_avg": counted(parameter),
                "exp_avg_sq": parameter + 1,
            }
            if not blank:
                state["optimizer"].state[parameter] = moments
        state["model"].body[2].running_mean.fill_(0 if blank else rank)
    sharded = counted(torch.empty(5, 3)).bfloat16()
    if ranks > 1:
        sharded = distribute_tensor(sharded, init_device_mesh("cpu", (ranks,)), [Shard(0)])
    return state | {
        "sharded": sharded,
        "odd": counted(torch.empty(2)).to(torch.complex128),
        "plain": None if blank else values.PLAIN,
        "mine": checkpace.PerRank(None if blank else torch.full((2,), rank)),
    }


def comparable(state):
    return frozen(state | {"mine": state["mine"].value})


def restore_sample(state):
    with pytest.MonkeyPatch.context() as patch, checkpace.Store(SAMPLE, read_only=True) as store:
        # A restore looks for a class only if the module that the checkpoint names is loaded.
        patch.setitem(sys.modules, values.SAMPLE_MODULE, values)
        assert store.restore(state) == 3
    return state


def test_version_1_opens_in_one_process():
    state = restore_sample(sample_state(0, blank=True))
    assert comparable(state) == comparable(sample_state(0) | {"mine": checkpace.PerRank(None)})
    assert checkpace.checkpoints(SAMPLE, verify=True).checkpoints[0].status == "verified"


def open_on_two_ranks():
    state = restore_sample(sample_state(dist.get_rank(), 2, blank=True))
    assert comparable(state) == comparable(sample_state(dist.get_rank(), 2))


@pytest.mark.slow
def test_version_1_opens_whole():
    call(open_on_two_ranks, ranks=2)


def test_a_reader_written_from_the_specification(location):
    with checkpace.Store(location) as store:
        store.save(3, sample_state(0) | {"large": torch.arange(2_000_000.0)})
    for folder in (folder_of(location, 3), folder_of(SAMPLE, 3)):
        text = (folder / "manifest.json").read_bytes()
        whole, body = json.loads(text), text[text.index(b'"checkpoint":') + 13 : -1]
        assert whole["xxh3"] == xxh3_64_hexdigest(body, seed=whole["version"])
        files = whole["checkpoint"]["files"]
        data = [(folder / file["name"]).read_bytes() for file in files]
        for file, held in zip(files, data, strict=True):
            blocks = (held[at : at + 2**22] for at in range(0, len(held), 2**22))
            assert (len(held), [*map(xxh3_64_hexdigest, blocks)]) == (file["bytes"], file["xxh3"])
        for key, tensor in whole["checkpoint"]["tensors"].items():
            for file, start, _, sizes in tensor["chunks"]:
                size = math.prod(sizes) * tensor["item_bytes"]
                library = load_file(folder / files[file]["name"])[key]
                assert frozen(library)[2] == data[file][start : start + size]
