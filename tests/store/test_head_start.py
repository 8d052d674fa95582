"""A save's first files are written while the others are still being copied."""

import time

import pytest
import torch

import checkpace
from checkpace._store import shards, staging
from tests.store.helpers import steps
from tests.support.training import frozen


def four_files(step):
    return {name: torch.full((300_000,), float(step + n)) for n, name in enumerate("abcd")}


@pytest.fixture
def before_second_copy(monkeypatch):
    """Make each tensor a file, and call the given functions before a save's second copy."""
    monkeypatch.setattr(shards, "_SMALL_FILE_BYTES", 2**20)
    move_all, actions = staging.move_all, []

    def move(moves):
        if len(moves) == 3:
            for action in actions:
                action()
        move_all(moves)

    monkeypatch.setattr(staging, "move_all", move)
    return actions


def restored(location):
    with checkpace.Store(location, read_only=True) as store:
        return store.restore(state := four_files(0)), frozen(state)


def test_only_copied_files_are_written_early(location, before_second_copy):
    seen = []

    def look():
        deadline = time.monotonic() + 30
        while not list(location.glob("*/rank*")) and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.1)
        seen.extend(path.name for path in location.glob("*/rank*"))

    before_second_copy.append(look)
    with checkpace.Store(location) as store:
        store.save(1, state := four_files(1))
        state["d"].zero_()
    assert seen == ["rank-00000-000.safetensors"]
    assert restored(location) == (1, frozen(four_files(1)))


@pytest.mark.parametrize("error", [RuntimeError("CUDA error"), KeyboardInterrupt()], ids=repr)
def test_a_copy_that_is_cut_short_is_never_committed(location, before_second_copy, error):
    def fail():
        raise error

    with checkpace.Store(location) as store:
        store.save(1, four_files(1)).wait()
        before_second_copy.append(fail)
        if isinstance(error, KeyboardInterrupt):
            with pytest.raises(KeyboardInterrupt):
                store.save(2, four_files(2))
        else:
            store.save(2, four_files(2))
        with pytest.raises(checkpace.SaveError, match="Step 2 was not saved"):
            store.wait()
    assert steps(location) == [1]
    assert restored(location) == (1, frozen(four_files(1)))
