"""What keeps a save and a restore small on many ranks: grids, merged plans and shared reading."""

import json
import socket
import threading
from collections import Counter
from itertools import product

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import checkpace
from checkpace import InputError, PerRank
from checkpace._core.locations.folder import Folder
from checkpace._distributed import tree
from checkpace._store import manifest
from checkpace._store.grids import Box, Cut, Grid
from checkpace._store.reader import CheckpointReader
from tests.support.processes import call
from tests.support.threaded_ranks import on_threads
from tests.support.training import flip, folder_of, forge, frozen, shard_of, stamped

WHOLE = torch.arange(7 * 5.0).view(7, 5)


def body_of(location, step):
    return json.loads((folder_of(location, step) / "manifest.json").read_text())["checkpoint"]


def chunked(tensor, cuts, rank=0):
    """Cut a tensor as docs/format.md says, with torch.chunk, and return its shards by rank."""
    if not cuts:
        return {rank: tensor}
    (dim, parts, stride), shards = cuts[0], {}
    for number, part in enumerate(tensor.chunk(parts, dim)):
        shards |= chunked(part, cuts[1:], rank + number * stride)
    return shards


@pytest.mark.parametrize(
    "cuts", [[(0, 3, 1)], [(1, 8, 2)], [(0, 2, 3), (1, 3, 1)], [(0, 2, 1), (0, 3, 2)]]
)
def test_a_grid_finds_the_shards_that_reach_into_a_box(cuts):
    grid = Grid(0, tuple(Cut(*cut) for cut in cuts))
    for top, rows, left in product(range(7), (1, 4), range(5)):
        part = WHOLE[top : top + rows, left : left + 2]
        expected = {
            rank: shard.tolist()
            for rank, shard in chunked(WHOLE, cuts).items()
            if set(shard.flatten().tolist()) & set(part.flatten().tolist())
        }
        found = grid.shards_in((7, 5), Box((top, left), tuple(part.shape)))
        assert expected == {
            rank: WHOLE[y : y + height, x : x + width].tolist()
            for rank, ((y, x), (height, width)) in found
        }


