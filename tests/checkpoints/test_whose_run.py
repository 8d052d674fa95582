"""Which relaunches are another run's, which are ordinary, and what each may touch."""

import os
import sys
import time

import pytest
import torch
from torch.optim import lr_scheduler as schedules
from torch.utils.data import DataLoader

from checkpace import InputError, Run, Store, checkpoints
from tests.support.training import stamped
from tests.support.writers import Job, Model, at, statuses, until_durable

SCHEDULES = {
    "cosine": lambda o, n: schedules.CosineAnnealingLR(o, n),
    "one cycle": lambda o, n: schedules.OneCycleLR(o, 0.1, total_steps=n),
    "steps": lambda o, n: schedules.MultiStepLR(o, [n // 8, n // 2]),
    "warm-up first": lambda o, n: schedules.SequentialLR(
        o, [schedules.LinearLR(o, 0.1, total_iters=2), schedules.CosineAnnealingLR(o, n)], [2]
    ),
    "chained": lambda o, n: schedules.ChainedScheduler(
        [schedules.ExponentialLR(o, 0.9), schedules.LinearLR(o, 0.1, total_iters=n)]
    ),
}


def rates(folder, steps, schedule, length, lr=0.1, **options):
    """Train, and give the rate of each step that this launch took."""
    model = torch.nn.Linear(2, 1)
    groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": lr / 2}]
    optimizer = torch.optim.AdamW(groups, lr)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule(optimizer, length)}
    used = {}
    with Run(folder, state, every="1h", **options) as run:
        for step in run.steps(steps):
            used[step] = [group["lr"] for group in optimizer.param_groups]
            optimizer.step()
            state["schedule"].step()
    return used


@pytest.mark.parametrize("name", SCHEDULES)
def test_another_schedule_is_refused_or_followed_as_if_from_the_start(tmp_path, name):
    schedule = SCHEDULES[name]
    for source, length, lr in (("script", 32, 0.3), ("checkpoint", 16, 0.1)):
        rates(tmp_path / source, 5, schedule, 16)
        with pytest.raises(InputError, match=r"schedule\.\S+ is .* and was "):
            rates(tmp_path / source, 12, schedule, 32)
        whole = rates(tmp_path / f"whole {source}", 12, schedule, length, lr)
        resumed = rates(tmp_path / source, 12, schedule, 32, 0.3, settings_from=source)
        assert resumed == {step: pytest.approx(whole[step]) for step in range(6, 13)}


def test_what_training_changes_is_no_other_setting(tmp_path):
    def new():
        optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 1)).parameters(), 0.1)
        plateau = schedules.ReduceLROnPlateau(optimizer, patience=0)
        return {"model": model, "optimizer": optimizer, "plateau": plateau}

    def launch(state, steps, batch_size):
        with Run(tmp_path, state, every="1h") as run:
            for step, _ in run.batches(DataLoader(range(12), batch_size), steps=steps):
                state["optimizer"].param_groups[0]["weight_decay"] = step / 100
                state["plateau"].step(1)
        return run.step

    # More steps and another batch size, and then the same objects in the same process.
    assert [launch(new(), 2, 2), launch(state := new(), 4, 3), launch(state, 6, 3)] == [2, 4, 6]
    assert state["optimizer"].param_groups[0]["lr"] == pytest.approx(1e-6)


def test_a_part_that_is_skipped_takes_the_scripts_settings(tmp_path):
    Job("run", tmp_path, 2).run()
    Job("run", tmp_path, 4, lr=0.5, options={"skip": "optimizer"}).run()
    assert Job("run", tmp_path, 6, lr=0.5).run().resumed == (0, 4)


@pytest.mark.parametrize("other", [stamped, lambda step: {"other": torch.ones(7)}])
def test_another_runs_checkpoints_are_never_pruned(tmp_path, other):
    with Store(tmp_path) as first:
        for step in (100, 200, 300):
            first.save(step, stamped(step))
    for steps in ((500, 1000), (1500, 2000)):
        with Store(tmp_path, keep=1) as second:
            if steps[0] > 500:
                second.restore(other(0))
            for step in steps:
                second.save(step, other(step))
    assert sorted(statuses(tmp_path)) == [100, 200, 300, 2000]


