"""The drill's false alarms on the examples, and its catches of planted faults."""

import os
import tempfile

import checkpace
from checkpace._report.drill import render
from tests.support import jobs
from tests.support.drills import FAULTS, not_passed, script

EXAMPLES = {
    "plain_loop.py": None,
    "fsdp2.py": 2,
    "with_transformers.py": None,
    "with_lightning.py": None,
    "with_jax.py": None,
}
ROUNDS, FAULT_ROUNDS = 20, 3


def passes(name, seed, scratch):
    command = [*jobs.python(EXAMPLES[name]), jobs.EXAMPLES / name, "{dir}"]
    steps = 60 if EXAMPLES[name] else None
    receipt = checkpace.drill(command, kills=2, seed=seed, steps=steps, scratch=scratch)
    in_save = sum(each.in_save for each in receipt.recoveries)
    print(f"{name}, seed {seed}, {in_save} in mid-save: {not_passed(receipt) or 'passed'}")
    return receipt.passed


def catches(name, seed, scratch):
    drill, words, options, check, said = FAULTS[name]
    found = not_passed(drill(words, seed=seed, scratch=scratch, **options))
    caught = said in found.get(check, "")
    print(f"{name}, seed {seed}: {'caught' if caught else found}")
    return caught


def trainer(words, scratch):
    receipt = checkpace.drill(script("stock", *words), damage=True, notice="TERM", scratch=scratch)
    print(render(receipt))
    return receipt.passed


def run(results):
    os.environ.update(jobs.ENV)
    with tempfile.TemporaryDirectory() as scratch:
        for name in EXAMPLES:
            passed = sum(passes(name, seed, scratch) for seed in range(ROUNDS))
            results.add(f"{name} passed, of {ROUNDS}", passed, at_least=ROUNDS)
        for name in FAULTS:
            caught = sum(catches(name, seed, scratch) for seed in range(FAULT_ROUNDS))
            results.add(f"{name}: caught, of {FAULT_ROUNDS}", caught, at_least=FAULT_ROUNDS)
        results.add("a stock Trainer passed", int(trainer([], scratch)))
        results.add("and with the callback", int(trainer(["callback"], scratch)), at_least=1)
