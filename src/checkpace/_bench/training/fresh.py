"""Run a worker with no engine: describe the workload, and time a fresh start and the limits."""

import inspect
import resource
import statistics
import sys
import time
from collections.abc import Iterator

import torch

from checkpace._bench.training import own, trees, workloads
from checkpace._bench.training.limits import LimitTimer
from checkpace._bench.training.lockstep import STEPS_AFTER_A_START, RankBarrier, StepTimer
from checkpace._bench.training.messages import StartReport, WorkerJob, WorkerReport, WorkloadFacts
from checkpace._bench.training.shapes import SHAPES
from checkpace._core.errors import InputError
from checkpace._core.wording import counted, format_bytes
from checkpace._store.state.tensors import local


def run(job: WorkerJob, rank: int, world_size: int) -> Iterator[WorkerReport]:
    """Yield the workload's facts and, if the job has locations, the times."""
    if job.workload in SHAPES and not job.locations:
        yield _facts_from_shape(job.workload, world_size)
        return
    barrier = RankBarrier()
    start, facts = _start(job, barrier)
    yield facts
    if job.locations:
        yield start
        timer = LimitTimer(facts.bytes // world_size, rank, workloads.device(), barrier)
        yield timer.time_all(job.locations)


def _start(job: WorkerJob, barrier: RankBarrier) -> tuple[StartReport, WorkloadFacts]:
    """Build the workload and take some steps. Its memory is free again once this returns."""
    state, step = workloads.build(job.workload)
    steps = StepTimer(step, barrier)
    steps.step_once()
    start_s = time.monotonic() - job.launched_s
    step_s = statistics.median(steps.quiet_steps(STEPS_AFTER_A_START))
    return StartReport(start_s, step_s), _facts_from_state(job.workload, state)


def _facts_from_state(name: str, state: workloads.State) -> WorkloadFacts:
    tensors = trees.distinct_tensors(trees.to_tree(state))
    if not any(tensor.numel() for tensor in tensors):
        raise InputError(f"--workload {name} has no tensor in its state. Add the model.")
    on_gpu = any(tensor.is_cuda for tensor in tensors)
    return WorkloadFacts(
        description=_description(name),
        parameters=trees.count_parameters(state),
        tensors=len(tensors),
        bytes=sum(tensor.numel() * tensor.element_size() for tensor in tensors),
        rank_bytes=sum(local(tensor).nbytes for tensor in tensors),
        training_bytes=_peak_memory_bytes(),
        gpu=torch.cuda.get_device_name() if on_gpu else None,
        cuda=torch.version.cuda if on_gpu else None,
    )


def _facts_from_shape(name: str, world_size: int) -> WorkloadFacts:
    """Work out a fixed workload's size without building it, since it may not fit."""
    shape = SHAPES[name]
    needed, host_bytes = shape.training_bytes(world_size), _peak_memory_bytes()
    on_gpu = workloads.device().type == "cuda"
    if not on_gpu:
        host_bytes += needed
    elif needed > (free := torch.cuda.mem_get_info()[0]):
        raise InputError(
            f"--workload {name} needs about {format_bytes(needed)} on each of "
            f"{counted(world_size, 'GPU')}, and {format_bytes(free)} is free. Start more ranks "
            "with torchrun, or take a smaller one."
        )
    return WorkloadFacts(
        description=shape.description,
        parameters=shape.parameters,
        tensors=None,
        bytes=shape.bytes,
        rank_bytes=shape.bytes // world_size,
        training_bytes=host_bytes,
        gpu=torch.cuda.get_device_name() if on_gpu else None,
        cuda=torch.version.cuda if on_gpu else None,
    )


def _description(name: str) -> str:
    """Describe a workload. For the user's own, take the first paragraph of its docstring."""
    if name in SHAPES:
        return SHAPES[name].description
    docstring = inspect.getdoc(own.resolve(name, "--workload")) or "A workload of the user's own"
    first_paragraph = docstring.partition("\n\n")[0]
    return " ".join(first_paragraph.split()).rstrip(".")[:500]


def _peak_memory_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # macOS counts in bytes, and Linux in KiB.
    return peak if sys.platform == "darwin" else peak * 1024
