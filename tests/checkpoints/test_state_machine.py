"""Seeded runs of kills, damage, divergence, rollbacks and second writers, against a plain model.

Every launch is a process of its own. The model is a list of the good checkpoints that the run has
made, and each launch must resume from the last of them.
"""

import json
import os
import random
import shutil
import signal
import threading
import traceback
from collections import Counter
from pathlib import Path

import pytest

import checkpace
from tests.support.processes import call
from tests.support.training import flip
from tests.support.writers import EVERY, KINDS, Job, beside, statuses

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
LAUNCHES = 32
SEEDS = int(os.environ.get("CHECKPACE_TEST_SEEDS", 1))


def interrupt_at(count, number):
    """Send this process a signal at one of its next calls that change the disk."""
    left, lock = [count], threading.Lock()

    def watched(function):
        def call(*args, **kwargs):
            with lock:
                left[0] -= 1
                if left[0] == 0:
                    os.kill(os.getpid(), number)
            return function(*args, **kwargs)

        return call

    for name in ("fsync", "replace", "rename", "unlink", "rmdir", "mkdir"):
        setattr(os, name, watched(getattr(os, name)))


class Launch:
    """A job in a forked process, which reports each step that it begins and how it ended."""

    def __init__(self, job, arm=lambda: None, poison_at=None):
        self.job, self._log = job, job.folder.with_name(f"launch-{job.launch}")
        self._log.touch()
        if (pid := os.fork()) == 0:
            self._work(arm, poison_at)
        self.pid = pid
        self.wait()

    def wait(self):
        self.stopped = os.WIFSTOPPED(os.waitpid(self.pid, os.WUNTRACED)[1])
        told = [json.loads(line) for line in self._log.read_text().splitlines()]
        self.resumed = next((tuple(line["resumed"]) for line in told if "resumed" in line), None)
        self.step = max((line.get("step", 0) for line in told), default=0)
        self.ended = told[-1].get("ended") if told else None

    def _work(self, arm, poison_at):
        def tell(**facts):
            with self._log.open("a") as log:
                log.write(json.dumps(facts) + "\n")

        def during(job):
            tell(step=job.step, resumed=job.resumed)
            if job.step == job.resumed[1] + 1:
                arm()
            if job.step == poison_at:
                job.poison()

        try:
            self.job.during = during
            self.job.run()
            tell(ended="finished")
        except checkpace.DivergedError:
            tell(ended="diverged")
        except BaseException as error:
            tell(ended="shut out" if "newer writer" in str(error) else traceback.format_exc())
        os._exit(0)


