"""Drills run through a real Slurm, and leave alone a job that is not theirs."""

import json
import shlex
import signal
import subprocess
import sys

import pytest

from tests.support import slurm as cluster
from tests.support.drills import SAVED, script
from tests.support.services import require

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
DRILL = [sys.executable, "-m", "checkpace", "drill", "--json", "--kills=1", f"--saved={SAVED}"]
SLOW = ["--pace=0.03", "--write=0.1", "--steps=30", "--every=6"]


@pytest.fixture(scope="module")
def slurm():
    reason = cluster.why_absent()
    require(not reason, reason)
    with cluster.running() as found:
        found.bystander = found.submit("sleep 900", "--job-name=toy")
        yield found


def drilled(slurm, *words, **env):
    """Run a drill inside the cluster, and return its receipt."""
    done = slurm.run(*DRILL, *words, check=False, **env)
    assert done.returncode < 2, done.stderr.decode()
    check_nothing_is_left(slurm)
    return json.loads(done.stdout)


def check_nothing_is_left(slurm):
    assert slurm.text("squeue", "-h", "-o", "%i %T") == f"{slurm.bystander} RUNNING"
    assert not list(slurm.folder.glob("checkpace-*"))


def batch(tmp_path, *lines):
    """Write a batch script in which TOY is the toy's command, and return sbatch's last words."""
    python, toy, _ = script("toy")
    text = "\n".join(["#!/bin/sh", *lines]).replace(
        "TOY", f'{shlex.join([python, toy, *SLOW])} "$1"'
    )
    (tmp_path / "job.sh").write_text(text + "\n")
    return [tmp_path / "job.sh", "{dir}"]


def test_sbatch(slurm, tmp_path):
    own = tmp_path / "own.log"
    own.write_text("mine")
    job = batch(tmp_path, f"#SBATCH -o {own}", "#SBATCH --signal=TERM@90", "srun TOY")
    found = drilled(
        slurm, "--notice=TERM", "--", "sbatch", "-p", "spot", "-o", own, "-J", "toy", *job
    )
    assert [check for check in found["checks"] if not check["passed"]] == []
    kill, notice = found["recoveries"]
    # The script saves on SIGTERM, so a kill that began with one would not land on a multiple.
    assert (kill["saved_step"] % 6, kill["first_step"] % 6, notice["lost_steps"]) == (0, 1, 0)
    assert slurm.states(kill["job_ids"][1]) == ["COMPLETED"]
    chain = [(grace["source"], grace["grace_s"]) for grace in found["budget"]["chain"]]
    assert chain == [("Slurm's preemption", 2), ("Slurm's time limit", 92)]
    assert (found["reference"]["hosts"], own.read_text()) == (slurm.node, "mine")


def test_sbatch_with_no_step_and_a_signal_that_stops_at_its_shell(slurm, tmp_path):
    job = batch(tmp_path, "#SBATCH --signal=B:USR1@5", "TOY half_written", "exit $?")
    found = drilled(slurm, "--", "sbatch", *job)
    assert "half-written" in found["checks"][0]["detail"]
    assert any("only the batch shell" in finding["message"] for finding in found["findings"])


@pytest.mark.parametrize("inside", [False, True])
def test_srun(slurm, inside):
    env = {"SLURM_JOB_ID": slurm.bystander} if inside else {}
    found = drilled(slurm, "--", "srun", "--overlap", *script("toy", *SLOW), **env)
    assert found["passed"], found["checks"]
    (kill,) = found["recoveries"]
    assert (kill["first_step"] % 6, slurm.bystander in kill["job_ids"]) == (1, inside)


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (["sbatch", "-p", "none", "--wrap", "true {dir}"], "invalid partition"),
        (["sbatch", "--wrap", "echo no GPU in {dir}; exit 4"], "status 4"),
    ],
)
def test_a_job_that_fails_by_itself(slurm, command, said):
    done = slurm.run(*DRILL, "--", *command, check=False)
    assert (done.returncode, said in done.stderr.decode()) == (2, True), done.stderr
    check_nothing_is_left(slurm)


@pytest.mark.parametrize(
    ("command", "state"),
    [
        (["sbatch", "--wrap", "srun sleep 300; : {dir}"], "RUNNING"),
        (["sbatch", "--exclusive", "--wrap", ": {dir}"], "PENDING"),
        (["srun", "--exclusive", "-c8", "echo", "{dir}"], "PENDING"),
    ],
)
def test_ctrl_c_leaves_no_job(slurm, command, state):
    with slurm.spawn(*DRILL, "--", *command, stderr=subprocess.DEVNULL) as drill:
        wanted = sorted([state, "RUNNING"])
        cluster.wait(lambda: sorted(slurm.text("squeue", "-ho", "%T").split()) == wanted, "a job")
        drill.send_signal(signal.SIGINT)
        assert drill.wait(60) == 130
    check_nothing_is_left(slurm)
