"""Time and memory. Commands run as whole processes, taking turns, and medians are compared."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import Results
from checkpace._core.documents.plan_inputs import Costs, Limits
from checkpace._planning.constraints import Constraints
from checkpace._planning.replay import replay_attempts

CHECKPACE = [sys.executable, "-m", "checkpace"]
BASELINE = [sys.executable, str(Path(__file__).with_name("pandas_baseline.py"))]


def once(command):
    """Seconds, and peak memory in bytes."""
    began = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - began, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def in_turns(results, commands, runs):
    """Each command's median time and highest memory."""
    samples = {name: [] for name in commands}
    for _ in range(runs):
        for name, command in commands.items():
            samples[name].append(once(command))
    seconds, memory = {}, {}
    for name, runs in samples.items():
        times, peaks = zip(*runs, strict=True)
        seconds[name], memory[name] = statistics.median(times), max(peaks)
        results.add(f"{name}, s ({min(times):.2f} to {max(times):.2f})", seconds[name])
    return seconds, memory


def start_up(results):
    commands = {
        "--help": [*CHECKPACE, "--help"],
        "plan --mtbf": [*CHECKPACE, "plan", "--mtbf", "72h", "--save", "6m"],
    }
    seconds, _ = in_turns(results, commands, 9)
    results.add("--help / 0.3 s", seconds["--help"] / 0.3, at_most=1)
    results.add("plan --mtbf / 1 s", seconds["plan --mtbf"], at_most=1)


def export(folder, rows, *style):
    # In a process of its own, as a child's peak memory starts from its parent's.
    path = str(Path(folder, f"{rows}-{len(style)}.txt"))
    subprocess.run(
        [sys.executable, "-m", "benchmarks.synthetic", path, str(rows), *style], check=True
    )
    return path


def report_size(results, plan, folder):
    once([*plan, "-o", folder / "plan.json"])
    took_s, _ = once([*CHECKPACE, "report", folder / "plan.json", "-o", folder / "report.html"])
    results.add("Report on 10M attempts in 1,000 segments, s", took_s)
    results.add("Its size, MB", (folder / "report.html").stat().st_size / 1e6, at_most=3)


def large_logs(results):
    with tempfile.TemporaryDirectory() as folder:
        small, large = export(folder, 3_000_000), export(folder, 10_000_000)
        fit = [*CHECKPACE, "fit", "--gpus", "64"]
        plan = [*CHECKPACE, "plan", "--gpus", "64", "--save", "1m"]
        commands = {
            "fit 3M": [*fit, small],
            "pandas and lifelines 3M": [*BASELINE, small, "3"],
            "the same, one cause": [*BASELINE, small, "1"],
            "fit 3M --by": [*fit, small, "--by", "account"],
            "plan 3M --by": [*plan, small, "--by", "account"],
            "fit 3M, spelled times": [*fit, export(folder, 3_000_000, "spelled")],
            "fit 10M": [*fit, large],
        }
        seconds, memory = in_turns(results, commands, 7)
        report_size(results, [*plan, large, "--by", "account"], Path(folder))
    ours = seconds["fit 3M"]
    results.add(
        "Speed-up over pandas and lifelines", seconds["pandas and lifelines 3M"] / ours, at_least=5
    )
    results.add("Speed-up if they fit one cause only", seconds["the same, one cause"] / ours)
    results.add("10M rows: peak memory, GB", memory["fit 10M"] / 1e9, at_most=1.5)
    results.add("Time for each row, 10M over 3M", seconds["fit 10M"] / ours * 0.3, at_most=1.2)
    results.add("1,000 segments add to fit, s", seconds["fit 3M --by"] - ours, at_most=10)
    results.add("1,000 segments add to plan, s", seconds["plan 3M --by"] - ours, at_most=10)


def replay(results, interruptions=1_000_000):
    lives = np.random.default_rng(0).exponential(8 * 3600, interruptions)
    schedules = [(interval_s,) for interval_s in np.geomspace(60, 8 * 3600, 200)]
    constraints = Constraints(Limits(), Costs(save_s=30, restore_s=60))
    times = []
    for _ in range(5):
        began = time.perf_counter()
        replay_attempts(lives, np.ones(interruptions, bool), schedules, constraints)
        times.append(time.perf_counter() - began)
    name = f"Replay, 200 x 1M, s ({min(times):.2f} to {max(times):.2f})"
    results.add(name, statistics.median(times), at_most=2)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "lives.csv")
        np.savetxt(path, lives, "%d,1,preempted", header="duration,nodes,state", comments="")
        candidates = ",".join(f"{interval_s:.0f}s" for (interval_s,) in schedules)
        command = [*CHECKPACE, "replay", path, "--save", "30s", "--candidates", candidates]
        seconds, _ = in_turns(results, {"The same as a command, from a file": command}, 5)
    results.add("That command / 2 s", *(took_s / 2 for took_s in seconds.values()), at_most=1)


def run(results: Results):
    start_up(results)
    large_logs(results)
    replay(results)
