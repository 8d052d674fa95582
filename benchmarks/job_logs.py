"""Plan from the first half of a log of jobs, and replay on the second, for each size of job.

Each figure is the loss beyond that of the best fixed interval, which is chosen with hindsight on
the second half. Young's formula, with the rate of that size's jobs, stands beside it. The replay
shares no code with the product.
"""

import math
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

import checkpace
from benchmarks.harness import DATA, Results
from benchmarks.synthetic import BURN_IN_S, DAY, HOUR

RESTORE_S = 180
SAVES_S = (20, 60, 180)
FIXED_S = np.geomspace(300, DAY, 50)
FEWEST_EVENTS = 10
"""A size counts if each half has this many interruptions of it."""


class Excess(NamedTuple):
    """Losses beyond the best fixed interval's, in points.

    `promise` is the plan's goodput less that of its replay on the first half.
    """

    ours: float
    our_fixed: float
    young: float
    promise: float


def interruptions(jobs):
    crashed = (jobs["state"] == "failed") & (jobs["duration"] > BURN_IN_S)
    return (crashed | (jobs["state"] == "node_fail")).to_numpy()


def replayed_loss(jobs, schedule, save_s):
    """An interrupted attempt keeps the work in its last save, and any other keeps it all."""
    training = np.maximum(jobs["duration"].to_numpy() - RESTORE_S, 0)
    repeats = math.ceil(training.max() / schedule[-1]) + 1
    intervals = np.r_[schedule, np.full(repeats, schedule[-1])]
    work, clock = np.r_[0, np.cumsum(intervals)], np.r_[0, np.cumsum(intervals + save_s)]
    saves = clock.searchsorted(training, "right") - 1
    unsaved = np.minimum(training - clock[saves], intervals[saves])
    kept = work[saves] + np.where(interruptions(jobs), 0, unsaved)
    return 1 - kept.sum() / jobs["duration"].sum()


def excesses(jobs, folder, saves_s=SAVES_S, fewest_events=FEWEST_EVENTS):
    """Give the result for each size and save cost."""
    first, second = jobs[: len(jobs) // 2], jobs[len(jobs) // 2 :]
    first.write_csv(path := Path(folder, "first-half.csv"))
    found = {}
    for gpus in sorted(jobs["gpus"].unique()):
        seen, unseen = first.filter(gpus=gpus), second.filter(gpus=gpus)
        if min(interruptions(seen).sum(), interruptions(unseen).sum()) < fewest_events:
            continue
        mtbf_s = seen["duration"].sum() / interruptions(seen).sum()
        similar = first.filter(pl.col("gpus").is_between(gpus / 2, gpus * 2))
        for save_s in saves_s:
            plan = checkpace.plan(path, gpus=gpus, save=save_s, restore=RESTORE_S)
            adopted = plan.schedule_s or [plan.interval_s]
            best = min(replayed_loss(unseen, [interval_s], save_s) for interval_s in FIXED_S)
            choices = adopted, [plan.interval_s], [math.sqrt(2 * save_s * mtbf_s)]
            found[gpus, save_s] = Excess(
                *(100 * (replayed_loss(unseen, choice, save_s) - best) for choice in choices),
                promise=100 * (replayed_loss(similar, adopted, save_s) - plan.expected.total_loss),
            )
    return found


def mixture(seed, jobs=4000):
    """Draw a cluster, and then its jobs. Fragile ones crash early, and sound ones hardly ever."""
    random = np.random.default_rng(seed)

    def between(low, high, count=None):
        return np.exp(random.uniform(math.log(low), math.log(high), count))

    sizes = np.array([1, 4, 16, 64])
    size = random.choice(len(sizes), jobs, p=[0.5, 0.25, 0.15, 0.1])
    gpus = sizes[size]
    # Each size has its own habits, as it has its own users.
    fragile = random.random(jobs) < between(0.05, 0.5, len(sizes))[size]
    early = between(20 * 60, 6 * HOUR, len(sizes))[size] * random.weibull(between(0.5, 1.5), jobs)
    late = random.exponential(between(10 * DAY, 200 * DAY) / gpus ** random.uniform(0, 0.7))
    planned = random.lognormal(np.log(between(HOUR, 16 * HOUR, len(sizes)))[size], between(1, 2))
    ends = {
        "failed": np.where(fragile, early, late),
        "node_fail": random.exponential(between(300 * DAY, 3000 * DAY) / gpus),
        "completed": np.minimum(planned, between(2 * DAY, 60 * DAY)),
    }
    times = np.array(list(ends.values()))
    state = np.array(list(ends))[times.argmin(axis=0)]
    return pl.DataFrame({"gpus": gpus, "duration": np.ceil(times.min(axis=0)), "state": state})


def philly():
    jobs = pl.read_csv(DATA / "jobs/philly.csv").rename({"duration_s": "duration"})
    return jobs.with_columns(pl.col("state").str.to_lowercase())


def philly_in_slices(folder):
    """Give the results for overlapping thirds of the log, and for sizes with few events."""
    jobs = philly()
    slices = (jobs[first : first + 5000] for first in range(0, 10_001, 2500))
    return [case for part in slices for case in excesses(part, folder, fewest_events=5).values()]


def _report(results, name, found, mean_target=0.4, worst_target=2):
    ours, our_fixed, young, promise = np.transpose(found)
    results.add(f"{name}, {len(found)} cases: mean", ours.mean(), at_most=mean_target)
    results.add(f"{name}: worst", ours.max(), at_most=worst_target)
    results.add(
        f"{name}, the plan's fixed interval (worst {our_fixed.max():.2f})", our_fixed.mean()
    )
    results.add(f"{name}, Young by size (worst {young.max():.2f})", young.mean())
    results.add(f"{name}: most promised above the replay", promise.max(), at_most=0.5)


def run(results: Results, seeds=range(1000, 1020)):
    """The planner's constants were chosen on philly.csv and on seeds below 100."""
    with tempfile.TemporaryDirectory() as folder:
        if DATA.exists():
            _report(results, "Philly", list(excesses(philly(), folder).values()))
            _report(
                results, "Philly, reversed", list(excesses(philly().reverse(), folder).values())
            )
            _report(results, "Philly, in slices", philly_in_slices(folder), None, None)
        else:
            results.skip("philly.csv", f"{DATA} is absent")
        found = [case for seed in seeds for case in excesses(mixture(seed), folder).values()]
        _report(results, "Fragile and sound jobs", found)
