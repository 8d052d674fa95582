"""A process with no engine: describe the workload, time a fresh start, and time the machine."""

import inspect
import resource
import statistics
import sys
import time
from collections.abc import Iterator

import torch

from checkpace._bench.training import trees, workloads
from checkpace._bench.training.limits import Machine
from checkpace._bench.training.messages import Answer, Facts, Job, Limit, Started
from checkpace._bench.training.own import resolve
from checkpace._bench.training.shapes import SHAPES, Shape
from checkpace._bench.training.stepping import Stepping
from checkpace._bench.training.team import Team
from checkpace._bench.training.trial import STEPS_AFTER_A_START
from checkpace._core import scratch
from checkpace._core.errors import InputError
from checkpace._core.locations import open_location
from checkpace._core.wording import counted, volume
from checkpace._store.state.tensors import local


def answers(job: Job, rank: int, ranks: int) -> Iterator[Answer]:
    if (shape := SHAPES.get(job.workload)) and not job.places:
        yield _unbuilt(job.workload, shape, ranks)
        return
    team = Team()
    started, facts = _start(job, team)
    yield facts
    if job.places:
        yield started
        machine = Machine(facts.bytes // ranks, rank, workloads.device(), team)
        limit = Limit([], [], [])
        for url in job.places:
            write_s, read_s = machine.write_and_read_s(open_location(url, retry_s=scratch.RETRY_S))
            limit.copy_s.append(machine.copy_s())
            limit.write_s.append(write_s)
            limit.read_s.append(read_s)
        yield limit


def _start(job: Job, team: Team) -> tuple[Started, Facts]:
    state, step = workloads.build(job.workload)
    steps = Stepping(step, team)
    steps.once()
    start_s = time.monotonic() - job.launched_s
    started = Started(start_s, statistics.median(steps.quiet(STEPS_AFTER_A_START)))
    held = trees.distinct(trees.plain(state))
    if not any(each.numel() for each in held):
        raise InputError(f"--workload {job.workload} has no tensor in its state. Add the model.")
    on_gpu = any(each.is_cuda for each in held)
    return started, Facts(
        description=_description(job.workload),
        parameters=trees.parameters(state),
        tensors=len(held),
        bytes=sum(each.numel() * each.element_size() for each in held),
        held_bytes=sum(local(each).nbytes for each in held),
        training_bytes=_peak_bytes(),
        gpu=torch.cuda.get_device_name() if on_gpu else None,
        cuda=torch.version.cuda if on_gpu else None,
    )


def _description(name: str) -> str:
    if name in SHAPES:
        return SHAPES[name].description
    written = inspect.getdoc(resolve(name, "--workload")) or "A workload of the user's own"
    return " ".join(written.partition("\n\n")[0].split()).rstrip(".")[:500]


def _unbuilt(name: str, shape: Shape, ranks: int) -> Facts:
    on_gpu, needed = workloads.device().type == "cuda", shape.training_bytes(ranks)
    if on_gpu and needed > (free := torch.cuda.mem_get_info()[0]):
        raise InputError(
            f"--workload {name} needs about {volume(needed)} on each of {counted(ranks, 'GPU')}, "
            f"and {volume(free)} is free. Start more ranks with torchrun, or take a smaller one."
        )
    return Facts(
        description=shape.description,
        parameters=shape.parameters,
        tensors=None,
        bytes=shape.bytes,
        held_bytes=shape.bytes // ranks,
        training_bytes=_peak_bytes() + needed * (not on_gpu),
        gpu=torch.cuda.get_device_name() if on_gpu else None,
        cuda=torch.version.cuda if on_gpu else None,
    )


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
