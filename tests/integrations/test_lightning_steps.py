"""A Lightning step is finished before it is saved, and a run that has ended stays ended."""

import threading
import time
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError

import lightning
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import checkpace
from checkpace import InputError, SaveError
from checkpace.integrations._lightning import pauses
from checkpace.integrations.lightning import CheckpaceCallback
from tests.support.jobs import records
from tests.support.lightning_jobs import (
    QUIET,
    Job,
    Module,
    Samples,
    assert_same,
    cases,
    check,
    noise,
)

MID_EPOCH, EPOCHS_LAST, IN_VALIDATION = ("batch", 6), ("batch", 8), ("validation", 8, 1)


def job_of(kind=Module, make_callbacks=list, **arguments):
    return lambda report: (kind(report), arguments | {"callbacks": make_callbacks()})


def saved_steps(folder):
    return [found["step"] for found in records(folder / "ledger", "saved")]


class Hooks(Module):
    """Every hook changes the weights, draws numbers, and reports that it ran."""

    def nudge(self, name):
        with torch.no_grad():
            self.head.bias += noise()
        self.report((name, self.batches), self.head.bias.item())

    def on_train_epoch_start(self):
        self.nudge("epoch start")

    def on_train_batch_end(self, *_):
        self.nudge("batch end")

    def on_train_epoch_end(self):
        self.nudge("epoch end")

    def on_train_end(self):
        self.nudge("train end")


def plateau(monitor, interval="epoch"):
    class Plateau(Module):
        def __init__(self, report):
            super().__init__(report)
            self.error = torchmetrics.MeanMetric()

        def training_step(self, batch, index):
            loss = super().training_step(batch, index)
            self.error(loss.detach())
            self.log("error", self.error, on_step=False, on_epoch=True)
            return loss

        def lr_scheduler_step(self, scheduler, metric):
            self.report(("plateau", self.batches), metric.item())
            scheduler.step(metric)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.05)
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 0)
            config = {"monitor": monitor, "interval": interval, "strict": False}
            return [optimizer], [{"scheduler": scheduler, **config}]

    return Plateau


class TwoOptimizers(Module):
    """The second optimizer steps on every third batch."""

    def __init__(self, report):
        super().__init__(report)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        for optimizer in self.optimizers()[: 2 if self.batches % 3 == 1 else 1]:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.01) for part in (self.body, self.head)]


class Unlisted(Module):
    """It keeps a count and a buffer outside its state_dict, and unfreezes its body in mid-run."""

    def __init__(self, report):
        super().__init__(report)
        self.count = 0
        self.register_buffer("scale", torch.ones(()), persistent=False)
        self.body.requires_grad_(False)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.body.requires_grad_(True).eval()
            self.trainer.optimizers[0].add_param_group({"params": self.body.parameters()})
            self.trainer.accumulate_grad_batches = 2

    def loss(self, batch):
        self.count += 1
        self.scale *= 0.99
        return super().loss(batch) * self.scale.item() * (1 + 1 / self.count)

    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters(), 0.01)


class Outputs(Module):
    """It acts on the epoch's losses, which it gathers in a list."""

    def __init__(self, report):
        super().__init__(report)
        self.outputs = []

    def loss(self, batch):
        loss = super().loss(batch)
        self.outputs.append(loss.detach())
        return loss

    def on_train_epoch_end(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] = (
            torch.stack(self.outputs).mean().item() / 9
        )
        self.outputs.clear()


class Unfreezing(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.body)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.body, optimizer)


class HeadFirst(Module):
    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters(), 0.01)


class OwnAverage(lightning.Callback):
    """It has no state_dict, and validates with the average."""

    def on_fit_start(self, trainer, module):
        self.average = [parameter.detach().clone() for parameter in module.parameters()]

    def on_train_batch_end(self, trainer, module, *_):
        for average, parameter in zip(self.average, module.parameters(), strict=True):
            average.lerp_(parameter.detach(), 0.5)

    def swap(self, trainer, module):
        for average, parameter in zip(self.average, module.parameters(), strict=True):
            held = average.clone()
            average.copy_(parameter.data)
            parameter.data.copy_(held)

    on_validation_start = on_validation_end = on_train_end = swap


