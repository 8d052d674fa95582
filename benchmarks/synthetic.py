"""Seeded logs with known failure rates, for the benchmarks, the tests and the example.

python -m benchmarks.synthetic examples/generated-sacct.txt
python -m benchmarks.synthetic large.txt ROWS [spelled]
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

HOUR, DAY = 3600, 86400
EPOCH = 1_767_225_600  # 2026-01-01
BURN_IN_S = 600


@dataclass(frozen=True)
class Cluster:
    """Hardware faults grow with nodes. Crashes and preemptions do not depend on size."""

    jobs: int
    days: float = 90
    nodes: int = 512
    sizes: tuple[int, ...] = (1, 1, 1, 2, 2, 4, 8, 16, 32)
    median_run_s: float = 3 * HOUR
    node_mtbf_s: float = 120 * DAY
    crash_mtbf_s: float = 20 * DAY
    preemption_mtbf_s: float = 40 * DAY
    startup_errors: float = 0.08
    projects: int = 12

    def job_mtbf_s(self, nodes):
        return 1 / (nodes / self.node_mtbf_s + 1 / self.crash_mtbf_s + 1 / self.preemption_mtbf_s)

    def attempts(self, seed, first_id=1):
        """One row for each attempt. Jobs hit by a fault or a preemption are requeued."""
        random = np.random.default_rng(seed)
        job = np.arange(self.jobs) + first_id
        # Most jobs start by day, so that the load has a rhythm which the hazard lacks.
        hour = random.normal(14, 4, self.jobs) % 24
        start = np.sort(EPOCH + random.integers(self.days, size=self.jobs) * DAY + hour * HOUR)
        nodes = random.choice(self.sizes, self.jobs)
        left = np.minimum(random.lognormal(np.log(self.median_run_s), 1.3, self.jobs), 7 * DAY)
        parts = []
        while len(job):
            count = len(job)
            bad_start = random.random(count) < self.startup_errors
            ends = {
                "NODE_FAIL": random.exponential(self.node_mtbf_s / nodes),
                "PREEMPTED": random.exponential(self.preemption_mtbf_s, count),
                "FAILED": np.where(
                    bad_start,
                    random.uniform(2, 120, count),
                    random.exponential(self.crash_mtbf_s, count),
                ),
                "CANCELLED by 1000": random.exponential(10 * self.median_run_s, count),
                "COMPLETED": left,
            }
            times = np.array(list(ends.values()))
            first, duration = times.argmin(axis=0), np.ceil(times.min(axis=0))
            parts.append(
                pl.DataFrame(
                    {
                        "id": job,
                        "start": start.astype(int),
                        "duration": duration.astype(int),
                        "state": pl.Series(list(ends)).gather(first),
                        "nodes": nodes,
                        "first_node": random.integers(self.nodes // nodes) * nodes + 1,
                    }
                )
            )
            again = (first <= 1) & (left > duration)
            start = (start + duration + random.uniform(120, 480, count))[again]
            job, nodes, left = job[again], nodes[again], (left - duration)[again]
        return pl.concat(parts).sort("start", "id")

    def sacct(self, seed, first_id=1):
        """The attempts with the columns of a full export."""
        job, nodes, first = pl.col("id"), pl.col("nodes"), pl.col("first_node")

        def padded(number):
            return number.cast(pl.String).str.zfill(4)

        return self.attempts(seed, first_id).select(
            Cluster=pl.lit("example"),
            JobID=job,
            JobIDRaw=job,
            Partition=pl.when(nodes > 4).then(pl.lit("large")).otherwise(pl.lit("small")),
            Account=pl.format("project{}", job % self.projects),
            User=pl.format("user{}", job * 7 % 41),
            State="state",
            ExitCode=pl.when(state="FAILED").then(pl.lit("1:0")).otherwise(pl.lit("0:0")),
            Submit=pl.col("start") - job % 300,
            Start="start",
            End=pl.col("start") + pl.col("duration"),
            ElapsedRaw="duration",
            Suspended=pl.lit("00:00:00"),
            NNodes=nodes,
            AllocTRES=pl.format("cpu={},gres/gpu={},node={}", nodes * 96, nodes * 8, nodes),
            Timelimit=pl.lit("7-00:00:00"),
            NodeList=pl.when(nodes == 1)
            .then(pl.format("gpu{}", padded(first)))
            .otherwise(pl.format("gpu[{}-{}]", padded(first), padded(first + nodes - 1))),
            JobName=pl.format("train-{}", job % 9973),
        )


def _as_slurm_spells(table):
    """Dates and durations as sacct prints them by default."""
    days, clock = pl.col("ElapsedRaw") // DAY, pl.from_epoch("ElapsedRaw").dt.strftime("%T")
    return table.with_columns(
        *(pl.from_epoch(name).dt.strftime("%FT%T") for name in ("Submit", "Start", "End")),
        ElapsedRaw=pl.when(days > 0).then(pl.format("{}-{}", days, clock)).otherwise(clock),
    ).rename({"ElapsedRaw": "Elapsed"})


def write_large_export(path, rows, spelled=False):
    """About this many rows, of a busy cluster on which a few job names hold a "|"."""
    part = Cluster(250_000, days=365, nodes=8192, median_run_s=1200, projects=1000)
    piped = pl.when(pl.col("JobID") % 5000 == 0).then(pl.lit("lr|wd")).otherwise("JobName")
    with Path(path).open("wb") as file:
        for index in range(max(rows // part.jobs, 1)):
            table = part.sacct(seed=index, first_id=1 + index * part.jobs).with_columns(
                JobName=piped
            )
            table = _as_slurm_spells(table) if spelled else table
            table.write_csv(file, separator="|", quote_style="never", include_header=not index)


EXAMPLE = Cluster(1500, median_run_s=10 * HOUR)


def example_text():
    table = EXAMPLE.sacct(seed=1).drop("ExitCode", "Submit", "Suspended", "Timelimit")
    return (
        "# Generated by benchmarks/synthetic.py. No real cluster, job or person is in this file.\n"
        + table.write_csv(separator="|", quote_style="never")
    )


if __name__ == "__main__":
    if len(sys.argv) > 2:
        write_large_export(sys.argv[1], int(sys.argv[2]), "spelled" in sys.argv[3:])
    else:
        Path(sys.argv[1]).write_text(example_text())
