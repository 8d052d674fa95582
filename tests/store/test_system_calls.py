"""What reaches the kernel, and what happens when the kernel says no."""

import os
import re
import shutil
import subprocess

import pytest
import torch

import checkpace
from benchmarks.soak import KEEP, soak
from checkpace import RestoreError, SaveError
from tests.store.helpers import steps
from tests.support.processes import call
from tests.support.services import require
from tests.support.training import frozen, shard_of, stamped

pytestmark = pytest.mark.slow


@pytest.fixture
def strace(tmp_path):
    require(shutil.which("strace"), "strace is not installed")
    return ["strace", "-f", "--seccomp-bpf", "-y", "-qq", "-s0", "-o", tmp_path / "trace"]


def two_saves(location):
    with checkpace.Store(location, keep=1) as store:
        for step in (1, 2):
            store.save(step, {"a": stamped(step, 10_000_000), "b": torch.ones(51_000_000)}).wait()
            (location.parent.parent / f"acknowledged{step}").mkdir(exist_ok=True)


def calls(trace):
    """Each successful call's name, text, and the lines on which it began and returned."""
    begun = {}
    for number, line in enumerate(trace.read_text().splitlines()):
        thread, text = line.split(maxsplit=1)
        if text.endswith("<unfinished ...>"):
            begun[thread] = (number, text)
            continue
        start, head = begun.pop(thread) if text.startswith("<...") else (number, "")
        if re.search(r"= \d+[^=]*$", text):
            yield (head + text).partition("(")[0], head + text, start, number


@pytest.mark.parametrize("ranks", [None, 2])
def test_the_order_of_writes_syncs_and_renames(strace, tmp_path, ranks):
    location = tmp_path / "new" / "checkpoints"
    watched = "trace=write,pwrite64,fsync,fcntl,/^(rename|link|unlink|mkdir|open)"
    call(two_saves, location, ranks=ranks, under=[*strace, "-e", watched])
    traced = [made for made in calls(tmp_path / "trace") if str(tmp_path) in made[1]]

    def spans(name, pattern):
        found = [
            (a, b) for n, text, a, b in traced if re.match(name, n) and re.search(pattern, text)
        ]
        assert found, (name, pattern)
        return found

    def synced_between(pattern, after, before):
        return any(after < start and end < before for start, end in spans("fsync", pattern))

    for step in (1, 2):
        folder = rf"/step-0+{step}-[^/>\"]*"
        renamed = spans("rename", rf"{folder}/manifest.json")[0]
        done = spans("mkdir", f"acknowledged{step}")[0][0]
        files = {m[0] for _, text, *_ in traced if (m := re.search(rf"{folder}/rank[^>\"]*", text))}
        assert len(files) >= 3
        for file in files:
            # A link fills the file that it names last.
            filled = spans("write|pwrite|link", rf"{file}(?!.*/rank)")[-1][1]
            assert synced_between(file, filled, renamed[0])
            assert synced_between(f"{folder}>", spans("open", file)[0][1], renamed[0])
        draft = next(text for _, text, start, _ in traced if start == renamed[0])
        draft = re.search(r"\.checkpace-\w+", draft)[0]
        assert synced_between(draft, spans("write", draft)[-1][1], renamed[0])
        assert synced_between(f"{folder}>", renamed[1], done)
        assert synced_between("/checkpoints>", spans("mkdir", folder)[0][1], done)
        marked = spans("rename", f"{folder}/incomplete")[0][1]
        assert synced_between(f"{folder}>", marked, spans("open", f"{folder}/rank")[0][0])
    first_done = spans("mkdir", "acknowledged1")[0][0]
    assert synced_between("/new>", spans("mkdir", '/checkpoints"')[0][1], first_done)
    assert synced_between(f"{tmp_path}>", spans("mkdir", '/new"')[0][1], first_done)
    # The old checkpoint goes only after the new one is durable, and its manifest goes first.
    retired = spans("unlink", "/step-0+1-.*manifest")[0]
    assert synced_between(f"{folder}>", renamed[1], retired[0])
    assert synced_between("/step-0+1-[^/]*>", retired[1], spans("unlink", "/step-0+1-.*rank")[0][0])
    assert spans("fcntl", "safetensors.*O_DIRECT")
    # The unchanged tensor has a file to itself, which the second save links.
    assert spans("link", "/step-0+1-.*safetensors.*/step-0+2-")


