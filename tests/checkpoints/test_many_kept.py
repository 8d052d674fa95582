"""A save costs the same however many checkpoints are kept, and still sees what happens to them."""

from collections import Counter

import pytest

import checkpace
from checkpace._checkpoints import markers
from checkpace._checkpoints.folders import Folders
from checkpace._checkpoints.layout import Provenance
from checkpace._checkpoints.order import Order
from checkpace._checkpoints.retention import Retention
from checkpace._checkpoints.writer import Writer, take_generation
from checkpace._core.findings import FindingLog
from checkpace._core.locations.folder import Folder
from tests.support.training import shard_of, stamped

pytestmark = pytest.mark.slow


@pytest.fixture
def requests(monkeypatch):
    """Count the calls that would each be a request to a bucket."""
    counts = Counter()

    def counted(name, method):
        def call(*args, **kwargs):
            counts[name] += 1
            return method(*args, **kwargs)

        return call

    for name in ("entries", "size", "get", "read", "put", "write", "delete"):
        monkeypatch.setattr(Folder, name, counted(name, getattr(Folder, name)))
    return counts


def steps_in(folder):
    return [checkpoint.step for checkpoint in checkpace.checkpoints(folder).checkpoints]


def store_saves(folder, keep, steps):
    with checkpace.Store(folder, keep=keep) as store:
        for step in range(1, steps + 1):
            store.save(step, stamped(step, 4))
            store.wait()
            yield step


def trainer_saves(folder, keep, steps):
    layout = Folders(Folder(folder, 0), in_place=True)
    writer = Writer(layout, take_generation(layout), Retention(keep), FindingLog())
    provenance = Provenance(run="run", trained_s=1.0)
    for step in range(1, steps + 1):
        name = writer.begin(layout.name_for(Order(writer.generation, step), step), "run")
        layout.location.put(name.path("weights"), b"1234")
        marker = markers.new(step, name.order, {"weights": 4}, provenance=provenance)
        writer.commit(name, provenance, lambda: layout.seal(name, marker))  # noqa: B023
        writer.prune(name)
        yield step


@pytest.mark.parametrize("saves", [store_saves, trainer_saves])
def test_a_save_makes_as_many_requests_with_many_kept_as_with_few(tmp_path, requests, saves):
    def last_save(keep):
        for _ in saves(tmp_path / str(keep), keep, keep + 3):
            made = dict(requests)
            requests.clear()
        assert steps_in(tmp_path / str(keep)) == list(range(4, keep + 4))
        return made

    assert last_save(10) == last_save(30)


def test_pins_and_lost_files_among_the_older_ones_are_still_seen(tmp_path):
    for step in store_saves(tmp_path, 16, 24):
        if step == 16:
            checkpace.checkpoints(tmp_path, pin=1)
            shard_of(tmp_path, 10).unlink()
    listed = checkpace.checkpoints(tmp_path).checkpoints
    good = [checkpoint.step for checkpoint in listed if checkpoint.status == "complete"]
    assert good == [1, 8, 9, *range(11, 25)]


def test_after_a_rollback_the_checkpoint_to_fall_back_to_is_inspected_afresh(tmp_path):
    state = stamped(0, 4)
    with checkpace.Store(tmp_path, keep=2, keep_every="1 steps") as store:
        for step in range(1, 21):
            store.save(step, state)
        store.restore(state, step=3)
        shard_of(tmp_path, 3).unlink()
        store.save(4, state)
        store.wait()
        seen = store._durable.writer.survey.entries()
    assert [entry.name.step for entry in seen if entry.is_good] == [4, 2, 1]
