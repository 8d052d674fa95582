"""Plan from the first half of a trace, replay on the second, and compare with Young's interval.

The replay here is a plain loop that shares no code with the product. One interval's replayed
loss is jagged, so the baseline is Young's loss averaged over 21 intervals within 10% of it.
"""

import math
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

import checkpace
from benchmarks.harness import DATA, Results
from benchmarks.synthetic import EPOCH, HOUR

SAVES_S = (17, 129, 360)
RESTORE_S = 60


def replayed_loss(trace, schedule, save_s):
    work = 0.0
    for length, state in trace.select("duration", "state").iter_rows():
        clock, saves = RESTORE_S, 0
        while clock + (interval := schedule[min(saves, len(schedule) - 1)]) + save_s <= length:
            clock, work, saves = clock + interval + save_s, work + interval, saves + 1
        if state == "cancelled":
            work += min(max(length - clock, 0), interval)
    return 1 - work / trace["duration"].sum()


def ratios(trace, folder):
    """Give our loss over Young's, for each save cost."""
    first, second = trace[: len(trace) // 2], trace[len(trace) // 2 :]
    first.write_csv(path := Path(folder, "first-half.csv"))
    mtbf_s = first["duration"].sum() / (first["state"] != "cancelled").sum()
    found = []
    for save_s in SAVES_S:
        plan = checkpace.plan(path, nodes=1, save=save_s, restore=RESTORE_S, tolerance=0)
        ours = replayed_loss(second, plan.schedule_s or [plan.interval_s], save_s)
        near_young = math.sqrt(2 * save_s * mtbf_s) * np.linspace(0.9, 1.1, 21)
        found.append(ours / np.mean([replayed_loss(second, [t], save_s) for t in near_young]))
    return found


def one_job(gaps):
    """Make the log of one job that fails after each of these times, and restarts at once."""
    starts = EPOCH + np.r_[0, np.cumsum(gaps)[:-1]]
    return pl.DataFrame({"start": starts, "duration": gaps, "nodes": 1, "state": "node_fail"})


def infinitehbd():
    times = pl.read_csv(DATA / "faults/infinitehbd.csv", try_parse_dates=True)["failed_at"]
    return one_job(np.diff(np.unique(times.dt.epoch("s").to_numpy())).astype(float))


def _capped(random, count):
    early = random.exponential(HOUR, count)
    late = np.minimum(random.exponential(40 * HOUR, count), random.normal(12 * HOUR, 300, count))
    return np.where(random.random(count) < 0.2, early, late)


SHAPES = {
    "constant hazard": lambda random, count: random.exponential(10 * HOUR, count),
    "Weibull 0.5": lambda random, count: 5 * HOUR * random.weibull(0.5, count),
    "Weibull 0.7": lambda random, count: 8 * HOUR * random.weibull(0.7, count),
    "Weibull 2": lambda random, count: 11 * HOUR * random.weibull(2, count),
    "lognormal": lambda random, count: random.lognormal(math.log(3 * HOUR), 1.5, count),
    "relapses": lambda random, count: random.exponential(
        np.where(random.random(count) < 0.3, HOUR / 3, 14 * HOUR)
    ),
    "bathtub with a cap": _capped,
}


def run(results: Results, replicas=8, attempts=600):
    with tempfile.TemporaryDirectory() as folder:
        if DATA.exists():
            gcp = pl.read_csv(DATA / "jobs/gcp-preemptible.csv").sort("start", maintain_order=True)
            for name, trace, most in (("GCP", gcp, 0.85), ("InfiniteHBD", infinitehbd(), 1.08)):
                for save_s, ratio in zip(SAVES_S, ratios(trace, folder), strict=True):
                    results.add(f"{name}, {save_s}s save: loss / Young's", ratio, at_most=most)
        else:
            results.skip("real traces", f"{DATA} is absent")
        everything = []
        for name, draw in SHAPES.items():
            seeds = map(np.random.default_rng, range(replicas))
            found = np.array([ratios(one_job(np.ceil(draw(r, attempts))), folder) for r in seeds])
            results.add(f"Generated, {name}: mean (worst {found.max():.3f})", found.mean())
            everything.append(found)
        results.add("Generated, all: mean", np.mean(everything), at_most=0.99)
        results.add("Generated, all: worst", np.max(everything), at_most=1.10)
