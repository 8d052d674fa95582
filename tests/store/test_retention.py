import shutil
from datetime import UTC, datetime, timedelta

import pytest

import checkpace
from checkpace import InputError
from tests.store.helpers import steps
from tests.support.training import flip, folder_of, forge, shard_of, stamped


def save_all(location, numbers, **options):
    with checkpace.Store(location, **options) as store:
        store.restore(stamped(0))
        for step in numbers:
            store.save(step, stamped(step))
    return steps(location)


def test_all_are_kept_unless_asked(location):
    assert save_all(location, range(5)) == [0, 1, 2, 3, 4]


def test_the_last_few_across_launches(three):
    assert save_all(three, [], keep=1) == [1, 2, 3]
    assert save_all(three, [4], keep=2) == [3, 4]
    assert len(list(three.glob("writer-*"))) == 1


def test_a_step_saved_twice_counts_once(location):
    with checkpace.Store(location, keep=2) as store:
        for step, value in [(1, 1), (2, 2), (2, 9)]:
            store.save(step, stamped(value))
        store.restore(state := stamped(0))
    assert (steps(location), state["step"]) == ([1, 2], 9)


def test_one_for_each_thousand_steps(location):
    kept = save_all(location, range(400, 4001, 400), keep=2, keep_every="1,000 steps")
    assert kept == [400, 1200, 2000, 3200, 3600, 4000]


def test_one_for_each_day(location):
    save_all(location, range(6))
    for step, hours in enumerate([1, 23, 25, 30, 47, 100]):
        then = datetime(2020, 1, 1, tzinfo=UTC) + timedelta(hours=hours)
        forge(folder_of(location, step), lambda body, t=then: body.update(saved_at=t.isoformat()))
    assert save_all(location, [6, 7, 8], keep=1, keep_every="1d") == [0, 2, 5, 6, 8]


def test_a_damaged_checkpoint_is_not_counted(three):
    shard_of(three, 3).unlink()
    assert save_all(three, [4], keep=2) == [2, 3, 4]
    assert save_all(three, [5], keep=2) == [4, 5]


def test_a_later_launch_knows_of_a_wrong_checksum(three):
    flip(shard_of(three, 3))
    assert save_all(three, [4]) == [1, 2, 3, 4]
    assert save_all(three, [5], keep=3) == [2, 3, 4, 5]


def test_a_repaired_checkpoint_counts_again(three):
    for status in ("damaged", "complete"):
        flip(shard_of(three, 3))
        save_all(three, [])
        assert checkpace.checkpoints(three).checkpoints[-1].status == status


def test_a_job_that_forgot_to_restore_loses_nothing(location):
    save_all(location, [100, 200])
    with checkpace.Store(location, keep=1) as store:
        store.save(1, stamped(1))
        store.save(2, stamped(2))
    assert steps(location) == [2, 100, 200]
    assert [finding.code for finding in store.findings] == ["not_resumed"]
    assert "holds step 200" in store.findings[0].message


def test_after_a_rollback_the_new_line_is_the_newest(three):
    with checkpace.Store(three, keep=1) as store:
        store.restore(stamped(0), step=1)
        store.save(2, stamped(20))
        assert store.restore(state := stamped(0)) == 2
    assert (state["step"], store.findings) == (20, [])
    assert save_all(three, [4], keep=1) == [4]


def test_only_its_own_files_are_deleted(three, tmp_path):
    first, second, third = (folder_of(three, step) for step in (1, 2, 3))
    shutil.copytree(first, three / f"{first.name}-copy")
    second.rename(tmp_path / "archive")
    second.symlink_to(tmp_path / "archive")
    (first / "notes").mkdir()
    for name in ("step-5/manifest.json", f"{first.name}/notes/manifest.json", "writer-x"):
        (three / name).parent.mkdir(exist_ok=True)
        (three / name).write_text("mine")
    (first / "config.json").write_text("mine")
    before = set(tmp_path.rglob("*"))
    ours = {third, *third.iterdir(), *first.glob("rank-*"), first / "manifest.json"}
    ours |= set(three.glob("writer-g*"))
    with checkpace.Store(three, keep=1) as store:
        store.restore(stamped(0))
        store.save(4, stamped(4))
    assert before - set(tmp_path.rglob("*")) == ours
    assert [checkpoint.step for checkpoint in checkpace.checkpoints(three).checkpoints] == [2, 4]


def test_debris_is_cleared_even_when_all_are_kept(three):
    (folder_of(three, 3) / "manifest.json").rename(folder_of(three, 3) / "incomplete")
    assert save_all(three, [4]) == [1, 2, 4]


def test_a_large_checkpoint_is_retired_at_once_and_freed_soon_after(location):
    with checkpace.Store(location, keep=1) as store:
        for step in (1, 2):
            store.save(step, stamped(step, 10_000_000)).wait()
        assert len(list(location.glob("*/manifest.json"))) == 1
        store.wait()
        assert steps(location) == [2]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"keep": 0}, "keep '0' is out of range"),
        ({"keep": 1.5}, "not a whole number"),
        ({"keep_every": "1d"}, "Give keep too"),
        ({"keep": 1, "keep_every": 1000}, "has no unit"),
        ({"keep": 1, "keep_every": "often"}, "not a duration"),
        ({"storage_options": {"region": "x"}}, "is a folder"),
        ({"timeout": "5"}, "not a duration"),
    ],
)
def test_bad_options_fail_at_construction(location, options, problem):
    with pytest.raises(InputError, match=problem):
        checkpace.Store(location, **options)


def test_a_rerun_of_the_same_step_does_not_replace_the_trained_one(location):
    save_all(location, [100])
    with checkpace.Store(location, keep=1) as store:
        store.save(100, stamped(0))
    assert steps(location) == [100, 100]
    assert [finding.code for finding in store.findings] == ["not_resumed"]


def test_a_fall_back_stays_on_the_line_that_was_chosen(location):
    save_all(location, [200, 300])
    with checkpace.Store(location) as store:
        store.restore(stamped(0), step=200)
        store.save(210, stamped(210)).wait()
        flip(shard_of(location, 210))
        assert store.restore(stamped(0)) == 200
