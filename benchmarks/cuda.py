"""Run the CUDA tests, and time a Store's save against asynchronous DCP and a plain copy.

    python -m benchmarks.cuda [--storage FOLDER]

It needs PyTorch 2.11 or later, NumPy, msgspec, xxhash and pytest, but neither Polars nor an
installed checkpace. The model has 1.2 billion parameters and, with AdamW, a state of 14.5 GB. So it
takes 24 GB on the GPU, 32 GB of host memory, and 30 GB in the folder. To try the command without a
GPU, add `--device cpu --width 128`.
"""

import argparse
import gc
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

from benchmarks.harness import Results

ROOT = Path(__file__).parents[1]
TESTS = ["tests/store/test_cuda.py", "tests/store/test_cuda_stand_in.py"]
LAYERS = 24
TIMED_SAVES = 3
ENGINE_BUDGET_S = 120
"""After this long, an engine makes no more than one timed save, so a slow disk ends in time."""


def tests_pass():
    # The suite's shared fixtures import Polars and the clouds' clients, and these tests use none.
    command = [sys.executable, "-m", "pytest", "-q", "--confcutdir", "tests/store", *TESTS]
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    return subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": path}).returncode == 0


class Training:
    """A stack of Transformer layers with AdamW."""

    def __init__(self, device, width):
        self.device, self.width = torch.device(device), width
        with self.device:
            layers = [nn.TransformerEncoderLayer(width, 16, 4 * width) for _ in range(LAYERS)]
        self.model = nn.Sequential(*layers)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        self.state = {"model": self.model, "optimizer": self.optimizer}

    def step(self):
        self.model(torch.randn(16, 1, self.width, device=self.device)).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def tensors(self):
        moments = [value for own in self.optimizer.state.values() for value in own.values()]
        return [tensor.detach() for tensor in (*self.model.parameters(), *moments)]

    def clock(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


def plain_copy_s(training):
    """Time one copy of as many bytes as the state has, in large pieces, to pinned memory."""
    size = sum(tensor.nbytes for tensor in training.tensors())
    piece = min(size, 2**30)
    source = torch.ones(piece, dtype=torch.uint8, device=training.device)
    target = torch.empty(piece, dtype=torch.uint8, pin_memory=source.is_cuda)
    times = []
    for _ in range(5):
        began = training.clock()
        for start in range(0, size, piece):
            target[: size - start].copy_(source[: size - start], non_blocking=True)
        times.append(training.clock() - began)
    return statistics.median(times[1:])


def blocked_s(training, save):
    """Time a first save and some later ones. `save` returns a function that waits for its write."""
    times, deadline = [], time.monotonic() + ENGINE_BUDGET_S
    for step in range(1 + TIMED_SAVES):
        training.step()
        began = training.clock()
        wait = save(step)
        times.append(training.clock() - began)
        wait()
        if step and time.monotonic() > deadline:
            break
    return times[0], statistics.median(times[1:])


def time_store(training, folder):
    """Return the blocked times, and whether a restore gave the last save's values back."""
    import checkpace

    def save(step):
        store.save(step, training.state)
        return store.wait

    def sums():
        return [tensor.sum(dtype=torch.float64).item() for tensor in training.tensors()]

    with checkpace.Store(folder, keep=1) as store:
        store.restore(training.state)
        # A job trains for a while before its first save.
        store.wait()
        times = blocked_s(training, save)
        saved = sums()
        training.step()
        store.restore(training.state)
        return *times, sums() == saved


def time_dcp(training, folder):
    from checkpace._bench.training.engines.dcp import AsyncDcpEngine

    def save(step):
        saving = engine.save(training.state, str(folder))
        return lambda: (saving.result(), shutil.rmtree(folder))

    engine = AsyncDcpEngine()
    return blocked_s(training, save)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--width", type=int, default=2048, help="a multiple of 16")
    parser.add_argument("--storage", help="by default, the temporary folder")
    options = parser.parse_args()
    on_gpu = options.device.startswith("cuda")
    if on_gpu and not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU. To try this command without one: --device cpu --width 128")
    sys.path.insert(0, str(ROOT / "src"))
    results = Results()
    results.add("the tests pass", tests_pass(), at_least=1)

    training = Training(options.device, options.width)
    training.step()
    print(torch.cuda.get_device_name() if on_gpu else "No GPU", f"with PyTorch {torch.__version__}")
    results.add("parameters, billions", sum(map(torch.numel, training.model.parameters())) / 1e9)
    copy_s = plain_copy_s(training)
    results.add("the plain copy, s", copy_s)
    with tempfile.TemporaryDirectory(dir=options.storage) as folder:
        first_s, later_s, is_restored = time_store(training, Path(folder))
    results.add("a restore gives the state back", is_restored, at_least=1)
    results.add("the Store blocks, s", later_s)
    results.add("that, over the plain copy", later_s / copy_s, at_most=1.2 if on_gpu else None)
    results.add("its first save, over that", first_s / later_s, at_most=1.5 if on_gpu else None)
    gc.collect()
    with tempfile.TemporaryDirectory(dir=options.storage) as folder:
        _, dcp_s = time_dcp(training, Path(folder, "dcp"))
    results.add("asynchronous DCP blocks, s", dcp_s)
    results.add("the Store, over that", later_s / dcp_s)
    sys.exit(bool(results.missed))


if __name__ == "__main__":
    main()
