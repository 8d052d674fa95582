"""What asking `should_save` at every step costs, with a ledger, signals and a deadline."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist

import checkpace
from tests.support import jobs

STEP_S = 0.01
ROUNDS = 15


def new_pacer(folder):
    return checkpace.Pacer(mtbf="30d", save="1m", ledger=folder, deadline="1d")


def alone(folder):
    """Yield the seconds for each million calls, which are the microseconds for one."""
    with new_pacer(folder) as pacer:
        for start in range(0, 5_000_000, 1_000_000):
            began = time.perf_counter()
            for step in range(start, start + 1_000_000):
                pacer.should_save(step)
            yield time.perf_counter() - began


def in_a_run(folder):
    """Give the seconds that a Run adds to a step, with its place in the data and its resume check.

    It saves every 1,000 steps, so that the traced steps count too. The saves' own time does not.
    """
    model = torch.nn.Linear(8, 1)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    batches, loss = list(torch.zeros(20_000, 8, 128).unbind()), torch.ones(())
    gaps = []
    with checkpace.Run(folder, state, every="1000 steps", quiet=True) as run:
        last = time.thread_time()
        for step, _ in run.batches(batches):
            run.record(loss=loss)
            if step % 1000 != 1:
                gaps.append(time.thread_time() - last)
            last = time.thread_time()
    return statistics.mean(gaps)


def together(folder):
    """Time blocks of steps with and without the Pacer in turn, on one of two ranks.

    A step is a fixed amount of work, so that the Pacer's threads count too. An all-reduce follows
    it, as in data parallelism.
    """
    dist.init_process_group("gloo")
    gradient, step = torch.zeros(1000), 0
    inside, blocks = [], {True: [], False: []}
    began = time.perf_counter()
    sum(range(5_000_000))
    work = torch.tensor(int(5_000_000 * STEP_S / (time.perf_counter() - began)))
    dist.broadcast(work, 0)
    work = range(int(work))
    with new_pacer(folder) as pacer:
        for paced in [True, False] * ROUNDS:
            began, spent = time.perf_counter(), 0
            for _ in range(100):
                sum(work)
                dist.all_reduce(gradient)
                if paced:
                    asked = time.perf_counter()
                    pacer.should_save(step := step + 1)
                    spent += time.perf_counter() - asked
            blocks[paced].append((time.perf_counter() - began) / 100)
            if paced:
                inside.append(spent / 100)
    if dist.get_rank() == 0:
        print(json.dumps([inside, blocks[True], blocks[False]]))
    dist.destroy_process_group()


def run(results):
    with tempfile.TemporaryDirectory() as folder:
        results.add("microseconds a step, one process", statistics.median(alone(folder)), at_most=2)
        share = 100 * in_a_run(f"{folder}/run") / STEP_S
        results.add("a Run's own work, % of a 10 ms step", share, at_most=0.5)
        command = [*jobs.python(2), "-m", __name__, folder]
        done = subprocess.run(command, capture_output=True, check=True, env=os.environ | jobs.ENV)
    inside, paced, bare = json.loads(done.stdout)
    share = 100 * statistics.median(inside) / STEP_S
    results.add("two ranks: time in should_save, % of a 10 ms step", share, at_most=0.5)
    slower = [100 * (one / other - 1) for one, other in zip(paced, bare, strict=True)]
    results.add("two ranks: whole step, % slower, median", statistics.median(slower))
    results.add("two ranks: its standard error", 1.25 * statistics.stdev(slower) / ROUNDS**0.5)


if __name__ == "__main__":
    together(sys.argv[1])
