"""Lightning's place in the data: every kind of loader, stopped at every kind of step."""

import pickle
import random

import datasets
import lightning
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

from checkpace import RestoreError
from tests.support.lightning_jobs import Job, Module, Samples, Stream, cases, check


def given(make_loader, make_validation=None, **arguments):
    """Build a job whose loaders are passed to `fit`."""

    def build(report):
        fit = {"train_dataloaders": make_loader()}
        if make_validation:
            fit["val_dataloaders"] = make_validation()
        return Module(report), arguments | {"fit": fit}

    return build


def asked_for(make_loader, **arguments):
    """Build a job whose module makes its loader when Lightning asks."""

    class Asking(Module):
        train_dataloader = make_loader

    return lambda report: (Asking(report), dict(arguments))


def shuffled(kind=DataLoader, size=8, **options):
    return kind(Samples(size, augmented=True), 2, shuffle=True, **options)


def one_generator_for_both(report):
    generator = torch.Generator().manual_seed(3)
    loaders = {
        "train_dataloaders": shuffled(generator=generator),
        "val_dataloaders": shuffled(generator=generator),
    }
    return Module(report), {"fit": loaders}


def random_subset(module):
    chosen = torch.randperm(100)[: 8 + 2 * module.current_epoch].tolist()
    return DataLoader(Subset(Samples(100), chosen), 2, shuffle=True)


def by_epoch(module):
    data = Samples()
    return DataLoader(data, 2, sampler=DistributedSampler(data, 1, 0))


class ShuffleBuffer(IterableDataset):
    def __iter__(self):
        buffer = []
        for sample in Stream(8):
            buffer.append(sample)
            if len(buffer) == 3:
                yield buffer.pop(random.randrange(3))
        yield from buffer


class Cursor(IterableDataset):
    """It has no end, and each epoch goes on where the last one stopped."""

    def __init__(self):
        self.place = 0

    def __iter__(self):
        while True:
            self.place += 1
            yield torch.tensor([self.place % 11.0])

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Estimating(Module):
    def train_dataloader(self):
        return shuffled(StatefulDataLoader)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.05)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Curriculum(Module):
    """Its hook tells the dataset which samples to give."""

    def train_dataloader(self):
        return DataLoader(Samples(), 2, shuffle=True)

    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.first += 10


class Splitting(lightning.LightningDataModule):
    def train_dataloader(self):
        self.calls = getattr(self, "calls", 0) + 1
        return DataLoader(Samples(first=10 * self.calls), 2, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Subset(Samples(100), torch.randperm(100)[:4].tolist()), 2)


class SelfResuming(lightning.LightningDataModule):
    """It skips the samples that its own state says were used."""

    used = 0

    def train_dataloader(self):
        return DataLoader(Subset(Samples(100), range(self.used, 100)), 2)

    def val_dataloader(self):
        return DataLoader(Samples(2), 2)

    def state_dict(self):
        return {"used": 2 * self.trainer.global_step}

    def load_state_dict(self, state):
        self.used = state["used"]


class Collating(lightning.LightningDataModule):
    """Its loaders refer to it, and so to the trainer, which a spawned worker is sent."""

    def collate(self, samples):
        # Spawning a worker would take seconds, and pickles the same.
        pickle.loads(pickle.dumps(self.trainer))
        return torch.stack(samples)

    def train_dataloader(self):
        return shuffled(collate_fn=self.collate)

    def val_dataloader(self):
        return shuffled(size=2, collate_fn=self.collate)


class OwnLoader:
    """It is no DataLoader. Its state says the epoch and the place, as LitData's does."""

    def __init__(self):
        self.state = {"epoch": 0, "place": 0}

    def __iter__(self):
        if self.state["place"] == 4:
            self.state = {"epoch": self.state["epoch"] + 1, "place": 0}
        while self.state["place"] < 4:
            self.state["place"] += 1
            yield torch.tensor([[self.state["place"]], [self.state["epoch"]]])

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = dict(state)


class OwnSizedLoader(OwnLoader):
    def __len__(self):
        return 4


