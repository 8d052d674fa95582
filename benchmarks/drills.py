"""Count the drill's false alarms on the examples, and the planted faults that it catches."""

import os
import tempfile

import checkpace
from checkpace._report.terminal import render
from tests.support import jobs
from tests.support.drills import FAULTS, drill_script, not_passed, script

RANKS_BY_EXAMPLE = {
    "plain_loop.py": None,
    "fsdp2.py": 2,
    "with_transformers.py": None,
    "with_lightning.py": None,
    "with_jax.py": None,
}
ROUNDS, FAULT_ROUNDS = 20, 3


def passes(name, seed, scratch):
    """Drill one of the examples, and tell whether it passed."""
    command = [*jobs.python(RANKS_BY_EXAMPLE[name]), jobs.EXAMPLES / name, "{dir}"]
    steps = 60 if RANKS_BY_EXAMPLE[name] else None
    receipt = checkpace.drill(command, kills=2, seed=seed, steps=steps, scratch=scratch)
    in_save = sum(recovery.in_save for recovery in receipt.recoveries)
    print(f"{name}, seed {seed}, {in_save} in mid-save: {not_passed(receipt) or 'passed'}")
    return receipt.passed


def catches(name, seed, scratch):
    """Drill a script with a planted fault, and tell whether the right check named it."""
    fault = FAULTS[name]
    receipt = drill_script(fault.script, fault.words, seed=seed, scratch=scratch, **fault.options)
    found = not_passed(receipt)
    caught = fault.says in found.get(fault.check, "")
    print(f"{name}, seed {seed}: {'caught' if caught else found}")
    return caught


def trainer_passes(words, scratch):
    """Put a Trainer through every kind of trial, and tell whether it passed."""
    receipt = checkpace.drill(script("stock", *words), damage=True, notice="TERM", scratch=scratch)
    print(render(receipt))
    return receipt.passed


def run(results):
    os.environ.update(jobs.ENV)
    with tempfile.TemporaryDirectory() as scratch:
        for name in RANKS_BY_EXAMPLE:
            passed = sum(passes(name, seed, scratch) for seed in range(ROUNDS))
            results.add(f"{name} passed, of {ROUNDS}", passed, at_least=ROUNDS)
        for name in FAULTS:
            caught = sum(catches(name, seed, scratch) for seed in range(FAULT_ROUNDS))
            results.add(f"{name}: caught, of {FAULT_ROUNDS}", caught, at_least=FAULT_ROUNDS)
        results.add("a stock Trainer passed", int(trainer_passes([], scratch)))
        results.add("and with the callback", int(trainer_passes(["callback"], scratch)), at_least=1)
