"""The host memory that saving adds, over the rank's share of the state, and its drift."""

import ctypes
import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

import checkpace
from tests.support import object_stores


def gpt2():
    """Whole on each rank, as under DDP."""
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config())
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def memory(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(location, saves, env, rank=0, ranks=1):
    """In a process of its own. Peak and drift, as shares of the state over the ranks."""
    os.environ.update(env)
    if ranks > 1:
        meeting = f"file://{location}-meeting"
        dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=ranks)
    state = gpt2()
    share = 3 * sum(weight.nbytes for weight in state["model"].parameters()) / ranks
    held = []
    with checkpace.Store(location, keep=1) as store:
        # Heap that is free but resident would hide part of what the store adds.
        ctypes.CDLL(None).malloc_trim(0)
        # This resets the peak.
        Path("/proc/self/clear_refs").write_text("5")
        before = memory("VmRSS")
        for step in range(saves):
            store.save(step, state)
            store.wait()
            held.append(memory("VmRSS"))
        return (memory("VmHWM") - before) / share, (held[-1] - held[saves // 10]) / share


def report(results, name, location, saves, env=(), ranks=1):
    env = dict(env, GLOO_SOCKET_IFNAME="lo")
    with ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(measure, location, saves, env, rank, ranks) for rank in range(ranks)]
        peak, drift = map(max, zip(*(job.result() for job in jobs), strict=True))
    results.add(f"{name}: peak added, over the rank's share", peak, at_most=1.1)
    if saves == 100:
        results.add(f"{name}: growth from save 10 to 100, over the share", drift, at_most=0.005)


def run(results):
    with tempfile.TemporaryDirectory() as folder:
        report(results, "one rank", f"{folder}/one", 100)
        report(results, "two ranks, replicated", f"{folder}/two", 10, ranks=2)
        if not object_stores.weed():
            return results.skip("S3", "SeaweedFS is not installed")
        Path(folder, "s3").mkdir()
        with object_stores.seaweed(Path(folder, "s3")) as server:
            return report(results, "S3", f"s3://{object_stores.BUCKET}/run", 5, server.env)
