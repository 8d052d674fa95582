"""Unchanged tensors are written once, and every checkpoint stays whole and has a fallback."""

import errno
import itertools
import os
import shutil
import subprocess

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import checkpace
from checkpace._core.locations import open_location
from tests.store.helpers import steps
from tests.support.object_stores import BUCKET
from tests.support.processes import call
from tests.support.training import flip, folder_of, frozen, shard_of

CHANGED_BYTES = 4 * 16 * 512 * 4


def adapted(*, freeze=True, seed=0):
    """Build 4 MB of base weights, each followed by a small adapter."""
    torch.manual_seed(seed)
    model = nn.Module()
    model.body = nn.ModuleList(
        nn.ParameterDict({"base": torch.randn(512, 512), "lora": torch.randn(16, 512)})
        for _ in range(4)
    )
    for layer in model.body:
        layer["base"].requires_grad_(not freeze)
    return {"model": model}


@torch.no_grad()
def update(state, part="lora"):
    for layer in state["model"].body:
        layer[part].add_(1)


def inodes(folder):
    """Give each file's size. Its time tells it from a deleted file whose inode it has taken."""
    files = [path.stat() for path in folder.rglob("*") if path.is_file()]
    return {(file.st_ino, file.st_mtime_ns): file.st_size for file in files}


def new_bytes(store, location, step, state):
    """Train and save a step, and return the size of the files that are new on the disk."""
    update(state)
    before = inodes(location)
    result = store.save(step, state).wait()
    store.wait()
    after = inodes(folder_of(location, step))
    manifest = (folder_of(location, step) / "manifest.json").stat().st_size
    written = sum(size for inode, size in after.items() if inode not in before)
    assert written == result.bytes - result.reused_bytes + manifest
    return written


def assert_restores(location, state, step, **options):
    fresh = adapted(seed=1)
    with checkpace.Store(location, read_only=True) as store:
        assert store.restore(fresh, **options) == step
    assert frozen(fresh) == frozen(state)


@pytest.mark.parametrize(
    ("keep", "freeze", "first_small"), [(2, True, 3), (None, True, 3), (1, True, 2), (2, False, 5)]
)
def test_a_save_writes_little_more_than_what_changed(location, tmp_path, keep, freeze, first_small):
    state = adapted(freeze=freeze)
    with checkpace.Store(location, keep=keep) as store:
        written = [new_bytes(store, location, step, state) for step in range(1, 8)]
    assert max(written[first_small - 1 :]) < 1.5 * CHANGED_BYTES
    shutil.move(folder_of(location, 7), tmp_path / "alone")
    shutil.rmtree(location)
    assert_restores(tmp_path / "alone", state, 7)


def test_a_relaunch_takes_files_from_the_launch_before(location):
    for step in (1, 2, 3, 4):
        with checkpace.Store(location, keep=2) as store:
            store.restore(state := adapted())
            written = new_bytes(store, location, step, state)
        assert (written < 1.5 * CHANGED_BYTES) == (step > 2)
    assert_restores(location, state, 4)


@pytest.mark.parametrize("relaunch", [False, True])
def test_one_changed_number_in_a_frozen_tensor_is_saved(location, relaunch):
    state = adapted()
    store = checkpace.Store(location, keep=2)
    for step in range(1, 9):
        if step == 4:
            if relaunch:
                store.close()
                (store := checkpace.Store(location, keep=2)).restore(state)
            state["model"].body[2]["base"].data[-1, -1] = 7
        written = new_bytes(store, location, step, state)
        assert_restores(location, state, step)
    store.close()
    assert written < 1.5 * CHANGED_BYTES
    assert not store.findings


def test_a_tensor_that_needs_no_gradient_and_keeps_changing_is_moved_out(location):
    state = adapted()
    state["model"].requires_grad_(False)
    with checkpace.Store(location, keep=2) as store:
        written = [new_bytes(store, location, step, state) for step in range(1, 7)]
    assert max(written[4:]) < 1.5 * CHANGED_BYTES
    assert_restores(location, state, 6)


@pytest.mark.parametrize(
    "options", [{"keep": 2}, {"keep": 3}, {"keep": 1, "keep_every": "4 steps"}], ids=str
)
def test_no_file_is_in_every_kept_checkpoint(location, options):
    state = adapted()
    with checkpace.Store(location, **options) as store:
        for step in (1, 2, 3, 4, 4, 4, 5, 6, 7, 8, 9):
            update(state)
            store.save(step, state)
            store.wait()
            kept = [inodes(folder).keys() for folder in location.glob("step-*")]
            assert len(kept) == 1 or not set.intersection(*map(set, kept))


