"""Every writer on two hosts, with disks of their own and with mounts that cache.

Importing the trainers takes most of the time, so one launch does it all and the tests read what
its ranks wrote down.
"""

import json
import os
import sys
import threading
import time
import traceback
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

import checkpace
from benchmarks.writers import WRITERS, statuses
from tests.support.hosts import two_hosts
from tests.support.mounts import caching_mount

pytestmark = [pytest.mark.slow, pytest.mark.thorough, pytest.mark.parametrize("writer", WRITERS)]
SIZE = 300_000


class Report(dict):
    def restored(self, step, whole):
        self.update(restored=step, whole=whole)

    def acknowledged(self, step):
        self.update(acknowledged=step)


def attempt(writer, folder, last):
    report = Report()
    try:
        WRITERS[writer](folder, SIZE, last, report)
    except checkpace.InputError as error:
        report["refused"] = str(error)
    except Exception:
        report["error"] = traceback.format_exc()
    return report


@contextmanager
def listing_all_along(writer, folder):
    """Fill this host's cache with missing names and the sizes of half-written files."""
    seen, done = set(), threading.Event()

    def keep_listing():
        while not done.wait(0.02):
            try:
                seen.update(statuses(writer, folder, verify=False))
                # As `ls -lR` does.
                for path in folder.rglob("*"):
                    path.exists()
            except FileNotFoundError:
                continue
            except Exception:
                seen.add(traceback.format_exc())

    thread = threading.Thread(target=keep_listing)
    thread.start()
    try:
        yield seen
    finally:
        done.set()
        thread.join()


def slow_down_writes():
    """Leave each file half written for long enough that the other host sees it so."""
    write = os.pwrite
    os.pwrite = lambda *arguments: (time.sleep(0.05), write(*arguments))[1]


def on_each_host(folder):
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    slow_down_writes()
    found = {}
    for writer in WRITERS:
        found[writer] = {"unshared": attempt(writer, folder / "own" / writer, last=2)}
        shared = folder / "shared" / writer / "run"
        assert not shared.exists()
        dist.barrier()
        with listing_all_along(writer, shared) as seen:
            found[writer]["new"] = attempt(writer, shared, last=3)
        dist.barrier()
        found[writer]["relaunch"] = attempt(writer, shared, last=5)
        found[writer]["listed"] = sorted(seen)
        dist.barrier()
    (folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(found))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    (server := folder / "server").mkdir()
    with ExitStack() as stack:
        mounts = [stack.enter_context(caching_mount(server, folder / f"mount{n}")) for n in (0, 1)]
        hosts = stack.enter_context(two_hosts())
        hosts.mount(folder / "shared", mounts)
        hosts.mount(folder / "own", [folder / "disk0", folder / "disk1"])
        for job in hosts.torchrun("tests.hosts.test_two_hosts", folder):
            job.end()
    return folder


@pytest.fixture
def ranks(folder, writer):
    return [json.loads((folder / f"rank{rank}.json").read_text())[writer] for rank in (0, 1)]


def test_an_unshared_disk_is_refused_at_launch(ranks):
    for rank in ranks:
        assert rank["unshared"].keys() == {"refused"}, rank["unshared"]
        assert "not the folder that rank 0 writes to" in rank["unshared"]["refused"]


def test_a_new_run_on_caching_mounts(ranks):
    for rank in ranks:
        assert rank["new"] == {"restored": 0, "whole": True, "acknowledged": 3}


def test_a_listing_during_saves_finds_no_damage(ranks):
    for rank in ranks:
        assert "complete" in rank["listed"]
        assert set(rank["listed"]) <= {"complete", "incomplete"}


def test_an_immediate_relaunch_on_caching_mounts(ranks, folder, writer):
    for rank in ranks:
        assert rank["relaunch"] == {"restored": 3, "whole": True, "acknowledged": 5}
    assert set(statuses(writer, folder / "server" / writer / "run", verify=True)) == {"verified"}


@pytest.mark.parametrize("denied", ["rename", "delete"])
def test_a_mount_that_lacks_a_call_is_refused_at_launch(tmp_path, writer, denied):
    (server := tmp_path / "server").mkdir()
    with caching_mount(server, tmp_path / "mount", f"{denied}-deny") as mount:
        report = attempt(writer, mount / "run", last=2)
    assert report.keys() == {"refused"}, report


if __name__ == "__main__":
    on_each_host(Path(sys.argv[1]))
