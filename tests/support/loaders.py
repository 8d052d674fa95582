"""Loaders of every kind in use. Each sample shows its index and its augmentation."""

import random

import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Sampler,
    get_worker_info,
)
from torchdata.stateful_dataloader import StatefulDataLoader

SAMPLES = 22
MODULE_DICE = np.random.default_rng(0)


def noise():
    return (torch.rand(1).item() + random.random() + np.random.rand()) / 4  # noqa: NPY002


class Augmented(Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return index + noise()


class OwnDice(Augmented):
    def __init__(self):
        self.transforms = [Jitter()]

    def __getitem__(self, index):
        return self.transforms[0](index)


class Jitter:
    def __init__(self):
        self.dice = np.random.default_rng(3)

    def __call__(self, index):
        return index + self.dice.random() / 2


class ModuleDice(Augmented):
    def __init__(self):
        MODULE_DICE.bit_generator.state = np.random.default_rng(0).bit_generator.state

    def __getitem__(self, index):
        return index + MODULE_DICE.random() / 2


class ShardCache(Augmented):
    """A number of it is true only together with a cache, which no checkpoint holds."""

    def __init__(self):
        self.shard, self.rows = -1, None

    def __getitem__(self, index):
        if index // 100 != self.shard:
            self.shard, self.rows = index // 100, {row: float(row) for row in range(SAMPLES)}
        return self.rows[index]


class ShufflesInPlace(Sampler):
    def __init__(self, kind=list):
        self.dice, self.order = random.Random(0), kind(range(SAMPLES))

    def __iter__(self):
        self.dice.shuffle(self.order)
        return iter([int(index) for index in self.order])


class CountsItsCalls(Sampler):
    def __init__(self):
        self.calls = 0

    def __iter__(self):
        self.calls += 1
        return iter(random.Random(self.calls).sample(range(SAMPLES), SAMPLES))


class DrawsAsItGoes(Sampler):
    def __iter__(self):
        left = list(range(SAMPLES))
        while left:
            yield left.pop(torch.randint(len(left), ()).item())


class ShuffleBuffer(IterableDataset):
    """A stream with no length, which shuffles with the generator that dropout also draws from."""

    def __init__(self, samples=SAMPLES):
        self.samples = samples

    def __iter__(self):
        worker, buffer = get_worker_info(), []
        first, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        for index in range(first, self.samples, stride):
            buffer.append(float(index))
            if len(buffer) == 5:
                yield buffer.pop(torch.randint(5, ()).item())
        yield from buffer


class Cursor(IterableDataset):
    """A stream whose state_dict is right."""

    def __init__(self, samples=SAMPLES):
        self.samples, self.next, self.loaded = samples, 0, 0

    def __iter__(self):
        while self.next < self.samples:
            self.next += 1
            self.loaded += 1
            yield self.next - 1 + noise()
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def shuffled_rows():
    """The state_dict of these streams leaves out the rows that wait in the shuffle buffer."""
    import datasets

    rows = datasets.Dataset.from_dict({"x": list(range(SAMPLES))})
    return rows.to_iterable_dataset(2).shuffle(seed=1, buffer_size=8)


def prepared(loader, **options):
    from accelerate import Accelerator, DataLoaderConfiguration

    config = DataLoaderConfiguration(**options)
    return Accelerator(cpu=True, dataloader_config=config).prepare(loader)


def looked_at(loader):
    next(iter(loader))
    return loader


def own_generator():
    return torch.Generator().manual_seed(1)


PERSISTENT = {"num_workers": 2, "persistent_workers": True}
IN_PROCESS = {
    "list": lambda: [float(index) for index in range(11)],
    "shuffled": lambda: DataLoader(Augmented(), 2, shuffle=True),
    "own generator": lambda: DataLoader(Augmented(), 2, True, generator=own_generator()),
    "set_epoch": lambda: DataLoader(Augmented(), sampler=DistributedSampler(Augmented(), 2, 0)),
    "transform's generator": lambda: DataLoader(OwnDice(), 2, shuffle=True),
    "module's generator": lambda: DataLoader(ModuleDice(), 2, shuffle=True),
    "shard cache": lambda: DataLoader(ShardCache(), 2, shuffle=True),
    "list shuffled in place": lambda: DataLoader(Augmented(), 2, sampler=ShufflesInPlace()),
    "array shuffled in place": lambda: DataLoader(
        Augmented(), 2, sampler=ShufflesInPlace(np.array)
    ),
    "sampler that counts": lambda: DataLoader(Augmented(), 2, sampler=CountsItsCalls()),
    "sampler that draws late": lambda: DataLoader(Augmented(), 2, sampler=DrawsAsItGoes()),
    "shuffle buffer": lambda: DataLoader(ShuffleBuffer(), 2),
    "stateful": lambda: StatefulDataLoader(Augmented(), 2, shuffle=True),
    "stateful, own sampler": lambda: StatefulDataLoader(Augmented(), 2, sampler=ShufflesInPlace()),
    "stateful stream": lambda: StatefulDataLoader(Cursor(), 2),
    "stateful, plain stream": lambda: StatefulDataLoader(ShuffleBuffer(), 2),
    "datasets": lambda: DataLoader(shuffled_rows(), 2),
    "stateful datasets": lambda: StatefulDataLoader(shuffled_rows(), 2),
    "accelerate": lambda: prepared(DataLoader(Augmented(), 2, shuffle=True)),
    "accelerate, seedable": lambda: prepared(
        DataLoader(Augmented(), 2, shuffle=True), use_seedable_sampler=True
    ),
    "accelerate, stream": lambda: prepared(DataLoader(ShuffleBuffer(), 2)),
    "accelerate, stateful": lambda: prepared(
        DataLoader(Augmented(), 2, shuffle=True), use_stateful_dataloader=True
    ),
    "accelerate, stateful datasets": lambda: prepared(
        DataLoader(shuffled_rows(), 2), use_stateful_dataloader=True
    ),
}
WITH_WORKERS = {
    "workers": lambda: DataLoader(Augmented(), 2, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(Augmented(), 2, shuffle=True, **PERSISTENT),
    "persistent, looked at": lambda: looked_at(DataLoader(OwnDice(), 2, True, **PERSISTENT)),
    "persistent stream": lambda: DataLoader(ShuffleBuffer(), 2, **PERSISTENT),
    "stateful workers": lambda: StatefulDataLoader(Augmented(), 2, True, num_workers=2),
    "stateful, persistent": lambda: StatefulDataLoader(Augmented(), 2, True, **PERSISTENT),
    "stateful stream, workers": lambda: StatefulDataLoader(Cursor(11), 2, num_workers=2),
    "stateful datasets, persistent": lambda: StatefulDataLoader(shuffled_rows(), 2, **PERSISTENT),
}
LOADERS = IN_PROCESS | WITH_WORKERS
