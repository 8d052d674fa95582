"""Makes documents that differ from the samples in what their pages must show."""

import json
from pathlib import Path

import numpy as np
import polars as pl

import checkpace
from benchmarks.synthetic import Cluster
from tests.support import runs

SAMPLES = sorted((Path(__file__).parents[1] / "samples").glob("*-v1.json"))
DOCUMENTS = {
    path.name.removesuffix("-v1.json"): path for path in SAMPLES if '"kind"' in path.read_text()
}
HOSTILE = (
    '</title></style><script>document.title="ran"</script><img src=//a.invalid/x onerror=alert(1)>'
)
SHORT_HOSTILE = "<b>$\\x$&amp;{{7*7}}"
"""A chart shows this whole. It holds markup, a formula, an entity and a template."""


def named_log(path, names):
    """Write a scheduler's log whose jobs take these names in turn."""
    table = Cluster(3000).sacct(seed=2)
    named = pl.Series(names).gather(np.arange(len(table)) % len(names))
    table.with_columns(JobName=named).write_csv(path)
    return path


def reviewed(folder, attempts, mean_s=8 * runs.HOUR, job=None):
    """Play a run of this many attempts, and return its true books and its review."""
    lengths_s = np.random.default_rng(1).exponential(mean_s, attempts)
    lives = [runs.Life(length_s) for length_s in lengths_s]
    played = runs.play([*lives[:-1], runs.Life(mean_s, "finished")], job or runs.Job())
    return played, checkpace.review(runs.ledger(played, folder))


def edited(kind, path, change):
    """Write the stored sample of a kind, after `change` has edited its JSON."""
    document = json.loads(DOCUMENTS[kind].read_text())
    change(document)
    path.write_text(json.dumps(document))
    return path


def hostile(folder):
    """Make documents with markup in every kind of place that takes a user's text."""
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
