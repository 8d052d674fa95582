"""A notice ends in a save, though it comes during an evaluation or a loader's replay."""

import os
import signal
import time

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import checkpace
from checkpace import InputError, Run
from tests.support.jobs import records
from tests.support.processes import call

pytestmark = pytest.mark.usefixtures("own_handlers")


class Killed(BaseException):
    """Stands for the end of the grace period: the loop gets no further."""


def new_state(plateau=False):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    schedulers = torch.optim.lr_scheduler
    if plateau:
        scheduler = schedulers.ReduceLROnPlateau(optimizer, "max", patience=0)
    else:
        scheduler = schedulers.StepLR(optimizer, 2, 0.9)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "evaluated": []}


def update(state, batch):
    state["model"](batch).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def weights(state):
    return [weight.tolist() for weight in state["model"].parameters()]


def data():
    return DataLoader(torch.randn(10, 2), 2, shuffle=True)


def with_evaluate_every(folder, notice_in=None, notice_before=None):
    state = new_state(plateau=True)
    loader = data()

    def evaluate(step):
        if step == notice_in:
            if int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1:
                signal.raise_signal(signal.SIGTERM)
            time.sleep(60)
            raise Killed
        state["scheduler"].step(torch.rand(()).item() - step)
        state["evaluated"].append(step)

    with Run(folder, state, every="1h") as run:
        run.evaluate_every(4, evaluate)
        for step, batch in run.batches(loader, steps=12):
            update(state, batch)
            if step == notice_before:
                signal.raise_signal(signal.SIGTERM)
    return state


@pytest.mark.parametrize(
    "notice", [{"notice_in": 4}, {"notice_before": 8}, {"notice_before": 12}], ids=str
)
def test_an_evaluation_that_a_notice_displaced_runs_after_the_resume(tmp_path, notice):
    expected = with_evaluate_every(tmp_path / "whole")
    with pytest.raises(SystemExit, match="75"):
        with_evaluate_every(tmp_path / "cut", **notice)
    resumed = with_evaluate_every(tmp_path / "cut")
    assert records(tmp_path / "cut/ledger", "restore")[-1]["step"] in notice.values()
    assert (resumed["evaluated"], weights(resumed)) == ([4, 8, 12], weights(expected))
    # What the last evaluation changed is in the last checkpoint, so it does not run again.
    assert with_evaluate_every(tmp_path / "cut")["evaluated"] == [4, 8, 12]


def stop_in_an_evaluation(folder):
    with pytest.raises(SystemExit, match="75"):
        with_evaluate_every(folder, notice_in=4)


def finish_the_evaluations(folder):
    assert with_evaluate_every(folder)["evaluated"] == [4, 8, 12]


@pytest.mark.slow
def test_a_notice_to_one_rank_ends_the_evaluation_on_both(tmp_path):
    call(stop_in_an_evaluation, tmp_path, ranks=2)
    call(finish_the_evaluations, tmp_path, ranks=2)
    assert records(tmp_path / "ledger", "restore")[-1]["step"] == 4


def evaluating_in_the_body(folder, where, notice_at=None):
    state = new_state()
    loader, model = data(), state["model"]

    def evaluate(step, here):
        if step != notice_at or here != where:
            return
        signal.raise_signal(signal.SIGTERM)
        if here == "with other weights":
            model[2].bias.data += 1
        deadline = time.monotonic() + (60 if here in ("before", "after") else 2)
        with torch.inference_mode():
            while time.monotonic() < deadline and not records(folder / "ledger", "saved"):
                model[0](torch.ones(2))
                time.sleep(0.05)
        raise Killed

    with Run(folder, state, every="1h") as run:
        for step, batch in run.batches(loader, steps=12):
            evaluate(step, "before")
            update(state, batch)
            evaluate(step, "before the scheduler")
            state["scheduler"].step()
            evaluate(step, "after")
            evaluate(step, "with other weights")
    return state


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "saved"),
    [("before", 7), ("after", 8), ("before the scheduler", None), ("with other weights", None)],
)
def test_an_evaluation_in_the_body_saves_only_a_whole_step(tmp_path, where, saved):
    expected = evaluating_in_the_body(tmp_path / "whole", where)
    with pytest.raises(Killed):
        evaluating_in_the_body(tmp_path / "cut", where, notice_at=8)
    resumed = evaluating_in_the_body(tmp_path / "cut", where)
    assert records(tmp_path / "cut/ledger", "restore")[-1]["step"] == saved
    assert weights(resumed) == weights(expected)


def test_a_notice_ends_a_long_replay_at_once(tmp_path):
    class Slow(Dataset):
        is_replay = False

        def __len__(self):
            return 100

        def __getitem__(self, index):
            if self.is_replay:
                signal.raise_signal(signal.SIGTERM)
                time.sleep(60)
                raise Killed
            return index

    def launch(steps):
        with Run(tmp_path, {}, every="1h") as run:
            return [batch.item() for _, batch in run.batches(DataLoader(Slow()), steps=steps)]

    launch(50)
    Slow.is_replay = True
    with pytest.raises(SystemExit, match="75"):
        launch(52)
    Slow.is_replay = False
    assert launch(52) == [50, 51]


def signal_workers_that_started_early(folder):
    persistent = DataLoader(range(4), num_workers=1, persistent_workers=True)
    list(persistent)
    in_use = iter(DataLoader(range(4), num_workers=1))
    with Run(folder, {}, every="1h", exit_on_notice=False) as run:
        for step in run.steps(9):
            if step == 3:
                workers = [*persistent._iterator._workers, *in_use._workers]
                # A worker forgives its own parent's signal, so another process sends it.
                pids = [*(worker.pid for worker in workers), os.getpid()]
                os.system(f"kill -TERM {' '.join(map(str, pids))}")
                in_use._workers[0].join()
                assert len(list(persistent)) == 4


@pytest.mark.slow
def test_workers_that_started_before_the_run_do_not_cost_the_save(tmp_path):
    call(signal_workers_that_started_early, tmp_path)
    assert [listed.step for listed in checkpace.checkpoints(tmp_path).checkpoints] == [3]


def test_a_state_that_cannot_be_saved_fails_after_the_first_step(tmp_path):
    with Run(tmp_path, state := {"late": None}, every="30m") as run:
        steps = run.steps(1000)
        next(steps)
        state["late"] = object()
        with pytest.raises(InputError, match="'late' is of type object"):
            next(steps)
