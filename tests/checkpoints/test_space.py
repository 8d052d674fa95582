"""Disks that really fill, and a plan's limits on space and on unsaved work."""

import shutil
import subprocess
import tempfile
import time

import pytest
import torch

import checkpace
from checkpace import Run, SaveError
from tests.support.jobs import records
from tests.support.processes import call
from tests.support.training import flip, shard_of
from tests.support.writers import Job, at, beside, statuses, until_durable

WIDTH = 400_000
CHECKPOINT_BYTES = 3 * 4 * WIDTH


def mount(folder, checkpoints):
    folder.mkdir()
    size = f"size={int(checkpoints * CHECKPOINT_BYTES)}"
    subprocess.run(["mount", "-t", "tmpfs", "-o", size, "none", folder], check=True)
    return folder


def fill_disks(root):
    (scratch := root / "scratch").mkdir()
    tempfile.tempdir = str(scratch)
    for kind in ("store", "run", "trainer", "lightning", "mirror"):
        # Room for the last checkpoint and the next, and no more.
        folder = root / kind
        small = mount(beside(folder) if kind == "mirror" else folder, 2.5)
        assert Job(kind, folder, 12, width=WIDTH).run().step == 12
        assert statuses(small, verify=True) == {10: "verified", 12: "verified"}, kind

        # What cannot be saved beside the last good checkpoint is not saved at its expense.
        checkpace.checkpoints(folder, pin=10)
        with pytest.raises(SaveError, match="No space left"):
            Job(kind, folder, 100, width=WIDTH).run()
        assert statuses(small, verify=True) == {10: "verified", 12: "verified"}, kind

    assert not [path for path in scratch.iterdir() if path.is_file()]

    # History goes before the disk is full, and the checkpoint to fall back on stays.
    Job("run", folder := mount(root / "history", 4.5), 12, width=WIDTH).run()
    assert {10, 12} <= statuses(folder).keys() <= {8, 10, 12}
    assert "disk_full" not in {found["code"] for found in records(folder / "ledger", "finding")}

    # The newest has rotted, so the one before it is the last good one.
    def rot(job):
        until_durable(job)
        flip(shard_of(folder / "checkpoints", 4))

    Job("run", folder := mount(root / "rotted", 2.5), 6, at(5, rot), width=WIDTH).run()
    assert statuses(folder, verify=True) == {2: "verified", 6: "verified"}


@pytest.mark.slow
def test_a_full_disk_makes_room_but_never_from_the_last_good_checkpoint(own_mounts, tmp_path):
    assert call(fill_disks, tmp_path, under=own_mounts).returncode == 0


@pytest.mark.parametrize(("capacity", "held"), [("3GB", [3, 4]), ("4GB", [1, 3, 4])])
def test_history_stays_within_a_plans_capacity(tmp_path, capacity, held):
    plan = checkpace.plan(mtbf="8h", save="1s", size="1GB", capacity=capacity)
    for steps in range(1, 5):
        with Run(tmp_path, {"w": torch.ones(1)}, plan=plan) as run:
            list(run.steps(steps))
    assert sorted(statuses(tmp_path)) == held


def test_an_outage_ends_the_job_at_the_plans_recovery_point(tmp_path):
    def loop():
        with Run(tmp_path, {"w": torch.ones(1)}, plan=plan) as run:
            for step in run.steps(3000):
                if step == 1:
                    shutil.rmtree(tmp_path / "checkpoints")
                    (tmp_path / "checkpoints").touch()
                time.sleep(0.01)

    plan = checkpace.plan(mtbf="1m", save="0.001s", rpo="1s")
    with pytest.raises(SaveError, match="recovery point of 1s"):
        loop()
