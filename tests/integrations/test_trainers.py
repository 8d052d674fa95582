"""The callbacks among the trainers' own options, in this process."""

import gc
import random
import shutil
import signal

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.plugins import AsyncCheckpointIO
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from checkpace import InputError
from checkpace.integrations import lightning as for_lightning
from checkpace.integrations import transformers as for_transformers
from checkpace.integrations.transformers import CheckpaceCallback
from tests.support.jobs import assert_the_state_came_back, marked, records
from tests.support.training import frozen

pytestmark = pytest.mark.slow


@pytest.fixture
def relaunch(monkeypatch):
    """In a drill. Calling it hides earlier optimizers from the search, as a new process would."""
    monkeypatch.setenv("CHECKPACE_DRILL", "1")
    yield gc.freeze
    gc.unfreeze()


class Signal(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **_):
        if state.global_step + 1 == self.step:
            signal.raise_signal(signal.SIGTERM)


def train(folder, pacing, signal_at=None, **arguments):
    """12 steps, in epochs of 4."""
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1))
    data = [{"input_ids": [n % 9, 1, 2], "labels": [n % 9, 1, 2]} for n in range(16)]
    shape = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    arguments = {"save_strategy": "no", "use_cpu": True, "logging_steps": 2} | shape | arguments
    callback = CheckpaceCallback(folder, exit_on_notice=False, **pacing)
    callbacks = [callback, Signal(signal_at)]
    trainer = Trainer(
        model, TrainingArguments(folder, **arguments), None, data, data, callbacks=callbacks
    )
    trainer.train(resume_from_checkpoint=callback.latest())
    return trainer


@pytest.mark.parametrize("own_handler", [False, True])
def test_a_notice_and_a_resume_give_the_same_weights(tmp_path, own_handler):
    expected = frozen(train(tmp_path / "whole", {"every": "1h"}).model)
    train(tmp_path, {"every": "1h"}, signal_at=6, enable_jit_checkpoint=own_handler)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-6"]
    assert frozen(train(tmp_path, {"every": "1h"}).model) == expected
    assert marked(tmp_path, "complete") == [6, 12]
    assert not records(tmp_path / "ledger", "digests")
    assert records(tmp_path / "ledger", "heartbeat")[-1]["metrics"]["loss"] > 0


@pytest.mark.parametrize("step", [6, 8], ids=["mid-epoch", "epoch's end"])
def test_the_trainers_digests_match_across_a_resume(tmp_path, relaunch, step):
    relaunch()
    train(tmp_path, {"every": f"{step} steps"})
    (tmp_path / "checkpoint-12/checkpace-complete.json").write_text("damaged")
    relaunch()
    train(tmp_path, {"every": "1h"})
    assert_the_state_came_back(tmp_path / "ledger", step)


@pytest.mark.parametrize(
    ("arguments", "kept"),
    [
        ({}, [5, 10, 12]),
        ({"save_strategy": "steps", "save_steps": 3}, [3, 5, 6, 9, 10, 12]),
        ({"save_strategy": "epoch", "eval_strategy": "epoch"}, [4, 5, 8, 10, 12]),
        ({"eval_strategy": "steps", "eval_steps": 5}, [5, 10, 12]),
    ],
)
def test_the_trainers_own_saves_are_marked_too(tmp_path, arguments, kept):
    train(tmp_path, {"every": "5 steps", "keep": 9}, **arguments)
    assert marked(tmp_path, "complete") == kept
    assert [record["step"] for record in records(tmp_path / "ledger", "saved")] == kept


@pytest.mark.parametrize("strategy", ["epoch", "best"])
def test_the_best_model_outlives_the_limit(tmp_path, strategy):
    best = {"metric_for_best_model": "loss", "greater_is_better": True, "save_total_limit": 1}
    best |= {"save_strategy": strategy, "eval_strategy": "epoch", "load_best_model_at_end": True}
    trainer = train(tmp_path, {"every": "5 steps"}, **best)
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-4")
    assert marked(tmp_path, "complete") == [4, 12]


def test_a_release_that_is_too_old_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(for_transformers.transformers, "__version__", "5.3.0")
    best = {"metric_for_best_model": "loss", "save_strategy": "best", "eval_strategy": "epoch"}
    with pytest.raises(InputError, match=r"Install 5\.4"):
        train(tmp_path, {"every": "5 steps"}, **best)


