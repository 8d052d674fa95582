"""The Trainer's saves in a private folder: subclasses, two ranks, and two jobs at once."""

import errno
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import checkpace
from checkpace import InputError, RestoreError, SaveError
from checkpace.integrations.transformers import CheckpaceCallback
from tests.support.jobs import records
from tests.support.processes import call
from tests.support.training import flip
from tests.support.writers import Job, Model, statuses

pytestmark = pytest.mark.slow

DATA = [{"x": torch.ones(1), "labels": torch.ones(1)}] * 16


class Labelled(Model):
    def forward(self, x, labels):
        return super().forward(x)


def trainer_of(folder, kind=Trainer, before=(), model=None, optimizers=(None, None), **more):
    quiet = {"logging_strategy": "no", "disable_tqdm": True, "use_cpu": True, "report_to": []}
    pacing = more.pop("pacing", {})
    arguments = TrainingArguments(folder, **{"max_steps": 4, "save_strategy": "no"} | quiet | more)
    callback = CheckpaceCallback(folder, every="2 steps", **pacing)
    callbacks = [*before, callback]
    model = model or Labelled()
    return kind(model, arguments, None, DATA, DATA, callbacks=callbacks, optimizers=optimizers)


def train(trainer):
    trainer.train(resume_from_checkpoint=trainer.callback_handler.callbacks[-2].latest())
    return trainer


class Adding(Trainer):
    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        (folder / "extra").write_bytes((folder / "model.safetensors").read_bytes())


class AddingToo(TrainerCallback):
    def on_save(self, args, state, control, **_):
        Path(args.output_dir, f"checkpoint-{state.global_step}", "tokenizer").write_text("words")


def test_a_subclass_and_a_callback_find_the_stock_folder_and_add_to_it(tmp_path):
    trainer = train(trainer_of(tmp_path, Adding, [AddingToo()]))
    marker = json.loads((tmp_path / "checkpoint-4/checkpace-complete.json").read_text())
    assert {"extra", "tokenizer", "optimizer.pt"} <= marker["xxh3"].keys()
    assert {path.name for path in (tmp_path / "checkpoint-4").iterdir()} == {
        *marker["files"],
        "checkpace-complete.json",
    }
    assert type(trainer) is Adding


def test_they_are_not_told_of_a_save_that_failed(tmp_path):
    class Failing(Adding):
        def _save_rng_state(self, folder):
            if self.state.global_step == 2:
                raise OSError(errno.EIO, "Input/output error")
            super()._save_rng_state(folder)

    train(trainer_of(tmp_path, Failing, [AddingToo()]))
    assert 2 not in statuses(tmp_path)
    assert statuses(tmp_path, verify=True)[4] == "verified"


def test_a_bug_in_a_save_is_no_outage(tmp_path):
    class Broken(Trainer):
        def _save_rng_state(self, folder):
            raise TypeError("cannot pickle")

    with pytest.raises(TypeError, match="cannot pickle"):
        train(trainer := trainer_of(tmp_path, Broken))
    assert trainer.state.global_step == 2


def test_a_job_that_wakes_in_mid_save_cannot_touch_its_successors_checkpoint(tmp_path):
    def stamped(number):
        (model := Labelled()).stamp.fill_(number)
        return model

    class Stalled(Trainer):
        def save_model(self, *args, **kwargs):
            train(trainer_of(tmp_path, model=stamped(2), max_steps=2))
            super().save_model(*args, **kwargs)

    with pytest.raises(SaveError, match="newer writer"):
        train(trainer_of(tmp_path, Stalled, model=stamped(1), max_steps=2))
    assert statuses(tmp_path, verify=True) == {2: "verified"}
    assert load_file(tmp_path / "checkpoint-2/model.safetensors")["stamp"][0] == 2


def test_the_best_checkpoint_is_named_by_its_own_folder(tmp_path):
    best = {"metric_for_best_model": "loss", "eval_strategy": "steps", "eval_steps": 2}
    train(trainer_of(tmp_path, save_strategy="steps", save_steps=2, **best))
    state = json.loads((tmp_path / "checkpoint-4/trainer_state.json").read_text())
    assert state["best_model_checkpoint"] == str(tmp_path / "checkpoint-4")


