"""A drill refuses what it cannot do safely, and leaves nothing behind."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import checkpace
from checkpace import InputError
from checkpace._core import drilling
from tests.support.drills import SAVED, not_passed, script, toy

DRILL = [sys.executable, "-m", "checkpace", "drill"]
TOY = shlex.join(script("toy")).replace("'{dir}'", "{dir}")


def running_in(folder):
    """List the ids of the other processes whose working directory is `folder`."""
    return [
        process.pid
        for process in psutil.process_iter(["cwd", "status"])
        if process.info["cwd"] == str(folder)
        and process.info["status"] != "zombie"
        and process.pid != os.getpid()
    ]


@pytest.mark.parametrize(
    ("command", "options", "problem"),
    [
        ("python train.py", {}, "has no {dir}"),
        ("no-such-program {dir}", {}, "no-such-program cannot be started"),
        ("sh -c 'echo out of; echo memory >&2; exit 3' {dir}", {}, "status 3(.|\n)*of\n  memory"),
        ("sh -c 'echo hello' {dir}", {}, "Every preset matches nothing(.|\n)*hello"),
        (TOY, {"progress": r"it (?P<step>\d+)"}, "matches nothing(.|\n)*step 40 loss"),
        (TOY, {"progress": r"(?P<step>\w+) \d"}, "took 'step' for the step"),
        (TOY, {"progress": r"step (\d+)"}, "no group named step"),
        (TOY, {"progress": "("}, "is not a pattern"),
        (TOY, {"progress": r"step \d?(?P<step>\d) "}, "start again at 1"),
        (TOY, {"saved": "wrote"}, "--saved 'wrote' matches nothing(.|\n)*saved 35"),
        (TOY + " --steps 3 --every 1", {}, "only 3 steps"),
        (TOY + " --every 99", {}, "left nothing in {dir}"),
        (TOY + " --steps 9999", {"timeout": "0.5s"}, "did not end within 0.5s.*--steps N"),
        (TOY, {"interrupt_command": "echo refused; false"}, "status 1.*refused"),
        (TOY, {"interrupt_command": "true", "notice": "TERM"}, "needs {signal}"),
        (TOY, {"notice": "KILL"}, "cannot be caught"),
        (TOY, {"kills": 0}, "nothing to check"),
        (TOY, {"scratch": "/proc/none"}, "--scratch /proc/none cannot be written"),
        (f"sh -c '{TOY}'", {"scratch": "two words"}, "would split"),
        ("sbatch --array=1-4 job.sh {dir}", {}, "follows one job"),
    ],
)
def test_refusals(tmp_path, command, options, problem):
    with pytest.raises(InputError, match=problem):
        checkpace.drill(command, **options)
    assert (list(tmp_path.iterdir()), running_in(tmp_path)) == ([], [])


def test_the_users_own_files_are_neither_damaged_nor_deleted(tmp_path):
    own, before = tmp_path / "own", os.urandom(200_000)
    own.mkdir()
    (own / "weights").write_bytes(before)
    links = f"ln -sfn {own} {{dir}}/linked; ln -f {own}/weights {{dir}}/hard"
    receipt = checkpace.drill(
        ["sh", "-c", f"{links}; exec {TOY}"], kills=0, damage=True, scratch=own, saved=SAVED
    )
    assert not_passed(receipt) == {}
    assert [path.read_bytes() for path in own.iterdir()] == [before]


def test_a_store_outside_the_scratch_folder_is_refused(tmp_path, monkeypatch):
    for name, value in drilling.variables(tmp_path / "scratch-1/kill-1", None).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match="outside the drill's scratch folder"):
        checkpace.Run("own", {}, every="1h")
    with checkpace.Run("scratch-1/kill-1/run", {}, every="1h", ledger="own/ledger") as run:
        assert list(run.steps(1)) == [1]
    assert not Path("own").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_leaves_no_process_and_no_folder(tmp_path, number):
    daemon = "(setsid env -i sleep 300 &)"
    command = ["sh", "-c", f"{daemon}; {TOY} --steps 99999"]
    with subprocess.Popen(["sleep", "300"]) as bystander:
        drill = subprocess.Popen([*DRILL, "--", *command], stderr=subprocess.DEVNULL)
        while not list(tmp_path.glob("checkpace-*/*/run/0*")):
            assert drill.poll() is None
            time.sleep(0.01)
        drill.send_signal(number)
        assert drill.wait(30) == 130
        assert running_in(tmp_path) == [bystander.pid]
        bystander.kill()


@pytest.mark.slow
def test_the_command_line(tmp_path):
    def run(*words):
        return subprocess.run([*DRILL, "--kills=1", *words], capture_output=True, text=True)

    done = run(
        "--saved", SAVED, "-o", "receipt.json", "--steps=30", "--", *script("toy", "--steps=999")
    )
    assert (done.returncode, done.stdout.split(":")[0]) == (0, "The drill passed")
    receipt = json.loads(Path("receipt.json").read_text())
    assert (receipt["passed"], receipt["reference"]["last_step"]) == (True, 30)
    assert "Kill 1 of 1" in done.stderr
    done = run("--keep-scratch", "--scratch=kept", "--", *script("toy", "half_written"))
    assert (done.returncode, done.stdout.splitlines()[0]) == (1, "The drill failed, on resume.")
    assert all(len(line) <= 80 or "/" in line for line in done.stdout.splitlines())
    assert "Traceback" in next(tmp_path.glob("kept/*/kill-1/relaunch.log")).read_text()


@pytest.mark.slow
def test_another_scheduler_with_a_job_that_detaches(tmp_path):
    submit = f"{TOY} --steps 9999 --log {{dir}}/out & echo $! > {{dir}}/pid"
    receipt = checkpace.drill(
        ["sh", "-c", submit],
        kills=1,
        steps=40,
        log="{dir}/out",
        notice="TERM",
        grace="0.5s",
        saved=SAVED,
        interrupt_command="echo {signal} >> sent; kill -s {signal} $(cat {dir}/pid) || true",
    )
    assert not_passed(receipt) == {}
    assert Path("sent").read_text().split().count("TERM") == 1


def test_a_log_that_earlier_runs_have_written_is_kept(tmp_path):
    Path("train.log").write_text("step 900 loss 1.0\n")
    assert toy("--log train.log", log="train.log").passed
    assert "step 40 " in Path("train.log").read_text()
