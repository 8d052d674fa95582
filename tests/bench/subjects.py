"""Workloads and engines with known costs and planted faults, for checkpace bench to import."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import checkpace

WRITING = threading.Event()


def sleepy():
    """A step of 50 ms, or 150 ms while Timed writes."""
    state = {"weights": torch.rand(300_000)}

    def step():
        time.sleep(0.15 if WRITING.is_set() else 0.05)
        state["weights"] += 1

    return state, step


def varied():
    """Tied weights, buffers, a schedule, a loose parameter, and values that differ by rank."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Embedding(64, 32), nn.BatchNorm1d(32), nn.Linear(32, 64, bias=False))
    model[2].weight = model[0].weight
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    scale = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.AdamW([*model.parameters(), scale])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "seen": 0}
    state |= {"scale": scale, "dice": checkpace.PerRank(np.random.default_rng())}
    state |= {"mine": checkpace.PerRank(torch.full((5,), rank)), "counts": np.zeros(3)}

    def step():
        model(torch.randint(64, (8,))).square().mean().backward()
        scale.square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        state["seen"] += 8
        state["counts"] += 1
        state["mine"].value += rank + 1

    return state, step


def blows_up():
    """A learning rate that is raised by hand, and weights that are NaN after one step."""
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        optimizer.param_groups[0]["lr"] += 0.1
        (model(torch.ones(4)).sum() * torch.nan).backward()
        optimizer.step()
        optimizer.zero_grad()

    return {"model": model, "optimizer": optimizer}, step


def not_a_pair():
    return nn.Linear(2, 2)


class Plain:
    """Saves the weights of `sleepy`, and neither syncs nor evicts them."""

    configuration = "torch.save"

    def save(self, state, folder):
        torch.save(state["weights"], Path(folder, os.environ.get("RANK", "0")))

    def load(self, state, folder):
        state["weights"].copy_(torch.load(Path(folder, os.environ.get("RANK", "0"))))


class Timed(Plain):
    """Blocks for 0.3 s, is durable 1.2 s later, and takes 0.4 s to load."""

    def save(self, state, folder):
        super().save(state, folder)
        time.sleep(0.3)
        WRITING.set()
        timer = threading.Timer(1.2, WRITING.clear)
        timer.start()
        return timer.join

    def load(self, state, folder):
        time.sleep(0.4)
        super().load(state, folder)


class CopiesLate(Plain):
    """Reads the weights only after training has changed them."""

    def save(self, state, folder):
        timer = threading.Timer(0.3, super().save, [state, folder])
        timer.start()
        return timer.join


class FailsToLoad(Plain):
    def load(self, state, folder):
        raise KeyError("no such tensor")


class DiesOnTheLastRank(Plain):
    def save(self, state, folder):
        super().save(state, folder)
        if int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1:
            os.kill(os.getpid(), signal.SIGKILL)


class Fills(Plain):
    def save(self, state, folder):
        Path(folder, "large").write_bytes(bytes(50_000_000))


class Hangs(Plain):
    """Hangs in its load, beside a child in a session of its own."""

    def save(self, state, folder):
        super().save(state, folder)
        # The worker that hangs must be the benchmark's own child, for the benchmark to end it.
        Path(os.environ["REAL_WORKERS_AFTER"]).touch()

    def load(self, state, folder):
        sleep = [sys.executable, "-c", "import time; time.sleep(600)"]
        child = subprocess.Popen(sleep, start_new_session=True)
        Path(os.environ["HANGING"]).write_text(f"{os.getpid()} {child.pid}")
        time.sleep(600)
