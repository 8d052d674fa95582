"""The CUDA paths. These tests are skipped on a machine with no GPU."""

import pytest
import torch

import checkpace
from checkpace._store import gpus
from checkpace._store.hashing import hash_all, hash_on_device
from tests.store.helpers import lookalikes
from tests.support.training import frozen, new_state, train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_resuming_on_a_gpu_is_bit_exact(round_trip):
    with torch.device("cuda"):
        expected = frozen(train(new_state(), 6))
        fresh = new_state(seed=1)
        assert frozen(train(round_trip(train(new_state(), 3), fresh), 3)) == expected


def test_a_save_waits_for_queued_kernels_and_misses_later_ones(location):
    state = {"a": torch.zeros(50_000_000, device="cuda")}
    with checkpace.Store(location) as store, torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        for _ in range(200):
            state["a"].add_(1)
        store.save(1, state)
        state["a"].zero_()
        store.restore(state)
        assert (state["a"] == 200).all()


def test_the_buffer_is_pinned_once_and_again_when_it_grows(location):
    with checkpace.Store(location) as store:
        for step, size in enumerate([1000, 1000, 5_000_000]):
            store.save(step, {"a": torch.ones(size, device="cuda")})
            assert torch.frombuffer(store._stager._buffer.view, dtype=torch.uint8).is_pinned()


@pytest.mark.parametrize(("was", "now"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_views_and_dtypes_between_devices(round_trip, was, now):
    def state(device):
        base = torch.randn(2000, 1500, device=device)
        return {
            "views": [base.clone().t(), base.clone()[::2, 3], base[0, 0].clone(), base[:0].clone()],
            "dtypes": [base.to(dtype) for dtype in (torch.bfloat16, torch.bool, torch.complex128)],
            "host": torch.randn(3),
        }

    saved = state(was)
    assert frozen(round_trip(saved, state(now))) == frozen(saved)


def test_a_gpu_computes_the_hash_that_is_tested_on_the_host():
    for name, pair in lookalikes().items():
        for tensor in pair:
            assert hash_all({name: tensor.cuda()}) == {name: hash_on_device(tensor)}


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_copy_that_is_pending_on_another_stream_is_waited_for(location, device):
    state = {"a": torch.zeros(50_000_000, device=device, pin_memory=device == "cpu")}
    source = torch.zeros(50_000_000, device="cuda")
    with checkpace.Store(location) as store:
        # A first save is slow enough for the copy to land by chance.
        store.save(1, state).wait()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(500):
                source.add_(1)
            state["a"].copy_(source, non_blocking=True)
        store.save(2, state)
        torch.cuda.synchronize()
        state["a"].zero_()
        store.restore(state)
    assert (state["a"] == 500).all()


def test_a_save_and_the_next_kernel_work_when_pinning_fails(location, monkeypatch):
    # The runtime itself refuses a flag that it does not know.
    monkeypatch.setattr(gpus, "_CUDA_HOST_REGISTER_PORTABLE", 2**20)
    state = {"a": torch.ones(1000, device="cuda")}
    with checkpace.Store(location) as store:
        store.save(1, state)
        state["a"].add_(1)
        store.restore(state)
    assert (state["a"] == 1).all()
    assert [finding.code for finding in store.findings] == ["buffer_not_pinned"]


def test_a_restore_pins_the_buffer_ahead_of_the_first_save(location):
    with checkpace.Store(location) as store:
        store.restore({"a": torch.ones(5_000_000, device="cuda")})
        store.wait()
        assert torch.frombuffer(store._stager._buffer.view, dtype=torch.uint8).is_pinned()