class Fetching(Module):
    """It takes two batches in each step."""

    def training_step(self, dataloader_iter):
        first, index, _ = next(dataloader_iter)
        return super().training_step([first, next(dataloader_iter)[0]], index // 2)

    def train_dataloader(self):
        return shuffled(size=16)


class Streaming(Module):
    def train_dataloader(self):
        rows = datasets.Dataset.from_dict({"x": [[float(n)] for n in range(8)]})
        stream = rows.to_iterable_dataset(2).shuffle(seed=1, buffer_size=3).with_format("torch")
        return StatefulDataLoader(stream, 2)

    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch)


class Skipping(Module):
    def on_train_batch_start(self, batch, index):
        return -1 if (self.current_epoch, index) == (1, 3) else None


def with_datamodule(kind, **arguments):
    return lambda report: (Module(report), arguments | {"fit": {"datamodule": kind()}})


def combined(mode):
    return lambda: CombinedLoader({"long": shuffled(), "short": shuffled(size=3)}, mode)


RELOADING = {"reload_dataloaders_every_n_epochs": 1}
JOBS = {
    "plain": given(shuffled),
    "plain, by steps": given(shuffled, max_steps=11, max_epochs=-1),
    "stateful": given(lambda: shuffled(StatefulDataLoader)),
    "one generator for both": one_generator_for_both,
    "stream": given(lambda: DataLoader(Stream(augmented=True), 2)),
    "stateful stream": given(lambda: StatefulDataLoader(Stream(augmented=True), 2)),
    "shuffle buffer": given(lambda: DataLoader(ShuffleBuffer(), 2)),
    "endless": given(lambda: StatefulDataLoader(Cursor(), 2), max_steps=12, val_check_interval=4),
    "endless, in epochs": given(lambda: StatefulDataLoader(Cursor(), 2), limit_train_batches=4),
    "list": given(lambda: [shuffled(), shuffled(size=3)]),
    "shortest": given(combined("min_size"), max_epochs=5),
    "longest": given(combined("max_size")),
    "cycled streams": given(lambda: [DataLoader(Stream(8), 2), DataLoader(Stream(5), 2)]),
    "limited": given(lambda: shuffled(size=20), limit_train_batches=4),
    "accumulating": given(lambda: shuffled(size=14), accumulate_grad_batches=3),
    "validating inside a step": given(
        lambda: shuffled(size=14), accumulate_grad_batches=3, val_check_interval=4
    ),
    "random subset": asked_for(random_subset),
    "reloaded": asked_for(random_subset, **RELOADING),
    "reloaded every other epoch": asked_for(random_subset, reload_dataloaders_every_n_epochs=2),
    "reloaded, by epoch": asked_for(by_epoch, **RELOADING),
    "same loader reloaded": given(shuffled, **RELOADING),
    "estimated steps": lambda report: (Estimating(report), {}),
    "curriculum": lambda report: (Curriculum(report), {}),
    "datamodule": with_datamodule(Splitting, num_sanity_val_steps=0, check_val_every_n_epoch=2),
    "datamodule, reloaded": with_datamodule(Splitting, **RELOADING),
    "datamodule that resumes": with_datamodule(SelfResuming, max_steps=9, val_check_interval=4),
    "own loader": given(OwnLoader),
    "own loader with a length": given(OwnSizedLoader),
    "list of batches": given(lambda: torch.arange(8.0).view(4, 2, 1)),
    "fetching for itself": lambda report: (Fetching(report), {}),
    "epoch cut short": lambda report: (Skipping(report), {}),
    "validating across epochs": given(shuffled, val_check_interval=3, check_val_every_n_epoch=None),
    "overfitting": given(lambda: shuffled(size=20), overfit_batches=4),
    "shuffled stream of datasets": lambda report: (Streaming(report), {}),
}
WITH_WORKERS = {
    "persistent workers": given(
        lambda: shuffled(num_workers=1, persistent_workers=True),
        lambda: DataLoader(Samples(4), 2, num_workers=1, persistent_workers=True),
    ),
    "workers": given(lambda: shuffled(num_workers=2)),
    "stateful workers": given(lambda: shuffled(StatefulDataLoader, num_workers=2)),
    "stream's workers": given(lambda: DataLoader(Stream(augmented=True), 2, num_workers=2)),
    "limited persistent workers": given(
        lambda: shuffled(size=20, num_workers=1, persistent_workers=True), limit_train_batches=4
    ),
    "reloaded workers": asked_for(
        lambda module: DataLoader(
            data := Samples(), 2, sampler=DistributedSampler(data, 1, 0), num_workers=1
        ),
        **RELOADING,
    ),
}


