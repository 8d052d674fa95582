"""Signs that the timings say more about the moment than about what was timed."""

import os
import re
import statistics
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

import psutil

from checkpace._core import host
from checkpace._core.documents.measured import Samples
from checkpace._core.findings import Finding
from checkpace._core.wording import counted, listing

_FEWEST_RUNS = 5
_NOISY = 0.25
_SLOWED = 1.3
_WITHHELD = 0.05
_OTHERS = 0.25


class Usage(NamedTuple):
    """Seconds so far."""

    wall: float
    busy: float
    ours: float
    stolen: float
    throttled: float

    @classmethod
    def now(cls) -> Self:
        cpu = psutil.cpu_times()
        throttled = [
            int(count) / (1e6 if unit == "usec" else 1e9)
            for text in host.cgroup_files("cpu", "cpu.stat")
            for unit, count in re.findall(r"throttled_(usec|time) (\d+)", text)
        ]
        return cls(
            wall=time.monotonic(),
            busy=cpu.user + cpu.nice + cpu.system,
            ours=sum(os.times()[:4]),
            stolen=getattr(cpu, "steal", 0.0),
            throttled=max(throttled, default=0.0),
        )


def machine_findings(before: Usage, after: Usage, *, alone: bool) -> Iterator[Finding]:
    """`alone` says that no other rank, and no daemon, worked for the benchmark."""
    used = Usage(*(late - early for early, late in zip(before, after, strict=True)))
    all_cores = used.wall * (os.cpu_count() or 1)
    if (share := max(used.throttled / used.wall, used.stolen / all_cores)) > _WITHHELD:
        by = "a CPU quota" if share == used.throttled / used.wall else "the hypervisor"
        yield Finding(
            code="cpu_throttled",
            message=f"{by.capitalize()} withheld the CPU for {min(share, 1):.0%} of the time, "
            "which slows engines with many threads most. Measure with the CPUs that the job has.",
        )
    if alone and (share := (used.busy - used.ours) / all_cores) > _OTHERS:
        yield Finding(
            code="busy_machine",
            message=f"Other processes used {share:.0%} of this machine's CPU time, so the clocks "
            "may be slow and uneven. Unless the job will share it too, measure when it is idle.",
        )


def sample_findings(series: Mapping[str, Samples | None], runs: int) -> Iterator[Finding]:
    timed = {name: each for name, each in series.items() if each}
    if runs < _FEWEST_RUNS:
        yield Finding(
            code="few_runs",
            message=f"With {counted(runs, 'run')}, the spread of these times is hardly known. "
            "Before you quote them: --runs 10",
        )
    spreads = {name: (each.stdev or 0) / each.mean for name, each in timed.items()}
    if noisy := sorted((n for n in spreads if spreads[n] > _NOISY), key=lambda n: -spreads[n]):
        yield Finding(
            code="noisy",
            message=f"The standard deviation is over {_NOISY:.0%} of the mean for "
            f"{listing((f'{name} ({spreads[name]:.0%})' for name in noisy), 4)}. Go by the "
            f"intervals, or narrow them with --runs {max(2 * runs, 10)}",
        )
    if slowed := [f"{name} ({by:.1f}x)" for name, each in timed.items() if (by := _slowing(each))]:
        yield Finding(
            code="slowed_down",
            message=f"Every late run was slower than every early one for {listing(slowed, 4)}. "
            "That is how spent burst credits, a full write cache or heat look. A long job gets "
            "the late times.",
        )


def _slowing(timed: Samples) -> float | None:
    """By chance, the first and last four of ten runs would be this far apart once in 70."""
    if (count := len(timed.samples) * 2 // 5) < 3:
        return None
    early, late = timed.samples[:count], timed.samples[-count:]
    by = statistics.median(late) / statistics.median(early)
    return by if min(late) > max(early) and by > _SLOWED else None