class Machine:
    def __init__(self, kind, folder, seed):
        self.kind, self.folder, self.random = kind, folder, random.Random(f"{kind} {seed}")
        self.line = [(0, 0)]
        """The launch and the step of each good checkpoint that led here."""
        self.promised = 0
        """How many of the last of them retention must still hold."""
        self.pinned = []
        self.launches, self.seen = 0, Counter()

    def launch(self, **how):
        self.launches += 1
        steps = self.line[-1][1] + EVERY * self.random.randint(2, 4)
        return Launch(Job(self.kind, self.folder, steps, launch=self.launches), **how)

    def saved(self, launch, last):
        new = range(self.line[-1][1] + EVERY, last + 1, EVERY)
        self.line += [(launch.job.launch, step) for step in new]
        self.promised = min(self.promised + len(new), 2)

    def train(self):
        launch = self.launch()
        assert (launch.resumed, launch.ended) == (self.line[-1], "finished")
        self.saved(launch, launch.job.steps)

    def interrupt(self, number):
        """Return the launch, after a look at what it has left has brought the model up to date."""
        count = self.random.randint(1, 70)
        launch = self.launch(arm=lambda: interrupt_at(count, number))
        assert launch.resumed == self.line[-1]
        assert launch.ended in (None, "finished")
        self.seen["interrupted"] += launch.ended is None
        good = [s for s, status in statuses(self.folder).items() if status == "complete"]
        if self.kind == "local tier":
            for tier in beside(self.folder).glob("*"):
                good += [s for s, status in statuses(tier).items() if status == "complete"]
        # One save is in flight at a time, so all before it were acknowledged.
        acknowledged = launch.job.steps if launch.ended else launch.step - 1 - EVERY
        assert max(good, default=0) >= acknowledged // EVERY * EVERY
        self.saved(launch, max(good, default=0))
        if launch.ended is None and self.kind in ("local tier", "mirror"):
            # The newest may be in one of the two places only.
            self.promised = 0
        return launch

    def kill(self):
        self.interrupt(signal.SIGKILL)

    def overtake(self):
        """Freeze a job at any moment, run its relaunch to the end, and let the old one wake."""
        old = self.interrupt(signal.SIGSTOP)
        try:
            self.train()
        finally:
            if old.stopped:
                os.kill(old.pid, signal.SIGCONT)
                old.wait()
        assert old.ended in ("shut out", "finished"), old.ended
        self.seen["shut out"] += old.ended == "shut out"

    def diverge(self):
        poisoned = self.line[-1][1] + self.random.randint(1, 2 * EVERY)
        launch = self.launch(poison_at=poisoned)
        assert (launch.resumed, launch.ended) == (self.line[-1], "diverged")
        self.saved(launch, poisoned - 1)
        assert "diverged" in statuses(self.folder).values()

    def damage(self):
        if self.promised < 2 or self.line[-1] in self.pinned:
            return
        places = [self.folder]
        if self.kind == "mirror":
            places.append(beside(self.folder))
        elif self.kind == "local tier":
            places += beside(self.folder).glob("*")
        for place in places:
            document = checkpace.checkpoints(place)
            good = [found for found in document.checkpoints if found.status == "complete"]
            if good and good[-1].step == self.line[-1][1]:
                folder = Path(document.inputs.location, good[-1].folder)
                files = [path for path in folder.rglob("*") if "checkpace" not in path.name]
                flip(max(filter(Path.is_file, files), key=lambda path: path.stat().st_size))
        self.line.pop()
        self.promised = 1
        self.seen["damaged"] += 1
        self.train()

    def roll_back(self):
        targets = self.line[len(self.line) - self.promised :]
        targets += [point for point in self.pinned if point in self.line]
        if targets:
            target = self.random.choice(targets)
            checkpace.checkpoints(self.folder, rollback=target[1])
            del self.line[self.line.index(target) + 1 :]
            self.promised = 1
            self.seen["rolled back"] += 1

    def pin(self):
        if self.promised:
            checkpace.checkpoints(self.folder, pin=self.line[-1][1])
            self.pinned.append(self.line[-1])

    def lose_the_disk(self):
        """Only what has a second copy can survive that."""
        if self.kind in ("mirror", "local tier") and self.promised:
            shutil.rmtree(self.folder if self.kind == "mirror" else beside(self.folder), True)
            self.train()

    def drive(self):
        self.train()
        rules = [self.train, self.pin, self.lose_the_disk, self.roll_back, self.diverge]
        rules += [self.damage, self.kill, self.kill, self.overtake, self.overtake]
        while self.launches < LAUNCHES:
            for rule in self.random.sample(rules, len(rules)):
                rule()
        self.train()
        listed = checkpace.checkpoints(
            self.folder if self.kind != "mirror" else beside(self.folder)
        )
        pinned = {found.step for found in listed.checkpoints if found.pinned}
        assert pinned == {step for _, step in self.pinned}
        assert len(listed.checkpoints) <= len(self.pinned) + 8, "nothing is being pruned"


def drive(kind, folder):
    import lightning  # noqa: F401
    from transformers import Trainer  # noqa: F401

    # Once here, so that no launch spends seconds on imports.
    Job(str(kind), folder / "warm", EVERY).run()
    seen = Counter()
    for seed in range(SEEDS):
        (folder / str(seed)).mkdir()
        (machine := Machine(str(kind), folder / str(seed) / "run", seed)).drive()
        seen += machine.seen
    assert all(seen[what] for what in ("interrupted", "shut out", "damaged", "rolled back")), seen


@pytest.mark.parametrize("kind", KINDS)
def test_the_newest_good_checkpoint_always_comes_back(tmp_path, kind):
    assert call(drive, kind, tmp_path).returncode == 0