class Normalized(Module):
    def __init__(self, report):
        super().__init__(report)
        self.body.append(nn.BatchNorm1d(4))


class Lazy(Module):
    def __init__(self, report):
        super().__init__(report)
        self.head = nn.LazyLinear(1)


class Masters(Module):
    """Its optimizer holds float64 copies of the weights."""

    def __init__(self, report):
        super().__init__(report)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        pairs = list(
            zip(self.parameters(), self.optimizers().param_groups[0]["params"], strict=True)
        )
        for weight, master in pairs:
            master.grad, weight.grad = weight.grad.double(), None
        self.optimizers().step()
        for weight, master in pairs:
            weight.data.copy_(master)

    def configure_optimizers(self):
        return torch.optim.Adam([weight.detach().double() for weight in self.parameters()], 0.01)


class TwoValidations(Module):
    def val_dataloader(self):
        return [DataLoader(Samples(4), 2), DataLoader(Samples(2), 2)]

    def validation_step(self, batch, index, dataloader_idx=0):
        super().validation_step(batch, index + 2 * dataloader_idx)


def pruning(**options):
    options |= {"amount": 0.2, "use_lottery_ticket_hypothesis": False}
    return lambda: [callbacks.ModelPruning("l1_unstructured", **options)]


def ema():
    return [callbacks.EMAWeightAveraging(decay=0.5)]


def swa():
    return [callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2)]


JOBS = {
    "hooks": job_of(Hooks),
    "ema": job_of(Module, ema),
    "swa": job_of(Module, swa, max_epochs=4),
    "swa with batch norm": job_of(Normalized, swa),
    "own average": job_of(Module, lambda: [OwnAverage()]),
    "plateau": job_of(plateau("val_loss")),
    "plateau on an epoch's mean": job_of(plateau("train_loss")),
    "plateau on a torchmetric": job_of(plateau("error")),
    "plateau at each step": job_of(plateau("val_loss", "step")),
    "two optimizers": job_of(TwoOptimizers, limit_val_batches=3),
    "unlisted": job_of(Unlisted),
    "outputs": job_of(Outputs, num_sanity_val_steps=0),
    "fine-tuning": job_of(HeadFirst, lambda: [Unfreezing()]),
    "accumulation schedule": job_of(
        Module, lambda: [callbacks.GradientAccumulationScheduler({1: 2})]
    ),
    "lazy": job_of(Lazy),
    "master weights": job_of(Masters),
    "two validations": job_of(TwoValidations),
    "mixed precision": job_of(precision="bf16-mixed", gradient_clip_val=0.1),
    "pruning": job_of(Module, pruning()),
    "pruning, with masks": job_of(
        Module, pruning(parameter_names=["weight"], make_pruning_permanent=False)
    ),
    "progress bar": job_of(enable_progress_bar=True),
}


USUAL = {"hooks", "ema", "swa", "plateau on a torchmetric", "two optimizers", "unlisted", "pruning"}


@pytest.mark.parametrize("name", cases(JOBS, USUAL))
def test_all_of_a_step_is_done_once(tmp_path, name):
    notices = [("batch", 4), MID_EPOCH, IN_VALIDATION]
    whole, cut = check(JOBS[name], tmp_path, notices=notices)
    but_validations = [event for event in cut.log if event[0] != "validation"]
    assert but_validations == [event for event in whole.log if event[0] != "validation"]


@pytest.mark.long
@pytest.mark.parametrize("name", JOBS)
def test_a_kill_after_every_step(tmp_path, name):
    kills = [event for event in Job(JOBS[name]).finish().events if event[0] != "sanity check"]
    check(JOBS[name], tmp_path, kills=kills, every="1 steps")