def restore_through_errors(location):
    with checkpace.Store(location, read_only=True, retry_for="2s") as store:
        try:
            print(store.restore(stamped(0)), store.findings)
        except RestoreError as error:
            print(error)


@pytest.mark.parametrize(("when", "said"), [("1..3", "3 []"), ("1+", "Input/output error")])
def test_a_read_error_is_retried_and_never_a_fall_back(strace, three, when, said):
    fail = [
        "-P",
        shard_of(three, 3),
        "-e",
        "trace=/preadv",
        "-e",
        f"inject=/preadv:error=EIO:when={when}",
    ]
    assert said in call(restore_through_errors, three, under=strace + fail).stdout
    assert "INJECTED" in (three.parent / "trace").read_text()


def save_through_errors(location):
    with checkpace.Store(location, retry_for="5s") as store:
        print(store.save(4, stamped(4)).wait().retries)


def test_a_failed_sync_writes_the_file_again(strace, three):
    # The count is for each thread, so every file's first sync fails.
    fail = ["-e", "trace=pwrite64,fsync", "-e", "inject=fsync:error=EIO:when=1"]
    assert int(call(save_through_errors, three, under=strace + fail).stdout) >= 1
    lines = (three.parent / "trace").read_text().splitlines()
    shard = [re.search(r"write|fsync", line)[0] for line in lines if "safetensors" in line]
    assert re.fullmatch("((write)+fsync){2}", "".join(shard))
    assert checkpace.checkpoints(three, verify=True).checkpoints[-1].status == "verified"


def fill_a_disk(folder):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=10m", "none", folder], check=True)
    with checkpace.Store(folder, keep=1) as store:
        store.save(1, stamped(1, 1_500_000)).wait()
        used = os.statvfs(folder).f_bfree
        with pytest.raises(SaveError, match=r"safetensors: No space left on device"):
            store.save(2, stamped(2, 1_500_000)).wait()
        assert (steps(folder), os.statvfs(folder).f_bfree) == ([1], used)
        assert store.restore(state := stamped(0, 1_500_000)) == 1
        assert frozen(state) == frozen(stamped(1, 1_500_000))
        store.save(3, stamped(3)).wait()
    assert steps(folder) == [3]


def use_ramfs(folder):
    subprocess.run(["mount", "-t", "ramfs", "none", folder], check=True)
    with pytest.raises(OSError, match="Invalid argument"):
        os.open(folder / "direct", os.O_CREAT | os.O_DIRECT)
    with checkpace.Store(folder) as store:
        store.save(1, stamped(1, 3_000_000))
        store.restore(state := stamped(0, 3_000_000))
    assert frozen(state) == frozen(stamped(1, 3_000_000))


@pytest.mark.parametrize("scenario", [fill_a_disk, use_ramfs])
def test_a_full_disk_and_one_without_direct_io(own_mounts, tmp_path, scenario):
    call(scenario, tmp_path, under=own_mounts)


@pytest.mark.parametrize("ranks", [1, 2])
def test_kills_at_random_moments(tmp_path, ranks):
    counts = soak(tmp_path, ranks, kills=30, late=16)
    assert (counts["torn"], counts["lost"], counts["damaged"]) == (0, 0, 0)
    assert counts["kills in mid-save"] > 0
    assert counts["saves"] >= 16
    assert counts["most folders"] <= KEEP + 4