def moments(whole, seed):
    """Choose an epoch's first batch, one's last, one in between, and a validation's batch."""
    batches = [event for event in whole.events if event[0] == "batch"]
    firsts = [event for event in batches if whole.events[event][1] == 0]
    lasts = [batches[batches.index(first) - 1] for first in firsts[1:]]
    validations = [event for event in whole.events if event[0] == "validation"]
    kinds = [firsts, lasts, batches[1:-1], validations]
    chooser = random.Random(seed)
    return {chooser.choice(kind) for kind in kinds if kind}


def check_cut(name, folder, how, seed):
    build = (JOBS | WITH_WORKERS)[name]
    cuts = moments(Job(build).finish(), f"{name} {how} {seed}")
    if how == "notices":
        _, cut = check(build, folder, notices=cuts)
        batches = [event for event in cut.log if event[0] == "batch"]
        assert len(batches) == len(set(batches))
    else:
        check(build, folder, kills=cuts, every=f"{1 + seed % 3} steps")


USUAL = {
    "plain",
    "stream",
    "list",
    "validating inside a step",
    "reloaded",
    "estimated steps",
    "curriculum",
    "datamodule that resumes",
    "own loader",
}


@pytest.mark.parametrize("name", cases(JOBS, USUAL))
def test_notices_change_nothing(tmp_path, name):
    check_cut(name, tmp_path, "notices", seed=0)


@pytest.mark.parametrize("name", ["stateful", "accumulating"])
def test_kills_change_nothing(tmp_path, name):
    check_cut(name, tmp_path, "kills", seed=1)


@pytest.mark.slow
def test_persistent_workers_go_on_with_their_random_numbers(tmp_path):
    check_cut("persistent workers", tmp_path, "notices", seed=0)


@pytest.mark.long
@pytest.mark.parametrize("how", ["notices", "kills"])
@pytest.mark.parametrize("name", JOBS | WITH_WORKERS)
def test_other_moments(tmp_path, name, how):
    for seed in (2, 3):
        check_cut(name, tmp_path / str(seed), how, seed)


@pytest.mark.long
@pytest.mark.parametrize("name", JOBS | WITH_WORKERS)
def test_a_notice_at_every_batch(tmp_path, name):
    build = (JOBS | WITH_WORKERS)[name]
    batches = [event for event in Job(build).finish().events if event[0] == "batch"]
    check(build, tmp_path, notices=batches)


def samples_by_epoch(job):
    epochs = {}
    for event, values in job.events.items():
        if event[0] == "batch":
            epochs.setdefault(values[0], []).extend(int(sample) for (sample,) in values[2][0])
    return [sorted(samples) for samples in epochs.values()]


@pytest.mark.parametrize("batch_size", [3, 16])
def test_another_batch_size_uses_each_sample_once(tmp_path, batch_size):
    job = Job(given(lambda: DataLoader(Samples(10), 2, True)), tmp_path, notices=[("batch", 7)])
    job.launch()
    job.build = given(lambda: DataLoader(Samples(10), batch_size, True))
    job.finish()
    assert samples_by_epoch(job) == [list(range(10))] * 3
    assert sum(event[0] == "validation" and event[2] == 0 for event in job.log) == 3
    assert job.trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.05 * 0.9**3)


def test_a_stream_that_cannot_be_read_again_is_refused(tmp_path):
    class Unseeded(IterableDataset):
        def __iter__(self):
            return (torch.tensor([random.SystemRandom().random()]) for _ in range(8))

    job = Job(given(lambda: DataLoader(Unseeded())), tmp_path, notices=[("batch", 3)])
    job.launch()
    with pytest.raises(RestoreError, match="Seed its shuffle"):
        job.launch()


def test_the_trainer_can_be_sent_to_a_spawned_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(Module, "__getstate__", lambda module: {})
    job = Job(with_datamodule(Collating, max_epochs=2), tmp_path, notices=[("batch", 4)]).finish()
    assert job.trainer.global_step == 8


def test_the_script_sees_its_own_loader(tmp_path):
    loader = shuffled()
    job = Job(given(lambda: loader), tmp_path).finish()
    assert job.trainer.train_dataloader is loader
    assert type(job.trainer.fit_loop._combined_loader) is CombinedLoader