@pytest.mark.parametrize(
    "name",
    cases(
        ["hooks", "ema", "swa", "swa with batch norm", "own average", "pruning"], {"hooks", "ema"}
    ),
)
def test_a_finished_run_keeps_its_final_weights(tmp_path, name):
    whole, job = check(JOBS[name], tmp_path)
    saves = saved_steps(tmp_path)
    assert (tmp_path / f"checkpoint-{whole.trainer.global_step}/checkpoint.ckpt").exists()
    job.finish()
    assert (job.weights, job.log, saved_steps(tmp_path)) == (whole.weights, whole.log, saves)


def test_a_kill_in_on_train_end_loses_no_step(tmp_path):
    _, cut = check(JOBS["hooks"], tmp_path, kills=[("train end", 12)])
    assert cut.log[-3:] == [("epoch end", 12), ("train end", 12), ("train end", 12)]


@pytest.mark.parametrize(
    "name", cases(["hooks", "ema", "own average", "plateau on an epoch's mean"], {"hooks"})
)
@pytest.mark.parametrize("limit", [{"max_steps": 6}, {"max_steps": 8}, {"max_epochs": 1}], ids=str)
def test_raising_a_limit_gives_the_longer_run(tmp_path, name, limit):
    whole = Job(JOBS[name]).finish(max_steps=11)
    job = Job(JOBS[name], tmp_path).finish(**limit)
    job.events = {event: values for event, values in job.events.items() if event in whole.events}
    assert_same(job.finish(max_steps=11), whole)


def stopping_early(**arguments):
    """The loss falls, so this stops at the third validation."""
    return job_of(
        Module, lambda: [callbacks.EarlyStopping("val_loss", 100, patience=2)], **arguments
    )


@pytest.mark.parametrize(("interval", "last_step"), [(1.0, 12), (2, 6)])
def test_early_stopping_keeps_its_count_and_its_decision(tmp_path, interval, last_step):
    build = stopping_early(max_epochs=9, val_check_interval=interval)
    notices = [("batch", 4), ("batch", 5), ("validation", last_step, 1)]
    whole, job = check(build, tmp_path / "run", notices=notices)
    assert job.finish(max_epochs=20).trainer.global_step == last_step
    assert job.weights == whole.weights

    latest = CheckpaceCallback(tmp_path / "run", every="1h").latest()
    other = Job(build, tmp_path / "other")
    other.launch(latest)
    assert other.trainer.global_step > last_step
    assert job.finish(callbacks=[], max_epochs=4).trainer.global_step == 16


def test_the_best_model_is_the_uninterrupted_runs(tmp_path):
    def build_in(folder):
        def best():
            return [callbacks.ModelCheckpoint(folder, monitor="val_loss", save_last=True)]

        return job_of(Module, best, enable_checkpointing=True, val_check_interval=2)

    whole = Job(build_in(tmp_path / "whole")).finish()
    cut = Job(build_in(tmp_path / "cut"), tmp_path / "run", notices=[MID_EPOCH, IN_VALIDATION])
    best, expected = (
        cut.finish().finish().trainer.checkpoint_callback,
        whole.trainer.checkpoint_callback,
    )
    assert best.best_model_score == expected.best_model_score
    assert Path(best.best_model_path).name == Path(expected.best_model_path).name


def test_a_run_that_ran_out_of_time_goes_on_with_more(tmp_path):
    job = Job(job_of(), tmp_path)
    assert job.finish(max_time={"microseconds": 1}).trainer.global_step < 12
    assert job.finish(max_time={"hours": 1}).trainer.global_step == 12


@pytest.mark.parametrize("name", ["hooks", "ema"])
def test_a_notice_ends_a_validation_with_its_only_save(tmp_path, name):
    job = Job(JOBS[name], tmp_path, notices=[("validation", 8, 0)])
    assert not job.launch()
    assert (job.log[-1], saved_steps(tmp_path)) == (("validation", 8, 0), [8])
    assert records(tmp_path / "ledger", "saving")[0]["reason"] == "notice"


