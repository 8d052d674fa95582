"""A fast local tier in front of the durable one."""

import shutil

import pytest

import checkpace
from checkpace import RestoreError, SaveError
from tests.store.helpers import steps
from tests.support.training import flip, folder_of, frozen, shard_of, stamped


@pytest.fixture
def fast(tmp_path, location):
    """The local tier's folder, after the steps 1 to 3."""
    with checkpace.Store(location, local=tmp_path / "fast", keep=2) as store:
        for step in (1, 2, 3):
            store.save(step, stamped(step))
    (folder,) = (tmp_path / "fast").iterdir()
    return folder


def restored(location, fast):
    with checkpace.Store(location, local=fast.parent) as store:
        step = store.restore(state := stamped(0))
    assert frozen(state) == frozen(stamped(step or 0))
    return step, [finding.code for finding in store.findings]


def test_both_tiers_are_written_and_pruned(location, fast):
    assert (steps(location), steps(fast)) == ([2, 3], [3])
    assert shard_of(location, 3).read_bytes() == shard_of(fast, 3).read_bytes()


def test_the_local_copy_is_the_one_read(location, fast):
    flip(shard_of(location, 3))
    assert restored(location, fast) == (3, [])


@pytest.mark.parametrize("file", ["rank-00000-000.safetensors", "manifest.json"])
def test_a_damaged_local_copy_loses_nothing(location, fast, file):
    flip(folder_of(fast, 3) / file, -9)
    assert restored(location, fast) == (3, ["local_tier_damaged"])


def test_both_copies_damaged(location, fast):
    flip(shard_of(fast, 3))
    flip(shard_of(location, 3))
    assert restored(location, fast) == (2, ["fell_back"])


def test_a_new_machine(location, fast):
    shutil.rmtree(fast.parent)
    assert restored(location, fast) == (3, [])


def test_a_stale_local_tier(location, fast):
    with checkpace.Store(location) as store:
        store.save(4, stamped(4))
    assert restored(location, fast) == (4, [])


def test_the_only_copy_is_local(location, fast):
    for step in (2, 3):
        shutil.rmtree(folder_of(location, step))
    assert restored(location, fast) == (3, [])
    flip(shard_of(fast, 3))
    with pytest.raises(RestoreError, match="never mirrored"):
        restored(location, fast)


def test_a_deleted_run_does_not_come_back(location, fast):
    shutil.rmtree(location)
    assert restored(location, fast) == (None, ["local_tier_stale"])
    with checkpace.Store(fast, read_only=True) as store:
        assert store.restore(stamped(0)) == 3


def test_another_job_does_not_see_it(tmp_path, fast):
    assert restored(tmp_path / "other job", fast) == (None, [])


def test_a_save_that_was_not_mirrored_is_not_done_but_restores(location, fast):
    with checkpace.Store(location, local=fast.parent) as store:
        location.rename(away := location.with_name("away"))
        location.touch()
        for step in (4, 5):
            with pytest.raises(SaveError):
                store.save(step, stamped(step)).wait()
    location.unlink()
    away.rename(location)
    assert steps(fast) == [5]
    assert restored(location, fast) == (5, [])


def test_a_failing_local_tier_does_not_stop_the_save(location, fast):
    shutil.rmtree(fast)
    fast.touch()
    with checkpace.Store(location, local=fast.parent) as store:
        assert store.restore(stamped(0)) == 3
        store.save(4, stamped(4)).wait()
    assert [finding.code for finding in store.findings] == ["local_tier_failed"]
    assert steps(location) == [2, 3, 4]


def test_an_old_writer_leaves_nothing_in_its_local_tier(location, fast):
    old = checkpace.Store(location, local=fast.parent)
    with checkpace.Store(location) as new:
        new.save(4, stamped(4))
    with pytest.raises(SaveError, match="newer writer"):
        old.save(4, stamped(4)).wait()
    assert steps(fast) == [3]
