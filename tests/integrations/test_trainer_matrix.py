"""Interrupt a Trainer with each kind of loader, and compare it with the stock one's whole run."""

import random
from dataclasses import replace

import datasets
import pytest
import torch
from torch.utils.data import DataLoader, RandomSampler, WeightedRandomSampler
from transformers import Trainer

from checkpace import RestoreError
from tests.support.hf_trainer import (
    SAMPLES,
    Samples,
    Script,
    Stream,
    assert_same_run,
    kill,
    notice,
    sample,
    saved_steps,
)
from tests.support.processes import call

pytestmark = pytest.mark.slow
STEPS = 12
BY_STEPS = {"max_steps": STEPS, "eval_strategy": "steps", "eval_steps": 3}
BY_EPOCHS = {"eval_strategy": "epoch"}
WORKERS = {"dataloader_num_workers": 2}
PERSISTENT = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}


class OwnGenerator(Trainer):
    def _get_train_sampler(self, dataset=None):
        generator = torch.Generator().manual_seed(3)
        return WeightedRandomSampler(torch.arange(1.0, SAMPLES + 1), SAMPLES, generator=generator)


class UnpreparedLoader(Trainer):
    def get_train_dataloader(self):
        return DataLoader(self.train_dataset, 2, sampler=RandomSampler(self.train_dataset))


def augmented():
    return Samples(augment=True)


def shuffled_stream():
    rows = datasets.Dataset.from_list([sample(number) for number in range(SAMPLES)])
    return (
        rows.to_iterable_dataset(num_shards=2).shuffle(seed=1, buffer_size=4).with_format("torch")
    )


SCRIPTS = {
    "plain": Script(BY_EPOCHS),
    "plain, by steps": Script(BY_STEPS),
    "augmentation": Script(BY_STEPS, augmented),
    "stream with a buffer": Script(BY_EPOCHS | {"max_steps": STEPS}, Stream),
    "shuffled stream of datasets": Script(BY_STEPS, shuffled_stream),
    "sampler's own generator": Script(BY_EPOCHS, kind=OwnGenerator),
    "loader that Accelerate has not prepared": Script(BY_STEPS, augmented, kind=UnpreparedLoader),
    "unseeded sampler": Script(BY_EPOCHS | {"accelerator_config": {"use_seedable_sampler": False}}),
    "persistent workers": Script(BY_EPOCHS | PERSISTENT, augmented),
    "workers": Script(BY_EPOCHS | WORKERS, augmented),
    "stream in workers": Script(BY_STEPS | WORKERS, Stream),
    "stream in persistent workers": Script(BY_STEPS | PERSISTENT, Stream),
}
LONG = {"workers", "stream in workers", "stream in persistent workers", "unseeded sampler"}
NAMES = [pytest.param(name, marks=pytest.mark.long) if name in LONG else name for name in SCRIPTS]


def stopping_places(stock, seed):
    """Give an epoch's last and first step, an evaluation, and two places that the seed chooses."""
    evaluations = sorted({step for kind, step, _ in stock.events if kind == "evaluate"})
    chooser = random.Random(seed)
    inside_an_accumulation = ("train", chooser.choice([2, 6, 7, 10]), 1)
    places = [("train", 4), ("train", 5), ("evaluate", evaluations[1]), inside_an_accumulation]
    places.append(("train", chooser.choice([1, 9, 11])))
    return sorted(places, key=lambda place: (place[1], place[0] == "evaluate"))


@pytest.mark.parametrize("name", NAMES)
def test_notices_and_kills_leave_the_run_as_it_would_have_been(tmp_path, name):
    script = SCRIPTS[name]
    stock = script.stock(tmp_path / "stock")
    places = stopping_places(stock, seed=name)

    launches = [script.launch(tmp_path / "notices", at=place) for place in [*places, None]]
    assert [launch.output for launch in launches[:-1]] == [None] * len(places)
    assert_same_run(launches[-1], stock)
    assert [number for launch in launches for number in launch.samples()] == stock.samples()
    assert launches[-1].output.training_loss == pytest.approx(stock.output.training_loss)

    saving = replace(script, pacing={"every": "1 steps"})
    for place in places:
        assert saving.launch(tmp_path / "kills", at=place, do=kill).output is None
    assert_same_run(saving.launch(tmp_path / "kills"), stock)


@pytest.mark.long
@pytest.mark.parametrize("do", [notice, kill])
@pytest.mark.parametrize("name", SCRIPTS)
def test_one_interruption_at_any_step(tmp_path, name, do):
    script = replace(SCRIPTS[name], pacing={"every": "1 steps" if do is kill else "1h"})
    stock = script.stock(tmp_path / "stock")
    for place in dict.fromkeys(event[:2] for event in stock.events):
        folder = tmp_path / str(place)
        script.launch(folder, at=place, do=do)
        resumed = script.launch(folder)
        assert resumed.weights == stock.weights, place