@pytest.mark.parametrize("moment", ["validation", "epoch end"])
def test_a_pause_that_was_long_is_saved_before_the_next(tmp_path, monkeypatch, moment):
    class Slow(Hooks):
        def validation_step(self, batch, index):
            super().validation_step(batch, index)
            self.wait("validation")

        def on_train_epoch_end(self):
            super().on_train_epoch_end()
            self.wait("epoch end")

        def wait(self, now):
            if now == moment:
                time.sleep({4: 0.3, 8: 60}.get(self.batches, 0))

    monkeypatch.setattr(pauses, "LONG_S", 0.25)
    notice = ("validation", 8, 0) if moment == "validation" else ("epoch end", 8)
    job, began = Job(job_of(Slow, limit_val_batches=1), tmp_path, notices=[notice]), time.time()
    assert not job.launch()
    assert time.time() - began < 30
    assert saved_steps(tmp_path) == [8]
    job.build = job_of(Hooks, limit_val_batches=1)
    assert_same(job.finish(), Job(job.build).finish())


def test_a_notice_ends_the_sanity_check(tmp_path):
    job = Job(job_of(num_sanity_val_steps=-1), tmp_path, notices=[("sanity check", 0)])
    assert not job.launch()
    assert job.log == [("sanity check", 0)]
    assert_same(job.finish(), Job(job.build).finish())


def test_a_notice_ends_a_replay(tmp_path):
    class Slow(IterableDataset):
        def __iter__(self):
            for index in range(8):
                if job.log and index == 1 and job.notices:
                    job.report(("replay",))
                    time.sleep(60)
                yield torch.tensor([float(index)])

    def build(report):
        return Module(report), {"fit": {"train_dataloaders": DataLoader(Slow(), 2)}}

    job = Job(build, tmp_path, kills=[("batch", 3)], every="2 steps")
    job.launch()
    job.notices, began = {("replay",)}, time.time()
    assert not job.launch()
    assert time.time() - began < 30
    assert saved_steps(tmp_path) == [2]
    assert job.finish().weights == Job(build).finish().weights


def test_without_the_exit_a_notice_ends_fit(tmp_path):
    job = Job(job_of(), tmp_path, notices=[MID_EPOCH, IN_VALIDATION], exit_on_notice=False)
    assert [job.launch() and job.trainer.global_step for _ in range(3)] == [6, 8, 12]
    assert_same(job, Job(job.build).finish())


def test_what_cannot_be_saved_fails_at_the_first_step(tmp_path):
    class Locked(lightning.Callback):
        def state_dict(self):
            return {"locks": [threading.Lock()]}

    job = Job(job_of(Module, lambda: [Locked()]), tmp_path)
    with pytest.raises(SaveError, match=r"\['callbacks'\]\[.*Locked'\]\['locks'\]\[0\] cannot"):
        job.launch()
    assert job.log[-1] == ("batch", 1)


def test_what_pytorch_would_not_load_is_named_at_the_first_step(tmp_path):
    class WithCode(Module):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["activation"] = nn.Tanh()

    Job(job_of(WithCode), tmp_path, kills=[("batch", 2)]).launch()
    (warning,) = records(tmp_path / "ledger", "finding")
    assert "Tanh" in warning["message"]


@dataclass
class Config:
    data: Path


class Configured(Module):
    """Its checkpoints hold a dataclass, a path, and a learning rate that is a NumPy scalar."""

    def __init__(self, report):
        super().__init__(report)
        self.save_hyperparameters({"flags": Namespace(config=Config(Path("data")))})

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.05)
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: np.cos(n / 9))]


def test_plain_data_in_a_checkpoint_is_loaded(tmp_path):
    check(job_of(Configured), tmp_path / "run", notices=[MID_EPOCH])
    assert not records(tmp_path / "run/ledger", "finding")
    with pytest.raises(UnpicklingError):
        Job(job_of(Configured), tmp_path / "other").launch(
            tmp_path / "run/checkpoint-12/checkpoint.ckpt"
        )


