"""What holds for the Store, a Run and both callbacks alike, under their default settings."""

import errno
import os
import re
import shutil
import time
from pathlib import Path

import pytest

import checkpace
from checkpace import DivergedError, InputError, RestoreError, SaveError
from tests.support.jobs import records
from tests.support.training import flip
from tests.support.writers import Job, at, beside, files_of, statuses, until_durable

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torch")]
PACED = ["run", "trainer", "lightning"]
every_writer = pytest.mark.parametrize("kind", ["store", *PACED])
every_paced_writer = pytest.mark.parametrize("kind", PACED)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


def steps(folder):
    return sorted(statuses(folder))


@every_writer
def test_a_divergence_stops_the_run_and_costs_no_good_checkpoint(folder, kind):
    job = Job(kind, folder, 200, at(7, Job.poison), options={"keep": 2})
    with pytest.raises(
        DivergedError, match=r"NaN in model.*weight.*last good checkpoint is step 6"
    ):
        job.run()
    assert job.step <= 12
    listed = statuses(folder, verify=True)
    assert (listed.pop(4), listed.pop(6), list(listed.values())) == (
        "verified",
        "verified",
        ["diverged"],
    )
    assert Job(kind, folder, 14, options={"keep": 2}).run().resumed == (0, 6)
    assert statuses(folder) == {12: "complete", 14: "complete"}


@every_writer
def test_an_infinity_in_the_optimizer_alone_is_a_divergence(folder, kind):
    def overflow(job):
        job.optimizer.state[job.model.weight]["exp_avg_sq"][1] = float("inf")

    with pytest.raises(DivergedError, match=r"an infinity in exp_avg_sq of model.*weight"):
        Job(kind, folder, 20, at(3, overflow)).run()


@pytest.mark.parametrize("kind", ["store", "trainer", "lightning"])
def test_a_diverged_checkpoint_is_restored_only_by_name(folder, kind):
    with pytest.raises(DivergedError, match="no good checkpoint yet"):
        Job(kind, folder, 2, at(2, Job.poison)).run()
    with pytest.raises(RestoreError, match="had diverged by step 2"):
        Job(kind, folder, 4).run()
    with pytest.raises(InputError, match="Step 2 had diverged"):
        checkpace.checkpoints(folder, rollback=2)
    job = Job(kind, folder, 4, resume_from=2)
    with pytest.raises(DivergedError):
        job.run()
    assert job.resumed == (0, 2)


@every_paced_writer
def test_history_reaches_back_an_hour_and_a_day_of_training(folder, kind, monkeypatch):
    """A step takes 20 minutes, and a week passes in the queue between the launches."""
    now, real = [0.0], time.monotonic

    def take_20_minutes(job):
        now[0] += 1200

    monkeypatch.setattr("checkpace._checkpoints.lineage.monotonic", lambda: real() + now[0])
    for last in (80, 160):
        Job(kind, folder, last, take_20_minutes).run()
        now[0] += 7 * 86400
    # Hours 52 and 53 begin at steps 156 and 159, and days 1 and 2 at steps 72 and 144.
    assert steps(folder) == [72, 144, 156, 158, 160]


@every_paced_writer
def test_a_keep_that_is_given_holds_no_history(folder, kind):
    Job(kind, folder, 10, options={"keep": 2}).run()
    assert steps(folder) == [8, 10]


@every_writer
def test_a_milestone_survives_a_relaunch_that_omits_keep_every(folder, kind):
    Job(kind, folder, 20, options={"keep": 1, "keep_every": "8 steps"}).run()
    Job(kind, folder, 26, options={"keep": 1}).run()
    assert steps(folder) == [2, 8, 16, 26]


@pytest.mark.parametrize("exits", [True, False])
@every_paced_writer
def test_a_launch_into_a_standing_notice_trains_and_prunes_nothing(folder, kind, exits, tmp_path):
    trained = Job(kind, folder, 4, options={"keep": 2}).run().model.weight.tolist()
    (stop := tmp_path / "STOP").touch()
    job = Job(kind, folder, 9, options={"keep": 1, "stop_file": stop, "exit_on_notice": exits})
    if exits:
        with pytest.raises(SystemExit, match="75"):
            job.run()
        assert job.step == 0
    else:
        job.run()
    assert (steps(folder), job.model.weight.tolist()) == ([2, 4], trained)
    assert records(folder / "ledger", "end")[-1]["how"] == "notice"