def test_damage_falls_back_and_is_not_passed_on(location):
    state = adapted()
    with checkpace.Store(location, keep=3) as store:
        for step in (1, 2, 3, 4):
            new_bytes(store, location, step, state)
        before = {"model": adapted()["model"]}
        before["model"].load_state_dict(state["model"].state_dict())
        new_bytes(store, location, 5, state)
        flip(shard_of(location, 5), 2_000_000)
        assert_restores(location, before, 4)
        for step in (6, 7):
            new_bytes(store, location, step, state)
            assert_restores(location, state, step)
    assert {finding.code for finding in store.findings} == {"unchanged_file_damaged"}


@pytest.mark.parametrize("code", [errno.EPERM, errno.EMLINK])
def test_files_are_written_where_links_fail(location, monkeypatch, code):
    link = os.link

    def refuse(source, target):
        if "safetensors" not in str(source):
            return link(source, target)
        if code == errno.EMLINK:
            # An NFS server can make the link, and its reply can still be an error.
            link(source, target)
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "link", refuse)
    state = adapted()
    with checkpace.Store(location) as store:
        assert min(new_bytes(store, location, step, state) for step in range(1, 5)) > 4e6
    assert {c.status for c in checkpace.checkpoints(location, verify=True).checkpoints} == {
        "verified"
    }


def test_the_local_tier_has_links_of_its_own(location, tmp_path):
    state, seen = adapted(), []
    with checkpace.Store(location, keep=2, local=tmp_path / "fast") as store:
        for step in (1, 2, 3):
            written = new_bytes(store, location, step, state)
            (mirror,) = (tmp_path / "fast").iterdir()
            assert not inodes(mirror).keys() & inodes(location).keys()
            seen.append(inodes(mirror).items())
    assert written < 1.5 * CHANGED_BYTES
    assert all(any(size > 4e6 for _, size in a & b) for a, b in itertools.pairwise(seen))
    assert_restores(mirror, state, 3)


def save_on_a_small_disk(folder):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=10m", "none", folder], check=True)
    state = adapted()
    with checkpace.Store(folder, keep=4) as store:
        for step in range(1, 8):
            new_bytes(store, folder, step, state)
    assert (steps(folder), store.findings) == ([4, 5, 6, 7], [])


@pytest.mark.slow
def test_linked_checkpoints_fit_where_whole_ones_would_not(own_mounts, tmp_path):
    call(save_on_a_small_disk, tmp_path, under=own_mounts)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_bucket_copies_and_notices_a_replaced_object(request, scheme):
    request.getfixturevalue(scheme)
    url, state = f"{scheme}://{BUCKET}/unchanged", adapted()
    with checkpace.Store(url, keep=1) as store:
        for step in (1, 2, 3):
            update(state)
            result = store.save(step, state).wait()
        assert result.bytes - result.reused_bytes < 1.5 * CHANGED_BYTES
        store.wait()
        assert_restores(url, state, 3)
        bucket = open_location(url)
        shard = f"{max(bucket.entries().folders)}/rank-00000-000.safetensors"
        bucket.put(shard, bucket.get(shard)[:-4] + b"oops")
        assert store.save(4, state).wait().reused_bytes == 0
    assert [finding.code for finding in store.findings] == ["unchanged_file_damaged"]
    assert_restores(url, state, 4)


def save_on_two_ranks(location):
    for name, freeze in (("sharded", True), ("replicated", False)):
        state = adapted(freeze=freeze)
        if name == "sharded":
            mesh = init_device_mesh("cpu", (2,))
            fully_shard(state["model"], mesh=mesh)
        with checkpace.Store(location / name, keep=2) as store:
            for step in range(1, 7):
                update(state)
                result = store.save(step, state).wait()
        assert result.bytes - result.reused_bytes < 2 * CHANGED_BYTES


@pytest.mark.slow
def test_each_rank_reuses_its_own_files(location):
    call(save_on_two_ranks, location, ranks=2)
    state = adapted()
    for _ in range(6):
        update(state)
    for name in ("sharded", "replicated"):
        assert_restores(location / name, state, 6)
