"""Measure how often a pattern is reported in seeded logs whose hazard is constant."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl

import checkpace
from benchmarks.harness import Results
from benchmarks.synthetic import DAY, EPOCH, HOUR, Cluster

PATTERNS = (
    "hazard_not_constant",
    "bursts",
    "drift",
    "time_of_day",
    "maintenance_window",
    "bad_nodes",
)


def mixed_sizes(seed):
    """Jobs of 1 to 256 nodes, with a daily rhythm of load and some 500 events of three causes."""
    cluster = Cluster(3000, sizes=(1, 1, 1, 2, 3, 4, 8, 24, 64, 256), median_run_s=10 * HOUR)
    return cluster.sacct(seed), {"gpus": 256}


def small(seed):
    return Cluster(1000, median_run_s=10 * HOUR).sacct(seed), {"gpus": 64}


def node_faults(seed, fleet=400):
    random = np.random.default_rng(seed)
    times = EPOCH + random.uniform(0, 350 * DAY, random.poisson(600))
    table = pl.DataFrame({"node": random.integers(fleet, size=len(times)), "time": times})
    return table, {"fleet": fleet, "nodes": 128}


CASES = {"Mixed sizes": mixed_sizes, "Small log": small, "Node faults": node_faults}


def alarms(case, replicas, folder):
    """Give the share of logs that get each pattern, and the share that get any."""
    counts = Counter()
    for seed in range(replicas):
        table, options = case(seed)
        table.write_csv(path := Path(folder, "replica.csv"), separator="|")
        found = {finding.code for finding in checkpace.fit(path, **options).findings} & set(
            PATTERNS
        )
        if found:
            counts.update(found | {"any"})
    return {code: counts[code] / replicas for code in (*PATTERNS, "any")}


def run(results: Results, replicas=500):
    with tempfile.TemporaryDirectory() as folder:
        for name, case in CASES.items():
            for code, share in alarms(case, replicas, folder).items():
                results.add(f"{name}: {code}", share, at_most=0.06 if code == "any" else None)
