"""Every rank gets the same answer at the same step, whatever its own clock and signals say."""

import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from checkpace import InputError, Pacer, SaveError
from checkpace._pacing import decider, saves
from tests.support import jobs
from tests.support.object_stores import free_ports
from tests.support.processes import ROOT, call


def disagree(rank, folder, /, **options):
    """Train at an uneven pace, signal rank 1 alone, and write down the steps that were saved."""
    saved, dice = [], random.Random(rank)
    with Pacer(every="0.2s", ledger=folder / "ledger", **options) as pacer:
        for step in range(1, 1000):
            time.sleep(dice.uniform(0, 0.004))
            if rank == 1 and step == 400:
                if options:
                    pacer._attempt.notices.notify("SIGTERM")
                else:
                    signal.raise_signal(signal.SIGTERM)
            if pacer.should_save(step):
                with pacer.saving(step):
                    saved.append(step)
            if pacer.should_stop:
                break
    (folder / f"{rank}.json").write_text(json.dumps(saved))


def check_agreed(folder, ranks):
    first, *others = (json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks))
    assert others == [first] * (ranks - 1)
    assert len(first) >= 3
    assert 400 < first[-1] <= 400 + 17
    assert [record["step"] for record in jobs.records(folder / "ledger", "saved")] == first
    assert jobs.records(folder / "ledger", "notice")[0]["source"] == "SIGTERM"


class Threads:
    """A reduction of the user's own, among threads."""

    def __init__(self, count):
        self.rows = [None] * count
        self.barrier = threading.Barrier(count, timeout=30)
        self.calls = 0

    def of(self, rank):
        """Give the Pacer's arguments for one thread."""

        def reduce(values):
            self.rows[rank] = values
            if rank == 0:
                self.calls += 1
            self.barrier.wait()
            maxima = [max(column) for column in zip(*self.rows, strict=True)]
            self.barrier.wait()
            return maxima

        return {"reduce": reduce, "rank": rank, "signals": ()}


def test_a_supplied_reduction_is_not_called_at_every_step(tmp_path):
    threads = Threads(3)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda rank: disagree(rank, tmp_path, **threads.of(rank)), range(3)))
    check_agreed(tmp_path, 3)
    assert threads.calls < 200


def test_ranks_at_different_steps_and_a_save_that_fails_on_one():
    def fail():
        raise OSError("full")

    def run(rank):
        with Pacer(every="1h", **threads.of(rank)) as pacer:
            pacer.should_save(10 + rank)
            with pytest.raises(InputError, match="different steps, from 10 to 11"):
                pacer.should_save(20)
        with Pacer(every="1h", **threads.of(rank)) as pacer:
            with pacer.saving(0) as save:
                save.durable_when(fail if rank else list)
            save._join()
            pacer.should_save(1)
            with pytest.raises(OSError if rank else SaveError):
                pacer.should_save(2)

    threads = Threads(2)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, range(2))) == [None, None]


def with_skewed_clocks(folder):
    rank = int(os.environ["RANK"])
    decider.perf_counter = saves.perf_counter = lambda: time.perf_counter() * (1 + 4 * rank)
    disagree(rank, folder)
    # One rank leaves while the other has begun a round.
    with Pacer(every="1h") as pacer:
        if rank:
            pacer.should_save(1)


@pytest.mark.slow
def test_over_torch_distributed(tmp_path):
    call(with_skewed_clocks, tmp_path, ranks=2)
    check_agreed(tmp_path, 2)


def over_jax(rank, port, folder):
    import jax

    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    disagree(rank, folder)
    jax.distributed.shutdown()


@pytest.mark.slow
def test_over_jax(tmp_path):
    (port,) = free_ports(1)
    code = "from pathlib import *; from tests.pacing.test_agreement import over_jax; over_jax"
    env = os.environ | jobs.ENV
    commands = ([sys.executable, "-c", f"{code}{(rank, port, tmp_path)}"] for rank in range(2))
    processes = [subprocess.Popen(command, cwd=ROOT, env=env) for command in commands]
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    check_agreed(tmp_path, 2)