@pytest.mark.parametrize("kind", ["store", "run", "local tier", "mirror", "lightning"])
def test_a_rollback_sticks_and_deletes_nothing(folder, kind):
    Job(kind, folder, 8, launch=1, options={"keep": 4}).run()
    before = files_of(folder)
    checkpace.checkpoints(folder, rollback=4)
    assert before.items() <= files_of(folder).items()
    assert statuses(folder) == {2: "complete", 4: "complete", 6: "rolled_back", 8: "rolled_back"}
    if kind == "mirror":
        shutil.rmtree(folder)
    assert Job(kind, folder, 5, launch=2, options={"keep": 4}).run().resumed == (1, 4)
    assert Job(kind, folder, 6, launch=3, options={"keep": 4}).run().resumed == (2, 5)
    # It can be undone, for as long as the checkpoint is there.
    checkpace.checkpoints(folder, rollback=8)
    assert Job(kind, folder, 9, options={"keep": 4}).run().resumed == (1, 8)


def test_a_rollback_of_the_mirror_alone_reaches_the_folder(folder):
    Job("mirror", folder, 8, options={"keep": 4}).run()
    checkpace.checkpoints(beside(folder), rollback=4)
    assert Job("mirror", folder, 5).run().resumed == (0, 4)


def test_a_copy_of_a_folder_does_not_roll_back_the_originals_mirror(folder, tmp_path):
    Job("mirror", folder, 4).run()
    document = checkpace.checkpoints(shutil.copytree(folder, tmp_path / "copy"), rollback=2)
    assert [found.code for found in document.findings] == ["mirror_unchanged"]
    assert statuses(beside(folder)) == {2: "complete", 4: "complete"}


@every_writer
def test_a_rollback_stops_a_job_that_is_running(folder, kind):
    Job(kind, folder, 4).run()
    job = Job(kind, folder, 40, at(5, lambda job: checkpace.checkpoints(folder, rollback=2)))
    with pytest.raises(SaveError, match="rolled back"):
        job.run()
    assert Job(kind, folder, 3).run().resumed == (0, 2)


@pytest.mark.parametrize("kind", ["store", "mirror", "lightning"])
def test_a_resume_by_name_sticks_even_past_damage(folder, kind):
    Job(kind, folder, 8, launch=1, options={"keep": 9}).run()
    Job(kind, folder, 3, launch=2, resume_from=2, options={"keep": 9}).run()
    if kind == "mirror":
        shutil.rmtree(folder)
    assert Job(kind, folder, 5, launch=3, options={"keep": 9}).run().resumed == (2, 3)
    for place in (folder, beside(folder)):
        for pattern in ("checkpoint-[45]/*.safetensors", "checkpoint-[45]/*.ckpt", "*[45]-g3*/*s"):
            for path in place.glob(pattern):
                flip(path)
    assert Job(kind, folder, 4, options={"keep": 9}).run().resumed == (2, 3)


@pytest.mark.parametrize("kind", ["store", "run", "mirror", "lightning"])
def test_a_pin_outlives_pruning_and_a_new_save_of_its_step(folder, kind):
    Job(kind, folder, 4, launch=1, options={"keep": 2}).run()
    checkpace.checkpoints(folder, pin=4, rollback=2)
    Job(kind, folder, 4, launch=2, options={"keep": 1}).run()
    assert Job(kind, folder, 8, options={"keep": 1}).run().resumed == (2, 4)
    if kind == "mirror":
        shutil.rmtree(folder)
    checkpace.checkpoints(beside(folder) if kind == "mirror" else folder, rollback=4)
    assert Job(kind, folder, 5).run().resumed == (1, 4)


@pytest.mark.parametrize("kind", ["store", *PACED])
def test_another_experiment_is_refused_and_disturbs_nothing(folder, kind):
    def launch_another(job):
        until_durable(job)
        before = files_of(folder)
        for other, named in others.items():
            with pytest.raises((InputError, RestoreError), match=named):
                Job(kind, folder, 40, **dict([other])).run()
        assert files_of(folder) == before

    others = {("lr", 0.5): r"(lr|learning_rate) is 0.5 and was 0.01.*settings_from='script'"}
    if kind != "store":
        others["samples", 20] = "the data's length is 20 and was 16"
    if kind in ("store", "run"):
        others["width", 5] = r"weight is float32\[5\], and was saved as float32\[4\]"
    Job(kind, folder, 8, at(5, launch_another)).run()
    assert max(steps(folder)) == 8


