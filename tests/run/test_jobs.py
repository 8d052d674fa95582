"""The examples as real jobs: killed, signalled and requeued."""

import os
import random
import runpy
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest

from benchmarks.notices import terminate_once
from tests.support import jobs
from tests.support import slurm as cluster
from tests.support.jobs import EXAMPLES, after_a_new_save, example, records, weights
from tests.support.processes import call
from tests.support.services import require

pytestmark = [pytest.mark.slow, pytest.mark.thorough]


def run_example(name, *flags):
    """Be the example's script, in a process that `call` has forked and joined to its ranks."""
    sys.path.insert(0, str(EXAMPLES))
    sys.argv = [str(EXAMPLES / name), *map(str, flags)]
    with mock.patch("torch.distributed.init_process_group"):
        runpy.run_path(sys.argv[0], run_name="__main__")


def run_example_until_killed(pause_s, name, folder, *flags):
    """Kill rank 0 and its workers `pause_s` after a new save. `call` then kills the other rank."""
    earlier_saves = len(records(folder / "ledger", "saved"))

    def kill():
        while len(records(folder / "ledger", "saved")) == earlier_saves:
            time.sleep(0.005)
        time.sleep(float(str(pause_s)))
        # Another process does it, so that this one dies first and still takes its workers along.
        doomed = [os.getpid(), *jobs.descendants(os.getpid())]
        subprocess.run(["sh", "-c", 'kill -KILL "$@"', "sh", *map(str, doomed)])

    if os.environ.get("RANK", "0") == "0":
        threading.Thread(target=kill, daemon=True).start()
    run_example(name, folder, *flags)


@pytest.mark.parametrize(
    ("name", "ranks", "steps"),
    [
        ("plain_loop.py", None, 400),
        pytest.param("plain_loop.py", 2, 200, marks=pytest.mark.long),
        ("fsdp2.py", 2, 90),
        pytest.param("with_accelerate.py", None, 400, marks=pytest.mark.long),
        ("with_accelerate.py", 2, 200),
    ],
)
def test_killed_at_random_it_ends_with_the_same_weights(tmp_path, name, ranks, steps):
    flags, dice = [f"--steps={steps}", "--every=7 steps"], random.Random(0)
    whole = call(run_example, name, tmp_path / "whole", flags[0], "--every=1h", ranks=ranks)
    for _ in range(3):
        arguments = [dice.uniform(0, 0.3), name, tmp_path / "killed", *flags]
        killed = call(run_example_until_killed, *arguments, ranks=ranks, check=False)
        assert killed.returncode == -signal.SIGKILL, killed.stderr
    # The last launch is as a user makes it: a new interpreter, and torchrun if there are ranks.
    assert weights(name, tmp_path / "killed", *flags, ranks=ranks) in whole.stdout.splitlines()
    resumed = [record["step"] or 0 for record in records(tmp_path / "killed/ledger", "restore")]
    assert resumed == sorted(set(resumed))
    assert len(resumed) == 4


def test_sigterm_to_torchrun_with_loader_workers(tmp_path):
    dice = random.Random(0)
    assert all(terminate_once(tmp_path, dice) for _ in range(3))


def test_a_storm_of_signals_to_every_process(tmp_path):
    with example("plain_loop.py", tmp_path, "--steps=1000000") as job:
        after_a_new_save(job, tmp_path / "ledger")
        while job.process.poll() is None and not records(tmp_path / "ledger", "end"):
            job.signal_all(signal.SIGTERM)
            time.sleep(0.002)
        assert "weights" not in job.end(75)
    stopped_at = records(tmp_path / "ledger", "notice")[0]["step"]
    assert records(tmp_path / "ledger", "saved")[-1]["step"] == stopped_at


def test_a_signal_to_one_rank_stops_both(tmp_path):
    under = [EXAMPLES / "launch.sh"]
    with example(
        "plain_loop.py", tmp_path, "--steps=1000000", "--workers=0", ranks=2, under=under
    ) as job:
        after_a_new_save(job, tmp_path / "ledger")
        os.kill(jobs.descendants(job.process.pid)[-1], signal.SIGUSR1)
        job.end(75)
    assert records(tmp_path / "ledger", "notice")[0]["source"] == "SIGUSR1"
    assert records(tmp_path / "ledger", "saved")[-1]["since_notice_s"] > 0


@pytest.mark.parametrize(("then", "status"), [('touch "$CHECKPACE_STOP_MARKER"', 75), (":", 1)])
def test_the_launcher_stays_for_workers_that_outlive_their_own(tmp_path, then, status):
    script = f"trap 'exit 1' TERM; (touch began; sleep 1; touch ended; {then}) & wait"
    with subprocess.Popen([EXAMPLES / "launch.sh", "sh", "-c", script], cwd=tmp_path) as job:
        cluster.wait((tmp_path / "began").exists, "the worker")
        job.terminate()
    assert (job.returncode, (tmp_path / "ended").exists()) == (status, True)


def test_slurm_requeues_after_a_notice_and_not_after_scancel(tmp_path):
    reason = cluster.why_absent()
    require(not reason, reason)
    ledger = tmp_path / "ledger"
    command = [
        *jobs.python(2),
        "examples/plain_loop.py",
        tmp_path,
        "--steps=1000000",
        "--workers=1",
    ]
    flags = ["--parsable", "-c4", f"--chdir={EXAMPLES.parent}", f"--output={tmp_path}/output"]
    with cluster.running() as slurm:
        job = slurm.run("sbatch", *flags, EXAMPLES / "requeue.sbatch", *command, **jobs.ENV)
        job = job.stdout.decode().strip()
        for launches, how in enumerate([["--signal=TERM"], []], 1):
            cluster.wait(lambda n=launches: len(records(ledger, "restore")) == n, "a launch")
            # A notice before the first step would end the job with nothing to save.
            saves = len(records(ledger, "saved"))
            cluster.wait(lambda n=saves: len(records(ledger, "saved")) > n, "a save")
            slurm.run("scancel", *how, job)
            cluster.wait(lambda n=launches: len(records(ledger, "end")) == n, "a stop")
        slurm.wait_idle()
        assert [state.split()[0] for state in slurm.states(job)] == ["REQUEUED", "CANCELLED"]
    first, second = records(ledger, "launch")
    assert (first["job_id"], second["restart_count"]) == (job, "1")
    assert first["deadline_s"] - first["time_s"] == pytest.approx(4 * 3600, abs=300)
    assert records(ledger, "restore")[1]["step"] == records(ledger, "notice")[0]["step"]
