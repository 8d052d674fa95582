"""Documents that differ from the samples in what their pages must show."""

import json
from pathlib import Path

import numpy as np
import polars as pl

import checkpace
from benchmarks.synthetic import Cluster
from tests.support import runs

SAMPLES = sorted((Path(__file__).parents[1] / "samples").glob("*-v1.json"))
DOCUMENTS = {
    each.name.removesuffix("-v1.json"): each for each in SAMPLES if '"kind"' in each.read_text()
}
HOSTILE = (
    '</title></style><script>document.title="ran"</script><img src=//a.invalid/x onerror=alert(1)>'
)
SHORT_HOSTILE = "<b>$\\x$&amp;{{7*7}}"
"""Short enough for a chart to show whole: markup, a formula, an entity and a template."""


def named_log(path, names):
    table = Cluster(3000).sacct(seed=2)
    named = pl.Series(names).gather(np.arange(len(table)) % len(names))
    table.with_columns(JobName=named).write_csv(path)
    return path


def reviewed(folder, attempts, mean_s=8 * runs.HOUR, job=None):
    lives = [runs.Life(each) for each in np.random.default_rng(1).exponential(mean_s, attempts)]
    played = runs.play([*lives[:-1], runs.Life(mean_s, "finished")], job or runs.Job())
    return played, checkpace.review(runs.ledger(played, folder))


def edited(kind, path, change):
    document = json.loads(DOCUMENTS[kind].read_text())
    change(document)
    path.write_text(json.dumps(document))
    return path


def hostile(folder):
    """Text from outside, in each kind of place that takes it."""
    log = named_log(folder / "jobs.csv", [HOSTILE, SHORT_HOSTILE, "\u202egpj.exe", "訓練"])
    page = folder / "vendor.txt"
    page.write_text(f"We restored Llama 3 8B on 8x H100 {HOSTILE} in 2.1 s, median of 5 runs.\n")

    def fail(receipt):
        receipt.update(passed=False, verdict="failed")
        receipt["checks"][0].update(passed=False, verdict="failed", output=[HOSTILE, "\x1b[2J"])
        receipt["inputs"]["command"] = ["python", HOSTILE]

    return [
        checkpace.plan(log, gpus=64, save="1m", by="jobname"),
        checkpace.audit(page),
        edited("drill", folder / "<i>receipt.json", fail),
    ]