def test_the_trainers_schedule_and_decay_follow_settings_from(tmp_path):
    def used(folder, **more):
        trainer = train(trainer_of(folder, **{"max_steps": 6} | more))
        group = trainer.optimizer.param_groups[0]
        return pytest.approx((group["lr"], group["weight_decay"], group["betas"][1]))

    first = {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 10}
    second = {"lr_scheduler_type": "constant", "weight_decay": 0.1, "adam_beta2": 0.9}
    for source, expected in (("script", second), ("checkpoint", first)):
        used(tmp_path / source, max_steps=2, **first)
        with pytest.raises(InputError, match="warmup_steps is 0 and was 10"):
            used(tmp_path / source, **second)
        resumed = used(tmp_path / source, pacing={"settings_from": source}, **second)
        assert resumed.expected == used(tmp_path / f"whole {source}", **expected)


def test_an_optimizer_of_the_scripts_own_is_compared_too(tmp_path):
    def launch(lr, steps):
        optimizer = torch.optim.SGD((model := Labelled()).parameters(), lr)
        train(trainer_of(tmp_path, model=model, optimizers=(optimizer, None), max_steps=steps))

    launch(0.1, 2)
    launch(0.1, 4)
    with pytest.raises(InputError, match=r"optimizer\.lr is 0\.2 and was 0\.1"):
        launch(0.2, 6)


def test_the_best_checkpoint_comes_back_from_the_mirror(tmp_path):
    def launch(steps):
        worst = {"metric_for_best_model": "loss", "greater_is_better": True}
        saves = {
            "eval_strategy": "steps",
            "eval_steps": 2,
            "save_strategy": "steps",
            "save_steps": 2,
        }
        pacing = {"mirror": tmp_path / "mirror", "keep": 1}
        return train(trainer_of(tmp_path / "run", max_steps=steps, pacing=pacing, **worst, **saves))

    launch(6)
    shutil.rmtree(tmp_path / "run")
    assert launch(10).state.best_model_checkpoint == str(tmp_path / "run/checkpoint-2")
    assert sorted(statuses(tmp_path / "mirror")) == sorted(statuses(tmp_path / "run")) == [2, 10]


@pytest.mark.parametrize("fault", ["rolled back", "damaged"])
def test_the_trainers_own_choice_of_checkpoint_follows_the_rules(tmp_path, fault):
    class Begun(TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            begun.append(state.global_step)

    train(trainer_of(tmp_path))
    if fault == "damaged":
        flip(tmp_path / "checkpoint-4/model.safetensors")
    else:
        checkpace.checkpoints(tmp_path, rollback=2)
    with pytest.raises(RestoreError, match=f"Step 4 .* {fault}"):
        trainer_of(tmp_path, max_steps=6).train(get_last_checkpoint(tmp_path))
    begun = []
    trainer_of(tmp_path, before=[Begun()], max_steps=6).train(resume_from_checkpoint=True)
    assert begun == [2]


def test_another_kind_of_scheduler_is_refused_or_followed(tmp_path):
    def launch(folder, steps, scheduler, **pacing):
        optimizer = torch.optim.SGD((model := Labelled()).parameters(), 0.1)
        parts = (optimizer, scheduler(optimizer))
        train(trainer_of(folder, model=model, optimizers=parts, max_steps=steps, pacing=pacing))
        return optimizer.param_groups[0]["lr"]

    def cosine(optimizer):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)

    launch(tmp_path / "run", 2, lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1))
    with pytest.raises(InputError, match='scheduler is "CosineAnnealingLR" and was "StepLR"'):
        launch(tmp_path / "run", 4, cosine)
    resumed = launch(tmp_path / "run", 4, cosine, settings_from="script")
    assert resumed == pytest.approx(launch(tmp_path / "whole", 4, cosine))


def fail_on_rank_0(folder):
    """Each framework has a barrier after the write that fails."""
    import safetensors.torch

    def fail_once(function):
        def call(*args, **kwargs):
            if not failed and torch.distributed.get_rank() == 0:
                failed.append(True)
                raise OSError(errno.EIO, "Input/output error")
            return function(*args, **kwargs)

        failed = []
        return call

    safetensors.torch.save_file = fail_once(safetensors.torch.save_file)
    best = {"metric_for_best_model": "loss", "eval_strategy": "steps", "eval_steps": 2}
    trainer = trainer_of(
        folder / "trainer",
        max_steps=8,
        save_strategy="steps",
        save_steps=2,
        ddp_backend="gloo",
        **best,
    )
    train(trainer)
    torch.save = fail_once(torch.save)
    Job("lightning", folder / "lightning", 8).run()


def test_a_write_that_fails_on_one_rank_is_tried_again_by_all(tmp_path):
    call(fail_on_rank_0, tmp_path, ranks=2)
    for folder in tmp_path.iterdir():
        assert checkpace.checkpoints(folder, verify=True).checkpoints[-1].step == 8
        failures = records(folder / "ledger", "failure")
        assert [(found["step"], found["in_save"]) for found in failures] == [(2, True)] * 2
