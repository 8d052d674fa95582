"""One of two hosts loses its power in the middle of a save."""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import checkpace
from tests.support.hosts import two_hosts

SAVED, DIES_SAVING, LAST = 20, 40, 50


def stall_in_the_next_save(folder):
    sync = os.fsync

    def stalling(descriptor):
        if f"step-{DIES_SAVING:09d}" in str(Path(f"/proc/self/fd/{descriptor}").readlink()):
            (folder / "saving").touch()
            time.sleep(600)
        sync(descriptor)

    os.fsync = stalling


def train(folder):
    is_relaunch = (folder / "saving").exists()
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    # The loop's collectives give up soon. Starting up on a busy machine may take longer.
    group = dist.new_group(timeout=timedelta(seconds=5))
    rank = dist.get_rank()
    if rank == 1 and not is_relaunch:
        stall_in_the_next_save(folder)
    state = {"sum": torch.zeros(1000)}
    with checkpace.Run(folder / "run", state, every=f"{SAVED} steps") as run:
        print(f"resumed at {run.step}", flush=True)
        try:
            for step in run.steps(LAST):
                if step > DIES_SAVING and rank == 1 and not is_relaunch:
                    time.sleep(600)
                dist.all_reduce(gradient := torch.ones(1000), group=group)
                state["sum"] += gradient
        except RuntimeError:
            (folder / "raised").write_text(str(time.time()))
            raise
    assert torch.equal(state["sum"], torch.full((1000,), 2.0 * LAST))


@pytest.mark.slow
@pytest.mark.thorough
def test_the_other_host_is_soon_gone_and_a_relaunch_resumes(tmp_path):
    with two_hosts() as hosts:
        survivor, doomed = hosts.torchrun("tests.hosts.test_host_death", tmp_path)
        doomed.until((tmp_path / "saving").exists)
        hosts[1].lose_power()
        survivor.until((tmp_path / "raised").exists)
        survivor.until(lambda: (tmp_path / "raised").stat().st_size)
        raised = float((tmp_path / "raised").read_text())
        assert survivor.process.wait(raised + 30 - time.time()) != 0
        print(f"gone after {time.time() - raised:.1f} s")
        # Had the survivor heard of the death, its loop would have raised a reset and no timeout.
        assert "Timed out" in survivor.output

        for job in hosts.torchrun("tests.hosts.test_host_death", tmp_path):
            assert f"resumed at {SAVED}\n" in job.end()
    newest = checkpace.checkpoints(tmp_path / "run/checkpoints", verify=True).checkpoints[-1]
    assert (newest.step, newest.status) == (LAST, "verified")


if __name__ == "__main__":
    train(Path(sys.argv[1]))