@pytest.mark.parametrize("pacing", [{"every": "1h"}, {"every": "1 steps"}, {"mtbf": "8h"}])
def test_the_callback_does_not_change_a_run_that_is_not_interrupted(tmp_path, pacing):
    script = Script(BY_STEPS | {"eval_on_start": True}, augmented, pacing=pacing)
    stock, paced = script.stock(tmp_path / "stock"), script.launch(tmp_path / "paced")
    assert_same_run(paced, stock)
    assert paced.events == stock.events
    assert paced.output.training_loss == stock.output.training_loss


@pytest.mark.parametrize(("batch", "accumulation"), [(3, 1), (1, 1), (4, 2), (2, 3)])
def test_another_batch_size_trains_on_every_sample_once_an_epoch(tmp_path, batch, accumulation):
    stock = Script().stock(tmp_path / "stock")
    shape = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
    first = Script().launch(tmp_path / "run", at=("train", 5))
    second = Script(shape).launch(tmp_path / "run", at=("train", 6))
    third = Script(shape).launch(tmp_path / "run")
    assert first.samples() + second.samples() + third.samples() == stock.samples()
    # The linear schedule ends with the last step.
    assert third.trainer.state.global_step == third.trainer.state.max_steps
    assert third.trainer.lr_scheduler.get_last_lr()[0] == 0
    assert all(entry.get("learning_rate") != 0 for entry in third.history)
    assert Script(shape).launch(tmp_path / "run").events == []


class Counted(Samples):
    """It leaves a file for each sample that it loads. With `draws`, a rare one is augmented."""

    def __init__(self, folder, draws):
        super().__init__(200)
        self.folder, self.draws = folder, draws

    def __getitem__(self, number):
        (self.folder / str(number)).touch()
        return sample(number, noise=float(self.draws and random.random() < 0.02))


@pytest.mark.parametrize(
    ("workers", "draws", "skips"),
    [({}, True, True), (PERSISTENT, False, True), (WORKERS, True, False)],
)
def test_indexed_data_is_skipped_where_loading_changes_nothing(tmp_path, workers, draws, skips):
    (loaded := tmp_path / "loaded").mkdir()
    shape = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 10, "max_steps": 22}
    script = Script(shape | workers, lambda: Counted(loaded, draws))
    stock = script.stock(tmp_path / "stock")
    first = script.launch(tmp_path / "run", at=("train", 15))
    for file in loaded.iterdir():
        file.unlink()
    script.launch(tmp_path / "run", at=("train", 16))
    assert (loaded / str(first.samples()[0])).exists() != skips
    assert_same_run(script.launch(tmp_path / "run"), stock)


def test_other_data_of_the_same_length_is_refused(tmp_path):
    Script().launch(tmp_path, at=("train", 2))
    other = Script(data=lambda: [sample(100 + number) for number in range(SAMPLES)])
    with pytest.raises(RestoreError, match="not those that the checkpoint was trained on"):
        other.launch(tmp_path)
    assert saved_steps(tmp_path) == [2]


def test_a_script_that_ignores_the_place_begins_the_epoch_again(tmp_path):
    script = Script({"ignore_data_skip": True})
    first = script.launch(tmp_path, at=("train", 2))
    second = script.launch(tmp_path)
    assert second.samples()[:8] == first.samples()
    assert second.trainer.state.global_step == STEPS


def notice_on_rank_1():
    if torch.distributed.get_rank() == 1:
        notice()


def on_two_ranks(folder):
    ranks = {"ddp_backend": "gloo", "per_device_train_batch_size": 1, "max_steps": STEPS}
    pacing = {"every": "3 steps", "exit_on_notice": False}
    for name in ("augmentation", "stream with a buffer", "shuffled stream of datasets"):
        script = SCRIPTS[name]
        script = replace(script, arguments=script.arguments | ranks, pacing=pacing)
        stock = script.stock(folder / "stock")
        evaluation = next(step for kind, step, _ in stock.events if kind == "evaluate")
        script.launch(folder / name, at=("evaluate", evaluation), do=notice_on_rank_1)
        assert saved_steps(folder / name)[-1] == evaluation
        script.launch(folder / name, at=("train", 8), do=kill)
        assert script.launch(folder / name).weights == stock.weights, name


def test_two_ranks_resume_exactly(tmp_path):
    call(on_two_ranks, tmp_path, ranks=2)


def until_step_2(folder):
    arguments = {"ddp_backend": "gloo", "gradient_accumulation_steps": 1}
    script = Script(arguments, lambda: Samples(16), pacing={"every": "2 steps"})
    trained = script.launch(folder, at=("train", 3), do=kill).samples()[:4]
    (folder / f"rank {torch.distributed.get_rank()}").write_text(" ".join(map(str, trained)))


def test_another_world_size_trains_on_every_sample_once_an_epoch(tmp_path):
    call(until_step_2, tmp_path, ranks=2)
    before = [int(word) for file in tmp_path.glob("rank *") for word in file.read_text().split()]
    script = Script({"gradient_accumulation_steps": 1}, lambda: Samples(16))
    trained = before + script.launch(tmp_path).samples()
    assert [sorted(trained[start : start + 16]) for start in (0, 16, 32, 48)] == [
        *[list(range(16))] * 3,
        [],
    ]
