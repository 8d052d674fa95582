"""A resumed Run gets the batches and the random numbers that a loop without checkpace gets."""

import os
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from checkpace import RestoreError, Run
from tests.support.custom_loaders import CUSTOM, forever
from tests.support.loaders import (
    LOADERS,
    Augmented,
    Cursor,
    ShuffleBuffer,
    prepared,
)
from tests.support.processes import call

pytestmark = pytest.mark.slow


def seeded(make):
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    return make()


def train_on(batch):
    """Draw from the generator that the loader may draw from too, as dropout does."""
    return [repr(batch), torch.rand(1).item()]


def without_checkpace(make, epochs):
    loader, seen = seeded(make), []
    for epoch in range(epochs):
        for owner in (loader, getattr(loader, "dataset", None), getattr(loader, "sampler", None)):
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)
        seen += [train_on(batch) for batch in loader]
    return seen


def launch(folder, make, settings_from=None, **loop):
    loader, state = seeded(make), {"seen": []}
    with Run(folder, state, every="1h", settings_from=settings_from) as run:
        for _, batch in run.batches(loader, **loop):
            state["seen"].append(train_on(batch))
    return state["seen"]


@pytest.mark.parametrize("name", LOADERS)
def test_it_resumes_as_if_never_stopped(tmp_path, name):
    make = LOADERS[name]
    if name == "persistent, looked at":
        # Workers that were already running are replaced, so their augmentation is another.
        expected = launch(tmp_path / "whole", make, epochs=3)
    else:
        expected = without_checkpace(make, 3)
    epoch = len(expected) // 3
    # An epoch's first and last steps, two stops in a row, one late in an epoch, and a finished run.
    for stop in (1, epoch, epoch + 9, epoch + 10):
        launch(tmp_path, make, steps=stop)
    launch(tmp_path, make, epochs=2)
    assert launch(tmp_path, make, epochs=3) == expected


@pytest.mark.parametrize("name", CUSTOM)
def test_a_scripts_own_loader_resumes_as_if_never_stopped(tmp_path, name):
    make = CUSTOM[name]
    launch(tmp_path, make, steps=5)
    launch(tmp_path, make, epochs=1)
    for stop in (16, 22, 27):
        launch(tmp_path, make, steps=stop)
    assert launch(tmp_path, make, epochs=4) == without_checkpace(make, 4)


def test_an_iterator_that_has_outlived_too_many_epochs_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("checkpace._run.data.place._MOST_EARLIER_STATES", 3)
    launch(tmp_path, CUSTOM["second loader"], steps=40)
    with pytest.raises(RestoreError, match="keeps an iterator"):
        launch(tmp_path, CUSTOM["second loader"], steps=41)
    assert len(launch(tmp_path, CUSTOM["second loader"], "script", steps=41)) == 41


def fetch_in_the_loop(folder, kind, steps):
    loader = seeded(lambda: kind(range(8), 2, shuffle=True))
    state = {"seen": []}
    if kind is StatefulDataLoader:
        state["loader"] = loader
    with Run(folder, state, every="1h") as run:
        batches = forever(loader)
        for _ in run.steps(steps):
            state["seen"].append(train_on(next(batches)))
    return state["seen"], [finding.code for finding in run.findings]


def test_a_loader_in_the_state_does_not_move_the_numbers_that_training_draws(tmp_path):
    expected = without_checkpace(lambda: StatefulDataLoader(range(8), 2, shuffle=True), 3)
    for stop in (1, 4, 6):
        fetch_in_the_loop(tmp_path, StatefulDataLoader, stop)
    assert fetch_in_the_loop(tmp_path, StatefulDataLoader, 12) == (expected, [])


def test_a_loop_that_reads_a_loader_with_no_place_is_told(tmp_path):
    assert fetch_in_the_loop(tmp_path, DataLoader, 2)[1] == []
    assert fetch_in_the_loop(tmp_path, DataLoader, 3)[1] == ["data_place_lost"]


@pytest.mark.parametrize("name", ["shuffled", "shuffle buffer", "stateful", "accelerate"])
def test_an_accumulation_may_span_two_epochs(tmp_path, name):
    loop = {"epochs": 3, "accumulate": 3}
    expected = launch(tmp_path / "whole", LOADERS[name], **loop)
    for stop in (3, 4, 8):
        launch(tmp_path, LOADERS[name], steps=stop, **loop)
    assert launch(tmp_path, LOADERS[name], **loop) == expected


def test_a_long_stream_that_shares_a_generator_with_training(tmp_path):
    def make():
        return DataLoader(ShuffleBuffer(700), 1)

    expected = launch(tmp_path / "whole", make, epochs=1)
    for stop in (200, 400, 600):
        launch(tmp_path, make, steps=stop)
    assert launch(tmp_path, make, epochs=1) == expected
    assert len({batch for batch, _ in expected}) == 700


def test_a_stream_whose_state_is_right_is_not_loaded_again(tmp_path):
    launch(tmp_path, lambda: StatefulDataLoader(Cursor(1000), 2), steps=400)
    yielded = []

    class Counted(Cursor):
        def __iter__(self):
            for sample in super().__iter__():
                yielded.append(int(sample))
                yield sample

    launch(tmp_path, lambda: StatefulDataLoader(Counted(1000), 2), steps=401)
    assert yielded[-2:] == [800, 801]
    assert yielded[0] > 0


def indices(seen):
    return [int(index) for batch, _ in seen for index in re.findall(r"\d+", batch)]


