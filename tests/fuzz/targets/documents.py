"""Saved documents, in the commands that compute from them. `claims.py` has those of `audit`."""

import checkpace
from checkpace._pacing.settings import read_retention, read_settings
from checkpace._report.terminal import render
from tests.fuzz.campaign import ROOT, any_reads, target

SAMPLES = ROOT / "tests/samples"
EVENTS = ROOT / "examples/generated-events.csv"
LOG = "state,duration,gpus\n" + "node_fail,9000,8\npreempted,20000,8\ncompleted,50000,8\n" * 3


def samples(*kinds):
    return lambda: [(SAMPLES / f"{kind}-v1.json").read_bytes() for kind in kinds]


@target(samples("plan"), name="plan.json")
def plan(path):
    """As a Pacer, `review` and `replay` take it."""
    (log := path.with_name("jobs.csv")).write_text(LOG)
    return any_reads(
        lambda: read_retention(read_settings({"plan": path}), None, None),
        lambda: render(checkpace.review(EVENTS, plan=path)),
        lambda: render(checkpace.replay(log, plan=path)),
    )


@target(samples("drill", "bench", "audit"), name="costs.json")
def costs(path):
    def planned(**options):
        render(checkpace.plan(mtbf="8h", costs=path, **options))

    return any_reads(planned, lambda: planned(size="1TB", save="1m"))
