"""The Store's calls to CUDA, against a stand-in for the runtime. It shows nothing about speed."""

from contextlib import nullcontext

import pytest
import torch

import checkpace
from checkpace._store.staging import Stager

GPU = torch.device("cuda", 0)


class Runtime:
    """Follows the runtime's rule that a failed call's error waits for the next kernel's check."""

    def __init__(self, limit):
        self.limit, self.pinned, self.last_error, self.tries = limit, {}, 0, 0

    def cudaHostRegister(self, address, size, flags):
        self.tries += 1
        if size > self.limit:
            self.last_error = 2
            return 2
        self.pinned[address] = size
        return 0

    def cudaHostUnregister(self, address):
        del self.pinned[address]
        return 0

    def launch(self, *sizes, device):
        error, self.last_error = self.last_error, 0
        if error:
            raise RuntimeError("CUDA error: out of memory")


@pytest.fixture
def runtime(monkeypatch):
    runtime = Runtime(limit=2**20)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())
    monkeypatch.setattr(torch, "ones", runtime.launch)
    return runtime


def test_a_refused_pin_leaves_no_error_behind_and_is_not_repeated(runtime):
    findings = []
    stager = Stager(findings.append)
    stager.reserve(2**19, GPU)
    assert list(runtime.pinned.values()) == [pytest.approx(2**19, rel=0.03)]
    for _ in range(2):
        stager.reserve(2**21, GPU)
    assert (runtime.pinned, runtime.last_error, runtime.tries) == ({}, 0, 2)
    assert [finding.code for finding in findings] == ["buffer_not_pinned"]
    stager.release()


def test_a_copy_that_is_pending_on_any_stream_lands_before_the_save(round_trip, monkeypatch):
    offloaded, waited_for = torch.zeros(4), set()

    def synchronize(device):
        waited_for.add(device)
        offloaded.fill_(1)

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 512 if device == 1 else 0)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(checkpace._store.state.rng, "of_the_process", dict)
    assert round_trip({"a": offloaded}, {"a": torch.zeros(4)})["a"].tolist() == [1, 1, 1, 1]
    assert waited_for == {1}
