"""A small Lightning job that records what it does, run whole or cut at chosen moments.

The whole run is stock Lightning's, with no callback of ours. An event is named by what happened and
when, such as ("batch", 5) or ("validation", 8, 0), where 5 and 8 count the batches begun so far.
"""

import logging
import random
import signal
import warnings
from contextlib import contextmanager

import lightning
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset, IterableDataset

from checkpace.integrations.lightning import CheckpaceCallback
from tests.support.training import frozen

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_checkpointing": False,
    "enable_model_summary": False,
}


class Killed(BaseException):
    """Ends a launch with no save."""


def noise():
    """Draw from each of the process's generators."""
    return (torch.rand(()).item() + random.random() + np.random.rand()) / 100  # noqa: NPY002


class Samples(Dataset):
    def __init__(self, size=8, *, augmented=False, first=0):
        self.size, self.augmented, self.first = size, augmented, first

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.tensor([self.first + index + (noise() if self.augmented else 0.0)])


class Stream(IterableDataset):
    def __init__(self, size=8, *, augmented=False):
        self.samples = Samples(size, augmented=augmented)

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        first, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        return (self.samples[index] for index in range(first, len(self.samples), stride))


class Module(lightning.LightningModule):
    """It has dropout and momentum, and reports each batch, validation and epoch to `report`."""

    def __init__(self, report):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Dropout(0.2))
        self.head = nn.Linear(4, 1)
        self.report = report

    @property
    def batches(self):
        return self.trainer.fit_loop.epoch_loop.batch_progress.total.ready

    def loss(self, batch):
        samples = torch.cat([part for part in tree_leaves(batch) if part is not None]).float()
        return (self.head(self.body(samples / 8)) - 1).square().mean() * (1 + noise())

    def report_batch(self, batch, index, loss):
        samples = [None if part is None else part.tolist() for part in tree_leaves(batch)]
        rates = [group["lr"] for found in self.trainer.optimizers for group in found.param_groups]
        self.report(("batch", self.batches), self.current_epoch, index, samples, rates, loss.item())

    def training_step(self, batch, index):
        loss = self.loss(batch)
        self.report_batch(batch, index, loss)
        self.log("train_loss", loss, on_epoch=True, batch_size=2)
        return loss

    def validation_step(self, batch, index):
        loss = self.loss(batch)
        if self.trainer.sanity_checking:
            self.report(("sanity check", index))
        else:
            self.report(("validation", self.batches, index), batch.tolist(), loss.item())
        self.log("val_loss", loss, batch_size=2)

    def train_dataloader(self):
        return DataLoader(Samples(), 2, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Samples(6), 2)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


class Job:
    """`build` is given a `report` function, and returns a module and the Trainer's arguments.

    Among those, "fit" holds the arguments of `fit`.
    """

    def __init__(self, build, folder=None, *, notices=(), kills=(), **options):
        self.build, self.folder = build, folder
        self.options = {"every": "1h", "exit_on_notice": True} | options
        self.notices, self.kills = set(notices), set(kills)
        self.events = {}
        self.log = []
        """The name of every event in order, with those that were repeated."""

    def report(self, event, *values):
        self.log.append(event)
        assert self.events.setdefault(event, values) == values, f"{event} was repeated otherwise"
        if event in self.notices:
            self.notices.remove(event)
            signal.raise_signal(signal.SIGTERM)
        if event in self.kills:
            self.kills.remove(event)
            raise Killed

    def launch(self, path=None, **changes):
        """Launch once. Return whether `fit` returned."""
        seed(0)
        # Averaging copies the module, and with it whatever a bound method belongs to.
        self.module, arguments = self.build(lambda *words: self.report(*words))
        arguments = QUIET | {"max_epochs": 3} | arguments | changes
        fit = arguments.pop("fit", {})
        if self.folder:
            callback = CheckpaceCallback(self.folder, **self.options)
            arguments["callbacks"] = [callback, *arguments.get("callbacks", ())]
            path = path or callback.latest()
        with _quiet(), _handlers_restored():
            self.trainer = lightning.Trainer(**arguments)
            try:
                self.trainer.fit(self.module, **fit, ckpt_path=path)
            except Killed:
                return False
            except SystemExit as error:
                if error.code != 75:
                    raise
                return False
        return True

    def finish(self, **changes):
        for _ in range(len(self.notices) + len(self.kills) + 1):
            if self.launch(**changes):
                return self
        raise AssertionError("The job was launched after every cut, and did not finish.")

    @property
    def weights(self):
        return frozen(self.module)


def cases(names, usual):
    """Make a test's parameters. All but the `usual` ones are left to `make test-all`."""
    return [name if name in usual else pytest.param(name, marks=pytest.mark.long) for name in names]


def seed(number):
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)  # noqa: NPY002


def assert_same(cut, whole):
    """Compare two jobs bit for bit."""
    for event, values in whole.events.items():
        if event[0] != "sanity check":
            assert cut.events.get(event) == values, event
    assert cut.events.keys() <= whole.events.keys()
    assert cut.weights == whole.weights


def check(build, folder, **cuts):
    """Run a job whole and cut, and compare them. Return both."""
    whole, cut = Job(build).finish(), Job(build, folder, **cuts).finish()
    assert not cut.notices | cut.kills, "These moments never came."
    assert_same(cut, whole)
    return whole, cut


@contextmanager
def _quiet():
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=UserWarning)
        yield


@contextmanager
def _handlers_restored():
    """A job that exits after a notice keeps its handlers, since its process is about to end."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
