"""What the first save would block for is done ahead of it, and large plain data is walked fast."""

import gc
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import checkpace
from checkpace._store import planning, staging
from checkpace._store.state.capture import Capture
from tests.support.processes import call
from tests.support.training import frozen

WEIGHT_BYTES = 4 * 2000 * 2000


def new_state():
    model = nn.Linear(2000, 2000, bias=False)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def update(state):
    state["model"].weight.grad = torch.ones(2000, 2000)
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def resident_bytes(store):
    """Ask the kernel which pages of the Store's buffer it has supplied."""
    store.wait()
    if not (buffer := store._stager._buffer):
        return 0
    with Path("/proc/self/pagemap").open("rb") as pagemap:
        pagemap.seek(buffer.address // 4096 * 8)
        entries = memoryview(pagemap.read(len(buffer.view) // 4096 * 8)).cast("Q")
    return 4096 * sum(entry >> 63 for entry in entries)


def test_a_store_has_its_buffer_once_the_optimizer_has_stepped(location):
    state = new_state()
    with checkpace.Store(location) as store:
        store.restore(state)
        assert 1 <= resident_bytes(store) / WEIGHT_BYTES < 1.3
        update(state)
        assert 1 <= resident_bytes(store) / (3 * WEIGHT_BYTES) < 1.1
        buffer = store._stager._buffer
        store.save(1, state)
        assert store._stager._buffer is buffer
        # What was prepared for a larger state is given back.
        store.save(2, {"model": state["model"]})
        assert resident_bytes(store) / WEIGHT_BYTES < 1.3


def test_a_script_that_only_evaluates_gets_no_buffer(location):
    with checkpace.Store(location) as store:
        store.save(1, new_state())
    with checkpace.Store(location) as store:
        store.restore({"model": new_state()["model"]}, skip="optimizer")
        assert resident_bytes(store) == 0


def test_an_open_store_keeps_no_optimizer_alive(location):
    with checkpace.Store(location) as store:
        store.restore(state := new_state())
        optimizer = weakref.ref(state["optimizer"])
        del state, store._continuity._script
        gc.collect()
        assert optimizer() is None


def save_with_planning_forbidden(location):
    torch.manual_seed(0)
    state = new_state()
    loader = torch.utils.data.DataLoader(range(10), shuffle=True)
    with pytest.MonkeyPatch.context() as patch, checkpace.Run(location, state, every="1h") as run:
        for step, _ in run.batches(loader, steps=3):
            update(state)
            if step == 3:
                run._store.wait()
                patch.setattr(planning.shards, "divide", None)
                patch.setattr(staging, "Buffer", None)
    with checkpace.Store(location, read_only=True) as store:
        assert store.restore(restored := new_state()) == 3
    assert frozen(restored) == frozen(state)


def test_a_run_plans_and_allocates_before_its_first_save(location):
    save_with_planning_forbidden(location)


@pytest.mark.slow
def test_two_ranks_plan_before_their_first_save(location):
    call(save_with_planning_forbidden, location, ranks=2)


def test_plain_data_has_the_nodes_of_any_other():
    data = [(1, 2.5, float("nan")), [2**60, ("\ud800", b"x", ())], {"a": (None, True)}, torch.int8]
    plain = Capture({"data": data}).state["data"]
    assert plain[:3] == [
        {"$": "tuple", "items": [1, 2.5, {"$": "float", "value": "nan"}]},
        Capture({"data": [*data[1], set()]}).state["data"][:-1],
        {"$": "dict", "keys": ["a"], "items": [{"$": "tuple", "items": [None, True]}]},
    ]


def test_a_long_history_is_copied_and_a_tensor_in_it_is_found(location):
    def history():
        return {"history": [(n, [n / 7]) for n in range(2000)] + [(0, [torch.ones(2)])]}

    state, restored = history(), history()
    restored["history"][-1][1][0].zero_()
    with checkpace.Store(location) as store:
        store.save(1, state)
        state["history"][5][1].append("later")
        store.restore(restored)
    assert frozen(restored) == frozen(history())


def test_many_tuples_come_back_with_what_json_lacks(round_trip):
    history = [(n, n / 7, "text", None) for n in range(5000)]
    history[1500], history[2500], history[3500] = (float("inf"),), (2**70, "\ud800"), ([1], ())
    assert frozen(round_trip({"h": history}, {"h": None})) == frozen({"h": history})


def test_lists_that_hold_one_another_are_refused(location):
    parent = []
    parent += [[parent] for _ in range(300)]
    with checkpace.Store(location) as store, pytest.raises(checkpace.InputError, match="itself"):
        store.save(1, {"tree": parent})
