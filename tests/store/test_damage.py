"""Damage is seen, said and fallen back from. Nothing else causes a fall back."""

import shutil
import time

import pytest
import torch

import checkpace
from checkpace import RestoreError
from tests.store.helpers import set_tensor
from tests.support.training import flip, folder_of, forge, frozen, shard_of, stamped


def restored(location, **options):
    with checkpace.Store(location, read_only=True) as store:
        step = store.restore(state := stamped(0), **options)
    assert frozen(state) == frozen(stamped(step))
    return step, " ".join(f"{finding.code}: {finding.message}" for finding in store.findings)


def resize(path, by):
    data = path.read_bytes()
    path.write_bytes(data[:by] if by < 0 else data + bytes(by))


SHARD, RECORD, MANIFEST = "rank-00000-000.safetensors", "rank-00000.json", "manifest.json"
DAMAGE = {
    "a bit of data": (lambda at: flip(at / SHARD), "does not match its checksum in bytes 0 to"),
    "a bit of header": (lambda at: flip(at / SHARD, 20), "does not match its checksum"),
    "a bit of record": (lambda at: flip(at / RECORD, 99), f"{RECORD} does not match"),
    "truncated": (lambda at: resize(at / SHARD, -1), "bytes, not"),
    "lengthened": (lambda at: resize(at / SHARD, 1), "bytes, not"),
    "no shard": (lambda at: (at / SHARD).unlink(), f"{SHARD} is missing"),
    "no record": (lambda at: (at / RECORD).unlink(), f"{RECORD} is missing"),
    "no manifest": (lambda at: (at / MANIFEST).unlink(), f"{MANIFEST} is missing"),
    "half a manifest": (lambda at: resize(at / MANIFEST, -99), "is not valid"),
    "deep manifest": (lambda at: (at / MANIFEST).write_text('{"x":' * 10**6), "is not valid"),
    "vast manifest": (lambda at: (at / MANIFEST).open("r+b").truncate(2**40), "over the limit"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_restore_falls_back_loudly(three, kind, caplog):
    harm, problem = DAMAGE[kind]
    harm(folder_of(three, 3))
    step, said = restored(three)
    assert step == 2
    assert said.startswith("fell_back: Fell back to step 2")
    assert problem in said
    assert problem in caplog.text
    listed = checkpace.checkpoints(three, verify=True).checkpoints
    assert [checkpoint.status for checkpoint in listed] == ["verified", "verified", "damaged"]


@pytest.mark.parametrize("kind", DAMAGE)
def test_when_none_verifies_there_is_no_fresh_start(three, kind):
    for step in (1, 2, 3):
        DAMAGE[kind][0](folder_of(three, step))
    state = stamped(0)
    with checkpace.Store(three) as store, pytest.raises(RestoreError, match="No checkpoint") as e:
        store.restore(state)
    assert not e.value.state_modified
    assert frozen(state) == frozen(stamped(0))


def test_a_bit_flipped_in_any_byte_of_a_manifest_is_seen(three):
    path = folder_of(three, 3) / MANIFEST
    for at in range(path.stat().st_size):
        for _ in range(2):
            data = bytearray(path.read_bytes())
            data[at] ^= 1 << at % 8
            path.write_bytes(data)
            status = checkpace.checkpoints(three, step=3).checkpoints[0].status
            assert status == ("complete" if _ else "damaged")


def test_a_failed_restore_says_that_it_changed_the_state(location):
    with checkpace.Store(location) as store:
        store.save(1, stamped(1, 5_000_000)).wait()
        flip(shard_of(location, 1), -500)
        with pytest.raises(RestoreError, match="partly overwritten") as caught:
            store.restore(state := stamped(0, 5_000_000))
    assert caught.value.state_modified
    assert set(state["a"].unique().tolist()) == {0, 1}


def test_the_fall_back_overwrites_what_the_damaged_one_left(location):
    with checkpace.Store(location) as store:
        store.save(1, stamped(1, 5_000_000))
        store.save(2, stamped(2, 5_000_000)).wait()
        flip(shard_of(location, 2))
        assert store.restore(state := stamped(0, 5_000_000)) == 1
    assert frozen(state) == frozen(stamped(1, 5_000_000))


def test_a_sound_part_can_be_taken_from_a_damaged_checkpoint(location):
    with checkpace.Store(location) as store:
        store.save(1, {"a": torch.ones(64), "b": torch.ones(5_000_000)}).wait()
        flip(shard_of(location, 1))
        assert store.restore(state := {"a": torch.zeros(64)}, skip="b") == 1
    assert state["a"].all()


def set_file(**fields):
    return lambda body: body["files"][0].update(fields)


@pytest.mark.parametrize(
    "change",
    [
        set_file(name="../../outside"),
        set_file(name="/etc/hostname"),
        set_file(name=f"{SHARD}/../{SHARD}"),
        set_file(name=RECORD),
        set_file(bytes=2**61),
        set_file(bytes=-1),
        set_tensor(shape=[2**40, 2**40]),
        set_tensor(shape=[2**40], chunks=[[0, 4096, [0], [2**40]]]),
        set_tensor(shape=[1] * 100),
        set_tensor(shape=[10**5], chunks=[[0, 4096, [n * 1000], [1000]] for n in range(100)]),
        set_tensor(chunks=[[9, 4096, [0], [1000]]]),
        set_tensor(chunks=[[0, 2**50, [0], [1000]]]),
        set_tensor(chunks=[[0, 4096, [1], [1000]]]),
        set_tensor(chunks=[[0, 4096, [0, 0], [500]], [0, 4096, [500], [500]]]),
        set_tensor(chunks=[]),
        lambda body: body.update(world_size=10**18),
        lambda body: body.pop("files"),
    ],
)
def test_a_manifest_with_a_right_checksum_and_wrong_contents(three, change):
    forge(folder_of(three, 3), change)
    step, said = restored(three)
    assert step == 2
    assert MANIFEST in said


def test_forging_alone_does_no_harm(three):
    forge(folder_of(three, 3), lambda body: body.update(added_later=1))
    assert restored(three) == (3, "")


def test_a_later_format_is_neither_passed_over_nor_pruned(three):
    forge(folder_of(three, 3), dict.clear, version=99)
    with checkpace.Store(three, keep=1) as store:
        with pytest.raises(RestoreError, match=r"format version 99.*Upgrade checkpace"):
            store.restore(stamped(0))
        store.restore(stamped(0), step=2)
        store.save(4, stamped(4))
    listed = checkpace.checkpoints(three).checkpoints
    assert [found.status for found in listed] == ["newer", "complete"]


def test_a_step_that_is_asked_for_is_the_only_one_tried(three):
    assert restored(three, step=1) == (1, "")
    flip(shard_of(three, 2))
    with pytest.raises(RestoreError, match="No checkpoint of step 2"):
        restored(three, step=2)
    with pytest.raises(RestoreError, match=r"no checkpoint of step 9\. It has: 3, 2 and 1"):
        restored(three, step=9)


def test_a_first_save_that_never_finished_is_no_checkpoint(location):
    with checkpace.Store(location) as store:
        assert store.restore(stamped(0)) is None
        store.save(1, stamped(1)).wait()
        (folder_of(location, 1) / MANIFEST).rename(folder_of(location, 1) / "incomplete")
        assert store.restore(stamped(0)) is None
    assert not store.findings


def test_one_checkpoint_copied_elsewhere_restores(three, tmp_path):
    shutil.copytree(folder_of(three, 2), tmp_path / "best")
    assert restored(tmp_path / "best") == (2, "")
    with pytest.raises(checkpace.InputError, match="is one checkpoint"):
        checkpace.Store(tmp_path / "best")


def test_a_reader_keeps_up_with_a_writer_that_prunes(location):
    with checkpace.Store(location, keep=1) as writer:
        writer.save(1, stamped(1)).wait()
        for step in range(2, 60):
            writer.save(step, stamped(step))
            time.sleep(step % 10 / 2000)
            found, said = restored(location)
            assert (found >= step - 1, said) == (True, "")
