"""Measure how often the 95% interval holds the true mean time, over seeded logs.

Each case gives a log, the options to fit it with, and the true mean time.
"""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl

import checkpace
from benchmarks.harness import Results
from benchmarks.synthetic import DAY, EPOCH, HOUR, Cluster


def steady(seed, jobs=600):
    cluster = Cluster(jobs, median_run_s=10 * HOUR, startup_errors=0)
    return cluster.sacct(seed), {"gpus": 32}, cluster.job_mtbf_s(4)


def few_events(seed):
    cluster = Cluster(150, median_run_s=10 * HOUR)
    return cluster.sacct(seed), {"gpus": 64, "causes": "hardware"}, cluster.node_mtbf_s / 8


def shared_nodes(seed, nodes=12, jobs_on_node=8, mtbf_s=20 * DAY):
    """Each node runs several jobs at once, and its fault ends them all within seconds."""
    random, rows = np.random.default_rng(seed), []
    for node in range(nodes):
        faults = np.cumsum(random.exponential(mtbf_s, 40))
        for _ in range(random.integers(2, jobs_on_node + 1)):
            start = 0.0
            while start < 90 * DAY:
                planned = min(start + random.exponential(8 * DAY), 90 * DAY)
                fault = faults[np.searchsorted(faults, start, "right")]
                end = min(fault + random.uniform(0, 5), planned)
                rows.append((EPOCH + start, end - start, fault < planned, f"n{node}"))
                start = end
    table = pl.DataFrame(rows, ["start", "duration", "hit", "nodelist"], orient="row").select(
        "start",
        "duration",
        "nodelist",
        nodes=1,
        state=pl.when("hit").then(pl.lit("NODE_FAIL")).otherwise(pl.lit("COMPLETED")),
    )
    return table, {"nodes": 1}, mtbf_s


def unnamed_shared_nodes(seed):
    table, options, mtbf_s = shared_nodes(seed)
    return table.drop("nodelist"), options, mtbf_s


def bursts(seed, fleet=400, days=350, storms=150, faults_in_storm=4):
    """Faults come in storms that last hours, on different nodes."""
    random = np.random.default_rng(seed)
    onsets = random.uniform(0, days * DAY, random.poisson(storms))
    times = np.repeat(onsets, random.geometric(1 / faults_in_storm, len(onsets)))
    times = (times + random.exponential(4 * HOUR, len(times))) % (days * DAY)
    table = pl.DataFrame({"node": random.integers(fleet, size=len(times)), "time": EPOCH + times})
    options = {"nodes": 1, "fleet": fleet, "since": "2026-01-01", "until": "2026-12-17"}
    return table, options, fleet * days * DAY / (storms * faults_in_storm)


CASES = {
    "Three causes, mixed sizes": steady,
    "About 7 events": few_events,
    "One fault ends several jobs": shared_nodes,
    "The same, with no node names in the log": unnamed_shared_nodes,
    "Faults in storms": bursts,
}


def coverage(case, replicas, folder):
    covered = 0
    for seed in range(replicas):
        table, options, true_s = case(seed)
        table.write_csv(path := Path(folder, "replica.csv"), separator="|")
        mtbf = checkpace.fit(path, **options).mtbf
        if mtbf.low_s <= true_s <= (mtbf.high_s or np.inf):
            covered += 1
    return covered / replicas


def run(results: Results, replicas=600):
    with tempfile.TemporaryDirectory() as folder:
        for name, case in CASES.items():
            results.add(name, coverage(case, replicas, folder), at_least=0.93, at_most=0.99)