@pytest.mark.parametrize("strategy", ["no", "steps", "epoch"])
def test_a_finished_job_that_is_launched_again_changes_nothing(tmp_path, strategy):
    arguments = {"max_steps": 6, "lr_scheduler_type": "constant", "save_strategy": strategy}
    expected = frozen(train(tmp_path, {"every": "1h"}, **arguments).model)
    before = marked(tmp_path, "complete")
    again = train(tmp_path, {"every": "1 steps"}, **arguments)
    assert (frozen(again.model), again.state.global_step) == (expected, 6)
    assert marked(tmp_path, "complete") == before


def test_what_cannot_work_fails_as_the_trainer_is_made(tmp_path):
    with pytest.raises(InputError, match="save_only_model"):
        train(tmp_path, {"every": "1h"}, save_only_model=True)
    callbacks = [CheckpaceCallback(tmp_path / "other", every="1h")]
    with pytest.raises(InputError, match="Give both the same folder"):
        Trainer(torch.nn.Linear(1, 1), TrainingArguments(tmp_path), callbacks=callbacks)


class Signalled(BoringModel):
    def on_train_batch_start(self, batch, batch_idx):
        if (self.global_step, batch_idx % 3) == (6, 0):
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("plugins", [list, lambda: [AsyncCheckpointIO()]])
def test_lightning_saves_only_between_updates(tmp_path, plugins):
    def fit(module):
        callback = for_lightning.CheckpaceCallback(
            tmp_path, every="4 steps", keep=9, exit_on_notice=False
        )
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_steps=10,
            accumulate_grad_batches=3,
            callbacks=callback,
            plugins=plugins(),
            **quiet,
        )
        trainer.fit(module, ckpt_path=callback.latest())
        return trainer.global_step

    assert (fit(Signalled()), fit(BoringModel())) == (7, 10)
    assert marked(tmp_path, "complete") == [4, 7, 8, 10]
    assert [record["how"] for record in records(tmp_path / "ledger", "end")] == [
        "notice",
        "finished",
    ]


def test_lightning_loses_no_epoch_to_a_notice_on_its_last_batch(tmp_path):
    class Module(BoringModel):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step in (2, 8):
                signal.raise_signal(signal.SIGTERM)

    def fit(**options):
        callback = for_lightning.CheckpaceCallback(tmp_path, every="1h", **options)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=callback, **quiet)
        trainer.fit(Module(), StatefulDataLoader(torch.ones(3, 32)), ckpt_path=callback.latest())
        return trainer.global_step

    assert (fit(exit_on_notice=False), fit()) == (3, 9)


class Noisy(BoringModel):
    def __init__(self):
        super().__init__()
        self.losses = []

    def training_step(self, batch, batch_idx):
        loss = self.step(batch) * torch.rand(()) * random.random() * np.random.rand()  # noqa: NPY002
        self.losses.append(loss.item())
        return loss

    def on_train_start(self):
        torch.rand(1)

    on_train_epoch_start = on_train_epoch_end = on_train_start


@pytest.mark.parametrize("limit", [{"max_steps": 12}, {"max_epochs": 4}])
@pytest.mark.parametrize("own_sampler", [False, True])
def test_lightning_resumes_exactly(tmp_path, monkeypatch, relaunch, limit, own_sampler):
    def fit(every, path=None):
        """12 steps, in epochs of 3."""
        relaunch()
        lightning.seed_everything(0)
        module, data = Noisy(), torch.randn(6, 32)
        sampler = StatefulDistributedSampler(data, 1, 0) if own_sampler else None
        loader = StatefulDataLoader(data, 2, shuffle=not own_sampler, sampler=sampler)
        callback = for_lightning.CheckpaceCallback(tmp_path, every=every, keep=99)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        trainer = lightning.Trainer(accelerator="cpu", callbacks=callback, **limit, **quiet)
        trainer.fit(module, loader, ckpt_path=path, weights_only=True)
        return module.losses

    # So that what seed_everything sets is undone.
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")
    losses = fit("1h")
    with pytest.raises(InputError, match="starts from step 0"):
        fit("2 steps")
    shutil.rmtree(tmp_path / "checkpoint-12")
    assert fit("2 steps") == losses
    for step in (4, 6):
        assert fit("1h", tmp_path / f"checkpoint-{step}/checkpoint.ckpt") == losses[step:]
        assert_the_state_came_back(tmp_path / "ledger", step)

    checkpoint = torch.load(path := tmp_path / "checkpoint-4/checkpoint.ckpt")
    checkpoint["checkpace"]["generators"] *= 2
    torch.save(checkpoint, path)
    assert len(fit("1h", path)) == 8
    del checkpoint["checkpace"]
    torch.save(checkpoint, path)
    assert len(fit("1h", path)) == 8
