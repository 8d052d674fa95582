"""The findings that both benchmarks make. Most warn that the timings may not be typical."""

import os
import re
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import psutil

from checkpace._core import host
from checkpace._core.documents.measured import Samples
from checkpace._core.findings import Finding
from checkpace._core.wording import counted, listing

_FEWEST_RUNS = 5
_NOISY_SPREAD = 0.25
"""A series is noisy when its standard deviation is over this share of its mean."""
_SLOWED_RATIO = 1.3
_WITHHELD_SHARE = 0.05
_OTHERS_SHARE = 0.25


def ending_findings(not_removed: Sequence[str], *, interrupted: bool) -> Iterator[Finding]:
    """Report an interruption, and the scratch folders that could not be removed."""
    if interrupted:
        yield Finding(
            code="interrupted",
            message="The benchmark was interrupted, so it holds only the runs that had finished. "
            "Run it again for the rest.",
        )
    if not_removed:
        yield Finding(
            code="scratch_left",
            message=f"Could not remove {listing(not_removed)}. Nothing in it is needed: delete it.",
        )


def in_memory_finding(location: str) -> Finding:
    return Finding(
        code="storage_in_memory",
        message=f"{location} is in memory, so no read from it is cold, and nothing in it outlives "
        "the node. To time a move to another node, give --storage a disk or a shared folder.",
    )


def on_storage(name: str, storage: str, storages: Sequence[str]) -> str:
    """Add the storage to a name, if the benchmark has more than one."""
    return f"{name} on {storage}" if len(storages) > 1 else name


class CpuUsage(NamedTuple):
    """These counters, in seconds, only grow. Two readings show what happened between them."""

    wall: float
    busy: float
    """CPU time of every process on the machine."""
    ours: float
    """CPU time of this process, and of its children that have ended."""
    stolen: float
    """CPU time that the hypervisor gave to other machines."""
    throttled: float
    """Time for which a cgroup's CPU quota held this process back."""

    @classmethod
    def now(cls) -> Self:
        cpu, process = psutil.cpu_times(), os.times()
        # Version 2 of cgroups counts in microseconds, and version 1 in nanoseconds.
        throttled = [
            int(count) / (1e6 if unit == "usec" else 1e9)
            for text in host.cgroup_files("cpu", "cpu.stat")
            for unit, count in re.findall(r"throttled_(usec|time) (\d+)", text)
        ]
        return cls(
            wall=time.monotonic(),
            busy=cpu.user + cpu.nice + cpu.system,
            ours=process.user + process.system + process.children_user + process.children_system,
            stolen=getattr(cpu, "steal", 0.0),
            throttled=max(throttled, default=0.0),
        )


def cpu_findings(before: CpuUsage, after: CpuUsage, *, alone: bool) -> Iterator[Finding]:
    """Report CPU time that was withheld from the benchmark, or that other processes took.

    `alone` says that no other rank and no daemon worked for the benchmark. If one did, its CPU time
    cannot be told from a stranger's.
    """
    used = CpuUsage(*(late - early for early, late in zip(before, after, strict=True)))
    capacity_s = used.wall * (os.cpu_count() or 1)
    by_quota, by_hypervisor = used.throttled / used.wall, used.stolen / capacity_s
    withheld = max(by_quota, by_hypervisor)
    if withheld > _WITHHELD_SHARE:
        cause = "A CPU quota" if by_quota >= by_hypervisor else "The hypervisor"
        yield Finding(
            code="cpu_throttled",
            message=f"{cause} withheld the CPU for {min(withheld, 1):.0%} of the time, "
            "which slows engines with many threads most. Measure with the CPUs that the job has.",
        )
    others = (used.busy - used.ours) / capacity_s
    if alone and others > _OTHERS_SHARE:
        yield Finding(
            code="busy_machine",
            message=f"Other processes used {others:.0%} of this machine's CPU time, so the clocks "
            "may be slow and uneven. Unless the job will share it too, measure when it is idle.",
        )


def noise_findings(series: Mapping[str, Samples | None], runs: int) -> Iterator[Finding]:
    """Report too few runs, and each named series that is noisy or that slowed as it went."""
    measured = {name: timings for name, timings in series.items() if timings}
    if runs < _FEWEST_RUNS:
        yield Finding(
            code="few_runs",
            message=f"With {counted(runs, 'run')}, the spread of these times is hardly known. "
            "Before you quote them: --runs 10",
        )
    spreads = {name: (timings.stdev or 0) / timings.mean for name, timings in measured.items()}
    noisy = [
        f"{name} ({spreads[name]:.0%})"
        for name in sorted(spreads, key=spreads.__getitem__, reverse=True)
        if spreads[name] > _NOISY_SPREAD
    ]
    if noisy:
        yield Finding(
            code="noisy",
            message=f"The standard deviation is over {_NOISY_SPREAD:.0%} of the mean for "
            f"{listing(noisy, 4)}. Go by the intervals, or narrow them with "
            f"--runs {max(2 * runs, 10)}",
        )
    slowdowns = {name: _late_over_early(timings) for name, timings in measured.items()}
    slowed = [f"{name} ({ratio:.1f}x)" for name, ratio in slowdowns.items() if ratio]
    if slowed:
        yield Finding(
            code="slowed_down",
            message=f"Every late run was slower than every early one for {listing(slowed, 4)}. "
            "That is how spent burst credits, a full write cache or heat look. A long job gets "
            "the late times.",
        )


def _late_over_early(timings: Samples) -> float | None:
    """Return how many times slower the late runs were, if all were slower than the early ones.

    By chance alone, the last four of ten runs all exceed the first four once in 70 benchmarks.
    """
    count = len(timings.samples) * 2 // 5
    if count < 3:
        return None
    early, late = timings.samples[:count], timings.samples[-count:]
    ratio = statistics.median(late) / statistics.median(early)
    return ratio if min(late) > max(early) and ratio > _SLOWED_RATIO else None