@pytest.mark.parametrize(("change", "verdict"), [(0, "same"), (1, "differs")])
def test_a_resume_checks_itself(tmp_path, change, verdict):
    class Changed(Module):
        def loss(self, batch):
            return super().loss(batch) + change

    job = Job(job_of(), tmp_path, kills=[("batch", 9)], every="5 steps")
    job.launch()
    Job(job_of(Changed), tmp_path).finish()
    (receipt,) = records(tmp_path / "ledger", "resumed")
    assert (receipt["step"], receipt["verdict"]) == (5, verdict)


def test_the_status_reaches_tensorboard_and_the_terminal(tmp_path, capsys):
    job = Job(job_of(log_every_n_steps=4), tmp_path / "run", notices=[MID_EPOCH], every="3 steps")
    job.launch()
    job.finish(logger=TensorBoardLogger(tmp_path, "board", 0))
    board = EventAccumulator(str(tmp_path / "board/version_0")).Reload()
    durable = [(event.step, event.value) for event in board.Scalars("checkpace/durable_step")]
    # The save of step 9 may still be on its way when step 11 is logged.
    assert durable in ([(7, 6), (11, 9)], [(7, 6), (11, 6)])
    assert [event.step for event in board.Scalars("train_loss_step")] == [7, 11]
    assert all(0 < event.value <= 1 for event in board.Scalars("checkpace/goodput"))
    assert f"Resumed step 6 from {tmp_path}/run/checkpoint-6, loaded in" in capsys.readouterr().err


@pytest.mark.parametrize("step", [4, 6])
def test_a_stock_checkpoint_starts_a_run(tmp_path, step):
    class InOrder(Module):
        def train_dataloader(self):
            return DataLoader(Samples(), 2)

    when = {"every_n_train_steps": 6} if step == 6 else {}
    stock = callbacks.ModelCheckpoint(tmp_path / "stock", "{step}", save_top_k=-1, **when)
    whole = Job(job_of(InOrder)).finish(callbacks=[stock], enable_checkpointing=True)
    job = Job(job_of(InOrder), tmp_path / "run", notices=[("batch", 7)])
    job.launch(tmp_path / f"stock/step={step}.ckpt")
    job.finish()
    batches = [("batch", number) for number in range(step + 1, 13)]
    assert [event for event in job.log if event[0] == "batch"] == batches
    assert [job.events[at][:4] for at in batches] == [whole.events[at][:4] for at in batches]


def test_stock_lightning_loads_our_checkpoints(tmp_path):
    job = Job(job_of(TwoOptimizers), tmp_path, notices=[MID_EPOCH])
    job.launch()
    stock = Job(job.build)
    stock.launch(CheckpaceCallback(tmp_path, every="1h").latest())
    assert stock.trainer.global_step == Job(job.build).finish().trainer.global_step


def test_the_tuners_trials_are_not_saved(tmp_path):
    module = Module(lambda *_: None)
    module.lr = 0.1
    callback = CheckpaceCallback(tmp_path / "run", every="2 steps", keep=9)
    trainer = lightning.Trainer(max_steps=3, callbacks=callback, default_root_dir=tmp_path, **QUIET)
    Tuner(trainer).lr_find(module, num_training=12)
    trainer.ckpt_path = None
    trainer.fit(module)
    assert [found.step for found in checkpace.checkpoints(tmp_path / "run").checkpoints] == [2, 3]
    trainer.validate(module, verbose=False)


def test_a_release_that_has_moved_a_hook_is_refused_at_launch(tmp_path, monkeypatch):
    loop = type(lightning.Trainer(**QUIET).fit_loop)
    monkeypatch.delattr(loop, "_load_combined_loader_states")
    with pytest.raises(InputError, match=r"has no Trainer\.fit_loop\._load_combined"):
        Job(job_of(), tmp_path).launch()
