"""The side group, when torchrun's store still holds what an earlier attempt put there."""

import os
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import checkpace
from checkpace._distributed import gloo
from tests.support import jobs
from tests.support.object_stores import free_ports
from tests.support.processes import call

pytestmark = [pytest.mark.slow, pytest.mark.thorough]


def join_without_connecting():
    """Start a default group that, like NCCL, has no CPU collectives and dials nobody yet.

    PyTorch's own gloo group would meet the last attempt's addresses too, and hide our fault.
    """
    from torch.testing._internal.distributed import fake_pg  # noqa: F401

    store, rank, size = next(dist.rendezvous("env://"))
    dist.init_process_group("fake", store=store, rank=rank, world_size=size)


def crash_once(folder):
    join_without_connecting()
    rank, restarts = dist.get_rank(), os.environ["TORCHELASTIC_RESTART_COUNT"]
    # Whoever comes first finds the others' old addresses, and none of their new ones.
    time.sleep(0.3 * rank)
    state = {"steps": torch.zeros(1)}
    with checkpace.Run(folder / "run", state, every="2 steps") as run:
        first = int(state["steps"])
        for step in run.steps(8):
            state["steps"] += 1
            if step == 7 and not first:
                if os.environ.get("STUCK"):
                    # As in a collective on a GPU, which never hears that its peer has died.
                    signal.signal(signal.SIGTERM, signal.SIG_DFL)
                    time.sleep(600)
                os._exit(1)
    (folder / f"rank{rank}").write_text(f"{first} {int(state['steps'])} {restarts}")


def run_nodes(folder, flags, environments):
    """Return each rank's count of restarts, once all have resumed and finished."""
    command = [sys.executable, "-m", "torch.distributed.run", *flags, "--max-restarts=1"]
    command += ["-m", "tests.hosts.test_restarts", folder]
    with ExitStack() as stack:
        nodes = [stack.enter_context(started(command, env)) for env in environments]
        for node in nodes:
            node.end()
    ranks = [path.read_text().split() for path in folder.glob("rank*")]
    assert all(first in ("4", "6") and last == "8" for first, last, _ in ranks)
    return sorted(int(restarts) for *_, restarts in ranks)


@contextmanager
def started(command, env):
    with tempfile.TemporaryFile() as log:
        job = jobs.Job(command, log, env | {"PYTHONPATH": os.pathsep.join(sys.path)})
        try:
            yield job
        finally:
            if job.process.poll() is None:
                job.signal_all(signal.SIGKILL)
                job.process.wait()


def test_four_ranks_resume_after_torchrun_restarts_them(tmp_path):
    assert run_nodes(tmp_path, ["--nproc-per-node=4", *jobs.MEETING], [{}]) == [1, 1, 1, 1]


def test_two_nodes_that_count_their_restarts_differently(tmp_path):
    (port,) = free_ports(1)
    flags = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
    flags += ["--local-addr=127.0.0.1"]
    assert run_nodes(tmp_path, flags, [{}, {"STUCK": "1"}]) == [0, 1]


def sum_over_a_new_group():
    group = gloo.meet(60).group("all", range(dist.get_world_size())).backend
    group.allreduce([total := torch.ones(1)]).wait()
    assert total.item() == dist.get_world_size()


def join_again():
    # What an attempt leaves when it dies while the ranks agree: tickets that have no answer.
    store = dist.PrefixStore("checkpace", dist.distributed_c10d._get_default_store())
    sum_over_a_new_group()
    store.add("tickets", 3)
    for _ in range(2):
        dist.destroy_process_group()
        join_without_connecting()
        time.sleep(0.2 * dist.get_rank())
        for _ in range(20):
            sum_over_a_new_group()
    if dist.get_rank() == 0:
        with pytest.raises(dist.DistStoreError, match="Only 1 of 2 ranks"):
            gloo.meet(0.2)


def test_a_second_default_group_in_the_same_processes():
    call(join_again, ranks=2)


def test_the_timeout_of_the_job():
    assert gloo.job_timeout_s() is None
    timeout = timedelta(seconds=77)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    try:
        assert gloo.job_timeout_s() == 77
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    crash_once(Path(sys.argv[1]))
