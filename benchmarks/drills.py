"""The drill's false alarms on the examples, and its catches of planted faults.

python -m benchmarks.drills [ROUNDS]
"""

import os
import sys
import tempfile
from collections import Counter

import checkpace
from tests.support import jobs
from tests.support.drills import FAULTS, not_passed

EXAMPLES = {
    "plain_loop.py": None,
    "fsdp2.py": 2,
    "with_transformers.py": None,
    "with_lightning.py": None,
    "with_jax.py": None,
}
FAULT_ROUNDS = 3


def passes(name: str, seed: int, scratch: str) -> bool:
    command = [*jobs.python(EXAMPLES[name]), jobs.EXAMPLES / name, "{dir}"]
    steps = 60 if EXAMPLES[name] else None
    receipt = checkpace.drill(command, kills=2, seed=seed, steps=steps, scratch=scratch)
    in_save = sum(each.in_save for each in receipt.recoveries)
    print(f"{name}, seed {seed}, {in_save} in mid-save: {not_passed(receipt) or 'passed'}")
    return receipt.passed


def catches(name: str, seed: int, scratch: str) -> bool:
    drill, words, options, check, said = FAULTS[name]
    found = not_passed(drill(words, seed=seed, scratch=scratch, **options))
    caught = said in found.get(check, "")
    print(f"{name}, seed {seed}: {'caught' if caught else found}")
    return caught


def main(rounds: int = 20) -> bool:
    os.environ.update(jobs.ENV)
    passed, caught = Counter[str](), Counter[str]()
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(rounds):
            passed.update(name for name in EXAMPLES if passes(name, seed, scratch))
        for seed in range(FAULT_ROUNDS):
            caught.update(name for name in FAULTS if catches(name, seed, scratch))
    for name in EXAMPLES:
        print(f"{name}: passed {passed[name]} of {rounds}")
    for name in FAULTS:
        print(f"{name}: caught {caught[name]} of {FAULT_ROUNDS}")
    return (passed.total(), caught.total()) == (rounds * len(EXAMPLES), FAULT_ROUNDS * len(FAULTS))


if __name__ == "__main__":
    sys.exit(not main(*map(int, sys.argv[1:])))
