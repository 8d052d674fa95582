"""One writer at a time, one save at a time, and errors that reach the caller."""

import multiprocessing
import shutil
import time
from pathlib import Path

import pytest

import checkpace
from checkpace import InputError, SaveError
from tests.store.helpers import steps
from tests.support.processes import call
from tests.support.training import flip, folder_of, frozen, stamped


def test_an_old_writer_can_neither_commit_nor_prune(location):
    old = checkpace.Store(location, keep=1)
    old.save(1, stamped(1)).wait()
    with checkpace.Store(location) as new:
        assert new.restore(stamped(0)) == 1
        new.save(2, stamped(2)).wait()
        with pytest.raises(SaveError, match="A newer writer has opened"):
            old.save(6, stamped(6)).wait()
    assert steps(location) == [1, 2]


def test_a_job_that_wakes_before_its_first_save_cannot_shut_out_its_relaunch(location):
    with checkpace.Store(location) as hung, checkpace.Store(location) as relaunch:
        relaunch.save(1, stamped(1)).wait()
        with pytest.raises(SaveError, match="A newer writer"):
            hung.save(9, stamped(9)).wait()
        assert relaunch.save(2, stamped(2)).wait().step == 2


def test_a_writer_overtaken_in_mid_save_leaves_its_successor_the_newest(location):
    refused = 0
    for step in range(2, 60, 2):
        with checkpace.Store(location, keep=1) as old:
            old.restore({"a": None, "b": None, "step": None})
            with checkpace.Store(location, keep=1) as new:
                new.restore({"a": None, "b": None, "step": None})
                save = old.save(step, stamped(step, 200_000 * (step % 7)))
                time.sleep(step % 5 / 200)
                new.save(step + 1, stamped(step + 1))
            if error := save.exception():
                refused += 1
                assert "A newer writer" in str(error)
        newest = checkpace.checkpoints(location, verify=True).checkpoints[-1]
        assert (newest.step, newest.status) == (step + 1, "verified")
    assert refused


def test_looking_changes_nothing(three):
    flip(folder_of(three, 3) / "rank-00000.json")
    with checkpace.Store(three) as writer:
        before = set(three.rglob("*"))
        with checkpace.Store(three, read_only=True) as reader:
            assert reader.restore(stamped(0)) == 2
            with pytest.raises(InputError, match="read_only=True"):
                reader.save(9, {})
        checkpace.checkpoints(three, verify=True)
        assert set(three.rglob("*")) == before
        assert writer.save(4, stamped(4)).wait().step == 4


def test_checkpoints_copied_without_their_marker_stay_the_older_ones(three, tmp_path):
    with checkpace.Store(three) as store:
        store.save(4, stamped(4))
    shutil.copytree(three, tmp_path / "copy", ignore=shutil.ignore_patterns("writer-*"))
    with checkpace.Store(tmp_path / "copy") as store:
        store.save(5, stamped(5))
        assert store.restore(stamped(0)) == 5


def test_a_save_waits_for_the_one_before_it(location):
    with checkpace.Store(location) as store:
        first = store.save(1, stamped(1, 20_000_000))
        assert not first.cancel()
        second = store.save(2, stamped(2))
        assert first.done()
    saved = second.wait()
    assert saved.bytes == sum(file.stat().st_size for file in folder_of(location, 2).glob("rank*"))
    assert (saved.step, saved.retries) == (2, 0)
    assert saved.blocked_s > saved.lag_s / 100 > 0


def broken(location):
    """A store whose next save fails in the background, and a function that repairs it."""
    store = checkpace.Store(location)
    location.rename(away := location.with_name("away"))
    location.touch()
    return store, lambda: (location.unlink(), away.rename(location))


@pytest.mark.parametrize("then", ["save", "restore", "wait", "close"])
def test_an_error_that_nobody_waited_for_is_raised_once(location, then, caplog):
    store, repair = broken(location)
    store.save(1, stamped(1))
    arguments = {"save": (2, stamped(2)), "restore": (stamped(0),)}.get(then, ())
    with pytest.raises(SaveError, match=r"Step 1 was not saved: .*checkpoints: Not a directory"):
        getattr(store, then)(*arguments)
    assert "Step 1 was not saved" in caplog.text
    repair()
    if then != "close":
        assert store.save(3, stamped(3)).wait().step == 3
    store.close()


@pytest.mark.parametrize(("leaving", "raised"), [(KeyError, KeyError), (SystemExit, SaveError)])
def test_leaving_the_block_with_a_failed_save(location, leaving, raised):
    def loop():
        with broken(location)[0] as store:
            store.save(1, stamped(1))
            raise leaving

    with pytest.raises(raised, match="Step 1 was not saved"):
        loop()


def test_a_closed_store_and_a_call_from_inside_a_save(location):
    class Reentrant:
        def state_dict(self):
            return store.save(1, {})

        load_state_dict = state_dict

    with checkpace.Store(location) as store, pytest.raises(InputError, match="only set a flag"):
        store.save(1, {"part": Reentrant()})
    with pytest.raises(InputError, match="closed"):
        store.save(1, {})


def save_and_leave(location):
    checkpace.Store(location).save(1, stamped(1, 20_000_000))


def test_a_script_that_just_ends_finishes_its_save(location):
    call(save_and_leave, location)
    assert checkpace.checkpoints(location, verify=True).checkpoints[0].status == "verified"


@pytest.mark.parametrize("where", ["", None, "az://bucket", "s3://", Path("s3://bucket/run")])
def test_what_is_no_location_is_not_taken_for_a_folder(where, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="is not a location"):
        checkpace.Store(where)
    assert not list(tmp_path.iterdir())


def test_a_relative_location_stays_put(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with checkpace.Store("runs/é 1") as store:
        monkeypatch.chdir(tmp_path / "runs")
        store.save(1, stamped(1))
    assert steps(tmp_path / "runs/é 1") == [1]


def test_a_rank_that_has_not_joined_the_others_is_refused(location, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    with pytest.raises(InputError, match="after init_process_group"):
        checkpace.Store(location)
    with checkpace.Store(location, distributed=False) as store:
        store.save(1, stamped(1))
        store.restore(state := stamped(0))
    assert frozen(state) == frozen(stamped(1))


def test_a_process_forked_in_mid_save_can_exit(location):
    with checkpace.Store(location) as store:
        store.save(1, stamped(1, 20_000_000))
        child = multiprocessing.get_context("fork").Process(target=int)
        child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
