"""Lightning and Fabric on several ranks, with real kills."""

import json
import os
import signal
from contextlib import nullcontext

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import checkpace
from tests.support.jobs import after_a_new_save, example, records, until, weights
from tests.support.lightning_jobs import Job, Module, Samples, Stream, assert_same, check, seed
from tests.support.processes import call
from tests.support.training import frozen

pytestmark = pytest.mark.slow


class OwnShare(Module):
    """Each rank has its own random numbers, its own stream, and its own running mean."""

    def setup(self, stage):
        seed(self.global_rank)

    def train_dataloader(self):
        stream = Stream(12, augmented=True)
        stream.samples.first = 20 * self.global_rank
        return DataLoader(stream, 2)

    def on_train_epoch_end(self):
        self.report(("mean", self.batches), self.trainer.callback_metrics["train_loss"].item())


class Uneven(Module):
    def val_dataloader(self):
        return DataLoader(Stream(4 + 4 * self.global_rank), 2)


class Sharded(Module):
    def configure_model(self):
        for part in (self.body, self.head):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def train_dataloader(self):
        return DataLoader(Samples(16, augmented=True), 2, shuffle=True)


def on_ranks(kind, **arguments):
    def build(report):
        ranks = {"devices": dist.get_world_size(), "strategy": "ddp"}
        if kind is Sharded:
            ranks["strategy"] = ModelParallelStrategy(dist.get_world_size(), 1)
        return kind(report), ranks | arguments

    return build


def on_rank_1(*events):
    return events if dist.get_rank() == 1 else ()


def check_on_ranks(build, folder, notices):
    """Only rank 1 gets the notices, so each rank launches until `fit` returns."""
    whole, cut = Job(build).finish(), Job(build, folder, notices=on_rank_1(*notices))
    launches = 1
    while not cut.launch():
        launches += 1
    assert launches == len(notices) + 1
    assert_same(cut, whole)
    return cut


def cut_ddp(folder):
    build = on_ranks(OwnShare, accumulate_grad_batches=2, val_check_interval=3)
    cut = check_on_ranks(build, folder / "own", [("validation", 3, 0), ("batch", 9)])
    # The first validation was left at once, with each rank's gradients still waiting.
    assert cut.log.count(("validation", 3, 1)) == 1
    check(build, folder / "killed", kills=[("batch", 5), ("batch", 13)], every="1 steps")
    check_on_ranks(on_ranks(Uneven), folder / "uneven", [("validation", 2, 3)])


def test_every_rank_goes_on_from_its_own_place(tmp_path):
    call(cut_ddp, tmp_path, ranks=2)


def note_samples(folder, job):
    with (folder / f"samples-{dist.get_rank()}").open("a") as file:
        for event, values in job.events.items():
            if event[0] == "batch":
                print(json.dumps([values[0], values[2][0]]), file=file)


class Wide(Module):
    def train_dataloader(self):
        return DataLoader(Samples(24), 2, shuffle=True)


def train_wide(folder):
    is_first_launch = not (folder / "run").exists()
    dist.barrier()
    job = Job(on_ranks(Wide), folder / "run", kills=[("batch", 9)] if is_first_launch else [])
    job.options["every"] = "8 steps"
    job.launch()
    job.events.pop(("batch", 9) if is_first_launch else None, None)
    note_samples(folder, job)


@pytest.mark.long
def test_another_world_size_uses_each_sample_once(tmp_path):
    call(train_wide, tmp_path, ranks=2)
    call(train_wide, tmp_path, ranks=3)
    epochs = {}
    for file in tmp_path.glob("samples-*"):
        for epoch, samples in map(json.loads, file.read_text().splitlines()):
            epochs.setdefault(epoch, []).extend(int(sample) for (sample,) in samples)
    assert set(epochs[1]) == set(range(24))
    # DistributedSampler gives every rank as many samples, which 16 do not allow for 3.
    assert len(epochs[1]) <= 26
    assert sorted(epochs[0]) == sorted(epochs[2]) == list(range(24))


def train_sharded(folder):
    """The first launch is killed, the second gets a notice, and the third finishes."""
    launch = len(records(folder / "ledger", "restore"))
    dist.barrier()
    job = Job(on_ranks(Sharded), folder, every="3 steps")
    if launch == 0:
        job.kills = {("batch", 5)}
        job.launch()
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)
    job.notices = set(on_rank_1(("validation", 8, 0)))
    assert not job.launch()
    assert job.launch()
    whole = Job(job.build).finish()
    assert job.weights == whole.weights
    assert job.events.items() <= whole.events.items()


def test_model_parallel_resumes_exactly(tmp_path):
    assert call(train_sharded, tmp_path, ranks=2, check=False).returncode == -signal.SIGKILL
    call(train_sharded, tmp_path, ranks=2)
    assert [found["step"] for found in records(tmp_path / "ledger", "restore")] == [None, 3, 8]


def train_with_fabric(batches, before_step=lambda step: None):
    """`batches` is given the state and the loader, and returns a context and the steps."""
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    seed(0)
    model = nn.Sequential(nn.Linear(1, 4), nn.Dropout(0.2), nn.Linear(4, 1))
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 0.01))
    loader = fabric.setup_dataloaders(DataLoader(Samples(16, augmented=True), 2, shuffle=True))
    seed(fabric.global_rank)
    context, steps = batches({"model": model, "optimizer": optimizer}, loader)
    with context:
        for step, batch in steps:
            before_step(step)
            fabric.backward(model(batch.float()).square().mean())
            optimizer.step()
            optimizer.zero_grad()
    return frozen(model)


def cut_fabric(folder):
    def with_a_run(state, loader):
        run = checkpace.Run(folder, state, every="6 steps")
        return run, run.batches(loader, steps=12)

    def without(state, loader):
        return nullcontext(), enumerate((batch for _ in range(3) for batch in loader), start=1)

    def kill(step):
        if is_first_launch and step == 8:
            until(lambda: records(folder / "ledger", "saved"))
            os.kill(os.getpid(), signal.SIGKILL)

    is_first_launch = not (folder / "ledger").exists()
    dist.barrier()
    cut = train_with_fabric(with_a_run, kill)
    assert cut == train_with_fabric(without)


def test_fabric_resumes_exactly(tmp_path):
    assert call(cut_fabric, tmp_path, ranks=2, check=False).returncode != 0
    call(cut_fabric, tmp_path, ranks=2)
    assert [found["step"] for found in records(tmp_path / "ledger", "restore")] == [None, 6]


@pytest.mark.long
@pytest.mark.parametrize("name", ["lightning_model_parallel.py", "with_fabric.py"])
def test_an_example_that_is_killed_ends_with_the_same_weights(tmp_path, name):
    folder, flags = tmp_path / "cut", ["--steps=60", "--workers=1"]
    with example(name, folder, *flags, "--every=7 steps", ranks=2) as job:
        after_a_new_save(job, folder / "ledger")
    resumed = weights(name, folder, *flags, "--every=1h", ranks=2)
    assert 0 < records(folder / "ledger", "restore")[-1]["step"] < 60
    assert resumed == weights(name, tmp_path / "whole", *flags, "--every=1h", ranks=2)