def test_another_batch_size_goes_on_at_the_very_next_sample(tmp_path):
    def of_size(size):
        return lambda: DataLoader(range(30), size, shuffle=True)

    launch(tmp_path, of_size(2), steps=4)
    launch(tmp_path, of_size(3), steps=6)
    seen = indices(launch(tmp_path, of_size(3), epochs=1))
    assert seen == indices(without_checkpace(of_size(2), 1))


def test_a_batch_sampler_gives_the_batch_size(tmp_path):
    for size, steps in [(2, 3), (3, 4)]:
        sampler = BatchSampler(range(30), size, False)
        seen = launch(
            tmp_path, lambda s=sampler: DataLoader(range(30), batch_sampler=s), steps=steps
        )
    assert indices(seen) == list(range(9))


def test_other_data_of_the_same_length_is_refused_unless_it_is_asked_for(tmp_path):
    launch(tmp_path, lambda: DataLoader(range(10), 2), steps=2)
    with pytest.raises(RestoreError, match="not those that the checkpoint was trained on"):
        launch(tmp_path, lambda: DataLoader(range(100, 110), 2), steps=3)
    seen = launch(tmp_path, lambda: DataLoader(range(100, 110), 2), "script", steps=3)
    assert indices(seen) == [0, 1, 2, 3, 104, 105]


def test_a_script_with_no_seed_is_told_and_goes_on(tmp_path):
    for steps in (2, 4):
        torch.seed()
        with Run(tmp_path, {}, every="1h") as run:
            list(run.batches(DataLoader(torch.randn(20), 2), steps=steps))
    assert (run.step, [finding.code for finding in run.findings]) == (4, ["data_changed"])


class Unseeded(IterableDataset):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(1000).tolist())


class UnseededAugmentation(Augmented):
    def __getitem__(self, index):
        return index + np.random.default_rng().random() / 2


def test_an_order_that_cannot_be_repeated_is_refused(tmp_path):
    launch(tmp_path, lambda: DataLoader(Unseeded(), 2), steps=5)
    with pytest.raises(RestoreError, match="Seed its shuffle"):
        launch(tmp_path, lambda: DataLoader(Unseeded(), 2), steps=6)


def test_samples_that_are_objects_are_checked_too(tmp_path):
    def make():
        return DataLoader(Unseeded(), 2, collate_fn=lambda rows: SimpleNamespace(first=rows[0]))

    launch(tmp_path, make, steps=5)
    with pytest.raises(RestoreError, match="Seed its shuffle"):
        launch(tmp_path, make, steps=6)


def test_a_batch_may_name_a_type(tmp_path):
    assert len(launch(tmp_path, lambda: [{"dtype": np.float32}], steps=2)) == 2


def test_augmentation_that_cannot_be_repeated_is_no_reason_to_refuse(tmp_path):
    seen = []
    for loop in ({"steps": 5}, {"epochs": 1}):
        loader = seeded(lambda: DataLoader(UnseededAugmentation(), 2, shuffle=True))
        with Run(tmp_path, {}, every="1h") as run:
            seen += [int(x) for _, batch in run.batches(loader, **loop) for x in batch]
    assert (sorted(seen), run.findings) == (list(range(22)), [])


def test_data_that_is_split_inside_the_run_is_split_alike(tmp_path):
    seen = []
    for steps in (3, 10):
        torch.manual_seed(0)
        with Run(tmp_path, {}, every="1h") as run:
            half, _ = torch.utils.data.random_split(range(20), [10, 10])
            seen += [train_on(batch) for _, batch in run.batches(DataLoader(half), steps=steps)]
    assert len({batch for batch, _ in seen}) == 10


def test_a_checkpoint_with_no_place_skips_as_many_batches(tmp_path):
    with Run(tmp_path, {}, every="1h") as run:
        list(run.steps(7))
    with Run(tmp_path, {}, every="1h") as run:
        batches = [batch for _, batch in run.batches(range(5), steps=9, accumulate=2)]
    assert (batches, run.epoch) == ([[4, 0], [1, 2]], 3)


class Files(IterableDataset):
    def __iter__(self):
        size, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
        return (10 * file + row for file in range(rank, 2, size) for row in range(10))


def print_samples(folder, kind, steps):
    torch.manual_seed(0)
    kind = str(kind)
    if kind == "stream":
        loader = DataLoader(Files(), 2)
    elif kind == "accelerate":
        loader = prepared(DataLoader(range(24), 2, shuffle=True))
    else:
        loader = DataLoader(range(24), 2, sampler=DistributedSampler(range(24)))
    with Run(folder, {}, every="1h") as run:
        for _, batch in run.batches(loader, steps=int(str(steps)), epochs=1):
            os.write(1, "".join(f"{sample} " for sample in batch.tolist()).encode())


@pytest.mark.parametrize("kind", ["sampler", "accelerate"])
def test_on_other_world_sizes_each_sample_comes_once(tmp_path, kind):
    launches = [(2, 1), (2, 2), (1, 4), (1, 6), (2, 99)]
    outputs = [call(print_samples, tmp_path, kind, steps, ranks=n).stdout for n, steps in launches]
    assert sorted(map(int, " ".join(outputs).split())) == list(range(24))


def test_a_stream_that_ranks_share_out_is_refused_on_another_world_size(tmp_path):
    call(print_samples, tmp_path, "stream", 2, ranks=2)
    refused = call(print_samples, tmp_path, "stream", 4, ranks=1, check=False)
    assert "Finish this epoch with the same number of ranks" in refused.stderr
    resumed = call(print_samples, tmp_path, "stream", 3, ranks=2)
    assert sorted(resumed.stdout.split()) == ["14", "15", "4", "5"]
