"""Drill the scripts in tests/drill, and list the faults that can be planted in them."""

import sys
from pathlib import Path
from typing import NamedTuple

import checkpace
from checkpace._drill.reference import Reference

SCRIPTS = Path(__file__).parents[1] / "drill"
SAVED = r"saved (?P<step>\d+)"
NOTICE = {"kills": 0, "notice": "TERM"}
EMPTY_REFERENCE = Reference(
    runs=[],
    steps=[],
    commands=[],
    slurm_job={},
    ranks=None,
    status_files=set(),
    overwritten_file=None,
    checkpoint_bytes=None,
    largest_file_bytes=0,
)
"""It stands for a command that was never run, when only the command's text matters."""


def script(name, *words):
    """Return the command that runs one of the scripts."""
    return [sys.executable, str(SCRIPTS / f"{name}.py"), "{dir}", *map(str, words)]


def drill_script(name, words="", **options):
    """Drill a script with one kill. The toy has no ledger, so its saves are given by a pattern."""
    defaults = {"kills": 1, "saved": SAVED if name == "toy" else None}
    return checkpace.drill(script(name, *words.split()), **(defaults | options))


def toy(words="", **options):
    return drill_script("toy", words, **options)


def not_passed(receipt):
    """Return the detail of each check that failed or was inconclusive, by the check's name."""
    return {check.name: check.detail for check in receipt.checks if not check.passed}


def codes(document):
    return {finding.code for finding in document.findings}


class LogWording(NamedTuple):
    """A framework's lines for a step and for a finished save, as templates for the toy."""

    preset: str
    step: str
    saved: str


MEGATRON = LogWording(
    "megatron",
    " [2026-03-30 10:19:42] iteration {step:8d}/{step:8d} | consumed samples:         4096 | "
    "learning rate: 7.500000E-08 | global batch size:  1024 | lm loss: {loss:.6E} | "
    "loss scale: 1.0",
    "  successfully saved checkpoint from iteration {step:7d} to ckpt",
)
TORCHTITAN = LogWording(
    "torchtitan",
    "[rank0]:[titan] INFO - \x1b[31mstep: {step:2}  \x1b[32mloss: {loss:8.5f}  \x1b[33mtps: 52",
    "INFO - Finished saving the checkpoint in 0.04 seconds.",
)


class PlantedFault(NamedTuple):
    """A script's words that plant a fault, with the check that must fail and what it must say."""

    script: str
    words: str
    options: dict
    check: str
    says: str


FAULTS = {
    "Optimizer not restored": PlantedFault(
        "looped", "pacer optimizer", {}, "state.optimizer", "did not come"
    ),
    "Scheduler not restored": PlantedFault(
        "looped", "pacer scheduler", {}, "state.scheduler", "Save it, and load it"
    ),
    "RNG not restored": PlantedFault("looped", "rng", {}, "state.rng", "Look for skip="),
    "Data position not restored": PlantedFault(
        "looped", "data", {}, "state.data_position", "next batch"
    ),
    "A restart from zero": PlantedFault(
        "toy", "from_zero", {}, "resume", "again from the first step"
    ),
    "An off-by-one step": PlantedFault(
        "toy", "skips", {}, "resume", "off by one, so a step is skipped"
    ),
    "An overwrite in place": PlantedFault(
        "toy", "in_place", {}, "resume", "last is overwritten in place"
    ),
    "Resume from a half-written folder": PlantedFault(
        "toy", "half_written", {}, "resume", "half-written"
    ),
    "A save that outlasts the grace period": PlantedFault(
        "toy", "slow_notice", NOTICE | {"grace": "0.5s"}, "notice", "outlasts the grace period"
    ),
    "Loader workers killed by the notice": PlantedFault(
        "looped", "pacer workers", NOTICE, "notice", "workers died of the signal"
    ),
}