@pytest.mark.parametrize(("source", "used"), [("script", 0.5), ("checkpoint", 0.01)])
@every_writer
def test_settings_from_says_whose_values_are_used(folder, kind, source, used):
    Job(kind, folder, 2).run()
    job = Job(kind, folder, 4, lr=0.5, options={"settings_from": source}).run()
    assert (job.resumed, job.optimizer.param_groups[0]["lr"]) == ((0, 2), pytest.approx(used))
    # Those values are the run's from here on.
    assert Job(kind, folder, 6, lr=used).run().resumed == (0, 4)


def fail_saves(monkeypatch, first, last):
    """Fail the syncs of these steps' checkpoints, with an error that is not retried at once."""

    def failing(descriptor):
        path = str(Path(f"/proc/self/fd/{descriptor}").readlink())
        match = re.search(r"/(?:step|checkpoint)-(\d+).*\.(safetensors|ckpt)$", path)
        if match and first <= int(match[1]) <= last:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        fsync(descriptor)

    fsync = os.fsync
    monkeypatch.setattr(os, "fsync", failing)


@every_paced_writer
def test_training_goes_on_through_an_outage(folder, kind, monkeypatch):
    fail_saves(monkeypatch, 9, 17)
    job = Job(kind, folder, 30, lambda job: time.sleep(0.02), options={"every": "8 steps"}).run()
    saved = [found["step"] for found in records(folder / "ledger", "saved")]
    assert (job.step, saved[0], saved[-1]) == (30, 8, 30)
    assert "save_failed" in {found["code"] for found in records(folder / "ledger", "finding")}
    assert 16 not in saved
    assert set(statuses(folder, verify=True).values()) == {"verified"}


@every_paced_writer
def test_an_outage_of_five_intervals_stops_the_job(folder, kind, monkeypatch):
    fail_saves(monkeypatch, 5, 100)
    job = Job(kind, folder, 100)
    with pytest.raises(SaveError, match=r"since step 4, and the work of 5 intervals.*Read-only"):
        job.run()
    assert 14 <= job.step <= 18
    assert steps(folder) == [2, 4]


@every_paced_writer
def test_the_last_save_and_a_notices_still_raise(folder, kind, monkeypatch, tmp_path):
    fail_saves(monkeypatch, 3, 100)
    with pytest.raises(SaveError, match="Step 4 was not saved"):
        Job(kind, folder, 4).run()

    def give_notice(job):
        (tmp_path / "STOP").touch()
        time.sleep(0.3)

    with pytest.raises(SaveError, match=r"^Step [34] was not saved"):
        Job(kind, folder, 50, give_notice, options={"stop_file": tmp_path / "STOP"}).run()


def test_a_mirror_that_is_down_for_a_while_does_not_end_training(folder):
    def during(job):
        time.sleep(0.1)
        if job.step == 3:
            until_durable(job)
            time.sleep(0.5)  # The mirror is pruned after that.
            beside(folder).rename(folder.with_name("away"))
            beside(folder).touch()
        if job.step == 7:
            beside(folder).unlink()
            folder.with_name("away").rename(beside(folder))

    Job("mirror", folder, 10, during, options={"ledger": folder / "ledger"}).run()
    assert max(steps(beside(folder))) == 10
    assert "save_failed" in {found["code"] for found in records(folder / "ledger", "finding")}


@every_writer
def test_a_location_that_cannot_rename_is_refused_at_launch(folder, kind, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(os, "replace", refuse)
    job = Job(kind, folder, 4)
    with pytest.raises(InputError, match="write, rename and delete"):
        job.run()
    assert job.step == 0


@every_paced_writer
def test_another_experiment_is_refused_even_before_the_first_save(folder, kind):
    def launch_another(job):
        with pytest.raises(InputError, match=r"is 0\.5 and was 0\.01"):
            Job(kind, folder, 40, lr=0.5).run()

    Job(kind, folder, 4, at(1, launch_another)).run()
    assert (max(steps(folder)), list(folder.rglob("asked-*"))) == (4, [])
    assert len(records(folder / "ledger", "launch")) == 1


@pytest.mark.parametrize("kind", ["run", "lightning"])
def test_a_launch_that_crashed_before_any_save_binds_no_other(folder, kind):
    with pytest.raises(ZeroDivisionError):
        Job(kind, folder, 4, lambda job: 1 / 0).run()
    assert Job(kind, folder, 4, lr=0.5).run().step == 4
