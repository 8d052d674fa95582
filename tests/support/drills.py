"""The scripts that the drill's tests and benchmark run, and the faults planted in them."""

import sys
from pathlib import Path

import checkpace

SCRIPTS = Path(__file__).parents[1] / "drill"
SAVED = r"saved (?P<step>\d+)"


def script(name, *words):
    return [sys.executable, str(SCRIPTS / f"{name}.py"), "{dir}", *map(str, words)]


def toy(words="", **options):
    return checkpace.drill(script("toy", *words.split()), **{"kills": 1, "saved": SAVED, **options})


def looped(words="", **options):
    return checkpace.drill(script("looped", *words.split()), **{"kills": 1, **options})


def not_passed(receipt):
    return {each.name: each.detail for each in receipt.checks if not each.passed}


def codes(document):
    return {each.code for each in document.findings}


NOTICE = {"kills": 0, "notice": "TERM"}
FAULTS = {
    "Optimizer not restored": (looped, "pacer optimizer", {}, "state.optimizer", "did not come"),
    "Scheduler not restored": (looped, "no_scheduler", {}, "state.scheduler", "Add it to the Run"),
    "RNG not restored": (looped, "rng", {}, "state.rng", "Look for skip="),
    "Data position not restored": (looped, "data", {}, "state.data_position", "next batch"),
    "A restart from zero": (toy, "from_zero", {}, "resume", "again from the first step"),
    "An off-by-one step": (toy, "skips", {}, "resume", "off by one, so a step is skipped"),
    "An overwrite in place": (toy, "in_place", {}, "resume", "last is overwritten in place"),
    "Resume from a half-written folder": (toy, "half_written", {}, "resume", "half-written"),
    "A save that outlasts the grace period": (
        toy, "slow_notice", NOTICE | {"grace": "0.5s"}, "notice", "outlasts the grace period"
    ),
    "Loader workers killed by the notice": (
        looped, "pacer workers", NOTICE, "notice", "workers died of the signal"
    ),
}  # fmt: skip
"""For each: the script, its words, the drill's options, the check that fails, and what it says."""