def save_every_layout(folder):
    rank = dist.get_rank()
    square = DeviceMesh("cpu", [[0, 1], [2, 3]])
    shuffled = DeviceMesh("cpu", [[0, 1], [3, 2]])
    even = torch.arange(8 * 3.0).view(8, 3)

    def state(scale):
        def placed(local, mesh, placements, whole):
            return DTensor.from_local(
                scale * local, mesh, placements, shape=whole.shape, stride=whole.stride()
            )

        row, column = shuffled.get_coordinate()
        return {
            "both": distribute_tensor(scale * WHOLE, square, [Shard(0), Shard(1)]),
            "hybrid": distribute_tensor(scale * WHOLE, square, [Replicate(), Shard(1)]),
            "short": distribute_tensor(scale * WHOLE[:1], square, [Shard(0), Shard(0)]),
            "empty": distribute_tensor(WHOLE[:0], square, [Shard(1), Replicate()]),
            # This is how FSDP shards what tensor parallelism has sharded.
            "strided": placed(
                even.chunk(2)[rank % 2].chunk(2)[rank // 2],
                square,
                [_StridedShard(0, split_factor=2), Shard(0)],
                even,
            ),
            "shuffled": placed(
                WHOLE.chunk(2)[row].chunk(2, 1)[column], shuffled, [Shard(0), Shard(1)], WHOLE
            ),
        }

    with checkpace.Store(folder) as store:
        store.save(1, state(1))
        store.save(2, state(2))
        store.restore(restored := state(0))
        for name, tensor in state(2).items():
            assert torch.equal(restored[name].to_local(), tensor.to_local()), name
        with pytest.raises(InputError, match="shards of both do not make up one tensor"):
            store.save(3, {"both": restored["both"]} if rank < 3 else {})


def whole_state(scale):
    wholes = dict.fromkeys(("both", "hybrid", "shuffled"), WHOLE)
    wholes |= {"short": WHOLE[:1], "empty": WHOLE[:0], "strided": torch.arange(24.0).view(8, 3)}
    return {name: scale * whole for name, whole in wholes.items()}


def restore_alone(location):
    with checkpace.Store(location, read_only=True) as store:
        step = store.restore(state := whole_state(0))
    assert frozen(state) == frozen(whole_state(step))
    return step


@pytest.mark.slow
def test_sharded_tensors_are_grids_that_read_as_specified(location):
    call(save_every_layout, location, ranks=4)
    folder, tensors = folder_of(location, 2), body_of(location, 2)["tensors"]
    assert len(tensors["shuffled"]["chunks"]) == 4
    for name in ("both", "hybrid", "short", "strided"):
        first_rank, cuts = tensors[name]["grid"]
        for rank, shard in chunked(whole_state(2)[name], cuts, first_rank).items():
            assert torch.equal(load_file(folder / f"rank-{rank:05d}-000.safetensors")[name], shard)
    assert restore_alone(location) == 2

    sound = (folder / "manifest.json").read_bytes()
    for grid in ([0, [[0, 5, 1]]], [0, [[2, 2, 1]]], [0, [[0, 2, 1], [1, 2, 2]]], [0, [[0, 0, 1]]]):
        forge(folder, lambda body, grid=grid: body["tensors"]["both"].update(grid=grid), version=2)
        assert restore_alone(location) == 1
        (folder / "manifest.json").write_bytes(sound)
    flip(folder / "rank-00003-000.safetensors", at=20)
    assert restore_alone(location) == 1


@pytest.mark.slow
def test_versions_are_told_apart_across_a_deep_tree(location, monkeypatch):
    monkeypatch.setattr(tree, "FAN_OUT", 2)

    def state(rank, scale):
        return {
            "alike": [torch.full((1000,), scale * number) for number in range(12)],
            "thirds": torch.full((3,), scale * (rank % 3)),
            f"stage{rank // 6}": torch.full((2,), scale),
            "mine": PerRank(torch.full((2,), scale * rank)),
        }

    def comparable(state):
        return frozen(state | {"mine": state["mine"].value})

    def work(rank):
        with checkpace.Store(location) as store:
            store.save(1, state(rank, 1))
            store.restore(restored := state(rank, 0), skip="rng")
        assert comparable(restored) == comparable(state(rank, 1))

    on_threads(12, work)
    tensors = body_of(location, 1)["tensors"]
    assert {key for key in tensors if "thirds" in key} == {"thirds", "thirds@1", "thirds@2"}
    assert len({tensors[f"alike.{number}"]["chunks"][0][0] for number in range(12)}) == 12


def test_a_plan_too_large_to_describe_is_refused_before_any_data(location, monkeypatch):
    monkeypatch.setattr(manifest, "LARGEST_JSON_BYTES", manifest._OTHER_BYTES + 5000)
    with checkpace.Store(location) as store:
        with pytest.raises(InputError, match="tensors take over 1 GiB to describe"):
            store.save(1, {"many": [torch.ones(1) for _ in range(100)]})
        assert not list(location.glob("step-*"))
        store.save(2, {"few": torch.ones(100)})


def test_a_large_checkpoint_keeps_its_checksums_in_a_file(location, monkeypatch):
    monkeypatch.setattr(manifest, "_MOST_LISTED_BLOCKS", 2)

    def restore():
        with checkpace.Store(location, read_only=True) as store:
            step = store.restore(state := stamped(0, 3_000_000))
        assert frozen(state) == frozen(stamped(step, 3_000_000))
        return step

    with checkpace.Store(location, keep=3) as store:
        for step in (1, 2, 3, 4):
            store.save(step, stamped(step, 3_000_000))
    assert len(list(location.glob("step-*"))) == 3
    blocks = manifest.checksums(memoryview(shard_of(location, 4).read_bytes()))
    assert (folder_of(location, 4) / "checksums").read_bytes().hex() == "".join(blocks)
    assert body_of(location, 4)["files"][0]["xxh3"] == 0
    assert restore() == 4
    flip(shard_of(location, 4))
    flip(folder_of(location, 3) / "checksums")
    assert restore() == 2
    listed = checkpace.checkpoints(location, verify=True).checkpoints
    assert [checkpoint.status for checkpoint in listed] == ["verified", "damaged", "damaged"]


@pytest.mark.slow
def test_each_node_fetches_a_replica_once_and_all_fall_back_together(location, monkeypatch):
    """Six ranks on two nodes read a folder in the way that they would a bucket."""
    here, fetched, read = threading.local(), Counter(), Folder.read

    def counting(self, name, start, into, *, cached):
        if name.endswith(".safetensors"):
            fetched[name, start] += 1
        return read(self, name, start, into, cached=cached)

    def state(step):
        return {"weights": [torch.arange(1_200_000.0) * step + number for number in range(4)]}

    def save(rank):
        with checkpace.Store(location) as store:
            store.save(1, state(1))
            store.save(2, state(2))

    def restore(rank):
        here.node = f"node{rank // 3}"
        with checkpace.Store(location, read_only=True) as store:
            step = store.restore(restored := state(0), skip="rng")
        assert all(map(torch.equal, restored["weights"], state(step)["weights"]))
        return step

    on_threads(6, save)
    monkeypatch.setattr(socket, "gethostname", lambda: here.node)
    monkeypatch.setattr(CheckpointReader, "has_page_cache", False)
    monkeypatch.setattr(Folder, "read", counting)
    assert on_threads(6, restore) == [2] * 6
    assert len(fetched) >= 8
    assert set(fetched.values()) == {2}
    flip(max(folder_of(location, 2).iterdir(), key=lambda path: path.stat().st_size), at=5000)
    assert on_threads(6, restore) == [1] * 6