def test_a_fine_tune_in_the_same_folder_spares_what_it_began_from(tmp_path):
    with Store(tmp_path) as first:
        first.save(2, stamped(2))
    with Store(tmp_path, keep=1) as second:
        second.restore(stamped(0))
        for step in (1, 3, 4):
            second.save(step, stamped(step))
    assert sorted(statuses(tmp_path)) == [2, 4]


def test_another_model_that_is_saved_there_does_not_stop_the_job(tmp_path):
    def save_another(job):
        until_durable(job)
        with Store(tmp_path, keep=1) as other:
            other.save(99, {"other": torch.ones(7)})
        assert [found.code for found in other.findings] == ["not_resumed"]

    Job("run", tmp_path, 10, at(5, save_another), options={"keep": 1}).run()
    assert statuses(tmp_path) == {10: "complete", 99: "complete"}


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("inside", ["", "checkpoints"])
def test_a_look_through_the_runs_own_folder_harms_no_job(tmp_path, read_only, inside):
    def look(job):
        until_durable(job)
        with Store(tmp_path / inside, read_only=read_only) as store:
            seen.append(store.restore({"model": Model()}, skip="rng"))
        # A second launch that has nothing left to do is only a look, too.
        seen.append(Job("run", tmp_path, 4).run().resumed[1])

    seen = []
    Job("run", tmp_path, 8, at(5, look)).run()
    assert (seen, checkpoints(tmp_path).checkpoints[-1].step) == ([4, 4], 8)
    assert not list(tmp_path.rglob("opened-*"))


def test_a_reader_that_opens_first_sees_the_run_that_starts_later(tmp_path):
    with Store(tmp_path, read_only=True) as reader:
        assert reader.restore({"model": None}) is None
        Job("run", tmp_path, 2).run()
        assert reader.restore({"model": None}) == 2


def test_a_forked_child_leaves_the_block_without_waiting_for_a_save(tmp_path, monkeypatch):
    def loop():
        with Run(tmp_path, stamped(1), every="1 steps") as run:
            for step in run.steps(2):
                if step == 2 and (child := os.fork()) == 0:
                    sys.exit()
        return child

    fsync, parent = os.fsync, os.getpid()
    monkeypatch.setattr(os, "fsync", lambda descriptor: (time.sleep(0.02), fsync(descriptor)))
    try:
        child = loop()
    finally:
        if os.getpid() != parent:
            os._exit(0)
    deadline = time.monotonic() + 30
    while not (ended := os.waitpid(child, os.WNOHANG)[0]) and time.monotonic() < deadline:
        time.sleep(0.05)
    if not ended:
        os.kill(child, 9)
    assert ended


def test_a_new_store_for_each_save_of_one_model_is_one_run(tmp_path):
    model = Model()
    for step in range(1, 5):
        with Store(tmp_path, keep=2) as store:
            store.save(step, {"model": model.state_dict()})
    assert sorted(statuses(tmp_path)) == [3, 4]
    del model
    with Store(tmp_path, read_only=True) as reader:
        reader.restore({"model": (model := Model())})
    with Store(tmp_path, keep=2) as store:
        store.save(5, {"model": model.state_dict()})
    assert sorted(statuses(tmp_path)) == [4, 5]


def test_a_look_at_an_old_step_is_no_rollback(tmp_path):
    Job("store", tmp_path, 6, options={"keep": 9}).run()
    with Store(tmp_path) as store:
        state = {"model": Model()}
        store.restore(state, skip="optimizer")
        for step in (8, 10):
            store.restore({"model": Model()}, step=2, skip=["optimizer", "rng"])
            store.save(step, state)
    assert set(statuses(tmp_path).values()) == {"complete"}


def test_an_optimizers_state_dict_is_compared_too(tmp_path):
    def launch(lr):
        optimizer = torch.optim.SGD(Model().parameters(), lr)
        with Store(tmp_path) as store:
            store.restore(state := {"optimizer": optimizer.state_dict()})
            store.save(1, state)

    launch(0.1)
    with pytest.raises(InputError, match=r"optimizer\.lr is 0\.2 and was 0\.1"):
        launch(0.2)
