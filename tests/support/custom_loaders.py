"""Loaders as scripts write them, which keep state where no library would."""

import functools
import random

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    IterableDataset,
    RandomSampler,
    Sampler,
    Subset,
)
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.support.loaders import SAMPLES, Augmented, OwnDice

DICE = random.Random()


class Buckets(Sampler):
    def __init__(self):
        self.by_length = {10: list(range(8)), 20: list(range(8, SAMPLES))}

    def __iter__(self):
        batches = []
        for bucket in self.by_length.values():
            random.shuffle(bucket)
            batches += [bucket[first : first + 2] for first in range(0, len(bucket), 2)]
        random.shuffle(batches)
        return iter(batches)


class OrdersOnFirstUse(Sampler):
    def __iter__(self):
        if not hasattr(self, "order"):
            self.order, self.dice = torch.randperm(SAMPLES).tolist(), random.Random(3)
        return iter(self.dice.sample(self.order, SAMPLES))


class ShufflesItsTensor:
    def __init__(self):
        self.rows = torch.randn(SAMPLES, 2)

    def __iter__(self):
        self.rows, self.given = self.rows[torch.randperm(SAMPLES)], 0
        return self

    def __next__(self):
        if self.given == SAMPLES:
            raise StopIteration
        self.given += 2
        return self.rows[self.given - 2 : self.given]


class PacksTokens(IterableDataset):
    """The tokens that are left at an epoch's end begin the next."""

    def __init__(self):
        self.tokens = []

    def __iter__(self):
        for document in range(7):
            self.tokens += [document] * 5
            while len(self.tokens) >= 3:
                block, self.tokens = self.tokens[:3], self.tokens[3:]
                yield torch.tensor(block)


def jitter(index):
    return index + DICE.random()


class CallsAHelper(Augmented):
    dice = random.Random()

    def __init__(self):
        DICE.seed(0)
        self.dice.seed(1)

    def __getitem__(self, index):
        return self.augment(index)

    def augment(self, index):
        return jitter(index) + self.dice.random()


class CountsSamples(Augmented):
    def __init__(self):
        self.loaded = 0

    def __getitem__(self, index):
        self.loaded += 1
        return index + self.loaded / 1000


def collate(samples, dice):
    return [sample + dice.random() for sample in samples]


def forever(loader):
    while True:
        yield from loader


class WithUnlabelled:
    """Pairs each batch with one of a second loader, which goes round at its own pace."""

    def __init__(self, labelled, unlabelled):
        self.labelled, self.unlabelled = labelled, forever(unlabelled)

    def __iter__(self):
        return zip(self.labelled, self.unlabelled, strict=False)


class NeverRestarts(DataLoader):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        object.__setattr__(self, "batch_sampler", forever(self.batch_sampler))
        self.iterator = super().__iter__()

    def __iter__(self):
        return (next(self.iterator) for _ in range(11))


class OnDevice:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return (batch.to("cpu") for batch in self.loader)


def shuffled(dataset, batch_size=2, **options):
    return DataLoader(dataset, batch_size, shuffle=True, **options)


CUSTOM = {
    "buckets": lambda: DataLoader(Augmented(), batch_sampler=Buckets()),
    "order on first use": lambda: DataLoader(Augmented(), 2, sampler=OrdersOnFirstUse()),
    "its own iterator": ShufflesItsTensor,
    "packed tokens": lambda: DataLoader(PacksTokens(), None),
    "helper's generator": lambda: shuffled(CallsAHelper()),
    "partial": lambda: shuffled(
        Augmented(), collate_fn=functools.partial(collate, dice=np.random.default_rng(1))
    ),
    "many datasets": lambda: shuffled(
        Subset(ConcatDataset([OwnDice() for _ in range(40)]), range(SAMPLES))
    ),
    "stateful, PyTorch's sampler": lambda: StatefulDataLoader(
        Augmented(), batch_sampler=BatchSampler(RandomSampler(range(SAMPLES)), 2, False)
    ),
    "stateful, dataset that counts": lambda: StatefulDataLoader(CountsSamples(), 2, shuffle=True),
    "second loader": lambda: WithUnlabelled(shuffled(Augmented()), shuffled(Augmented(), 3)),
    "never restarts": lambda: NeverRestarts(Augmented(), 2, shuffle=True),
    "wrapped workers": lambda: OnDevice(
        shuffled(Augmented(), num_workers=1, persistent_workers=True)
    ),
}
