"""Kill saving processes at random moments, and look for a torn or a lost checkpoint.

Each launch restores, checks what it got, and saves without pause. Every acknowledged step is
written to a file before the next save begins. The power cuts of `power_cuts` follow the kills.
"""

import logging
import multiprocessing
import os
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import checkpace
from benchmarks import power_cuts
from checkpace._store import shards

KILLS = 1000
KEEP = 1
BASE_STEPS = 8
"""One tensor changes only this often, so that its file is linked in between."""
# Forked from a process that has imported PyTorch, so that a launch takes milliseconds.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["benchmarks.soak", "checkpace._store.store", "torch._dynamo"])


def new_state(mesh=None):
    sharded = torch.zeros(1500, 1000)
    if mesh:
        sharded = distribute_tensor(sharded, mesh, [Shard(0)], src_data_rank=None)
    whole = [torch.zeros(100_000) for _ in range(4)]
    base = torch.nn.Embedding.from_pretrained(torch.zeros(300, 500))
    return {"sharded": sharded, "whole": whole, "base": base, "step": 0}


def is_whole(state, step):
    sharded = state["sharded"]
    tensors = [sharded.to_local() if isinstance(sharded, DTensor) else sharded, *state["whole"]]
    if not (state["base"].weight == step // BASE_STEPS).all():
        return False
    return state["step"] == step and all((tensor == step).all() for tensor in tensors)


def note(folder, text):
    with (folder / "notes").open("a") as file:
        file.write(f"{text}\n")


def trainer(folder, launch, rank, ranks, started):
    torch.set_num_threads(1)
    # The rank that outlives the other reports that, as it should.
    os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    mesh = None
    if ranks > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        meeting = f"file://{folder}/meeting{launch}"
        dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=ranks)
        mesh = init_device_mesh("cpu", (ranks,))
    state = new_state(mesh)
    if launch % 2:
        # With several files and none that looks frozen, a save writes while it still copies.
        shards._SMALL_FILE_BYTES = 2**19
        state["base"].requires_grad_()
    started.set()
    with checkpace.Store(folder / "checkpoints", keep=KEEP) as store:
        step = store.restore(state) or 0
        if not is_whole(state, step):
            note(folder, "torn")
        while True:
            state["step"] = step = step + 1
            for tensor in (state["sharded"], *state["whole"]):
                tensor.fill_(step)
            state["base"].weight.data.fill_(step // BASE_STEPS)
            save = store.save(step, state)
            state["sharded"].fill_(-1)
            save.wait()
            note(folder, step)


def kill_once(folder, launch, ranks, dice, after_a_save):
    started = PROCESSES.Event()
    notes = (folder / "notes").stat().st_size
    processes = [
        PROCESSES.Process(target=trainer, args=(folder, launch, rank, ranks, started))
        for rank in range(ranks)
    ]
    try:
        for process in processes:
            process.start()
        assert started.wait(120), (folder / "log").read_text()
        deadline = time.monotonic() + 120
        while after_a_save and (folder / "notes").stat().st_size == notes:
            assert time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.005)
        time.sleep(dice.uniform(0, 0.15 * ranks))
        assert all(process.is_alive() for process in processes), (folder / "log").read_text()
    finally:
        for process in dice.sample(processes, ranks):
            process.kill()
            time.sleep(dice.choice([0, 0.03]))
        for process in processes:
            process.join()


def soak(folder, ranks, kills, seed=0, late=0):
    """Counts of what went wrong, and of how much was put to the test.

    The first `late` kills wait for a save. On a slow machine the others all fall in the restore.
    """
    dice, counts = random.Random(seed), Counter()
    location = folder / "checkpoints"
    location.mkdir()
    note(folder, 0)
    for launch in range(kills):
        kill_once(folder, launch, ranks, dice, after_a_save=launch < late)
        notes = (folder / "notes").read_text().split()
        acknowledged = max(int(note) for note in notes if note != "torn")
        listed = Counter(entry.status for entry in checkpace.checkpoints(location).checkpoints)
        with checkpace.Store(location, read_only=True) as store:
            step = store.restore(state := new_state(), skip="rng") or 0
        counts["torn"] += not is_whole(state, step)
        counts["lost"] += step < acknowledged
        counts["damaged"] += listed["damaged"] + sum(f.code == "fell_back" for f in store.findings)
        counts["kills in mid-save"] += bool(listed["incomplete"])
        counts["most folders"] = max(counts["most folders"], listed.total())
    counts["torn"] += notes.count("torn")
    counts["saves"] = acknowledged
    return counts


def run(results):
    # Each look from one process at two ranks' checkpoint would report the change of world size.
    logging.getLogger("checkpace").setLevel(logging.ERROR)
    for ranks in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            counts = soak(Path(folder), ranks, KILLS, late=KILLS // 2)
        for name, count in counts.items():
            bound = {"at_most": 0} if name in ("torn", "lost", "damaged") else {}
            results.add(f"{KILLS:,} kills, {ranks}-rank job: {name}", count, **bound)
    power_cuts.run(results)
