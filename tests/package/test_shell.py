"""The command in a shell: its help, and its completion in a real bash."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.package.requirements import ROOT


@pytest.fixture
def bash(tmp_path):
    """Type at an interactive bash, whose home and folder are new."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def type_(keys):
        return subprocess.run(
            ["bash", "-i"],
            input=keys,
            cwd=tmp_path,
            env=os.environ | {"HOME": str(tmp_path), "PATH": path, "TERM": "dumb"},
            capture_output=True,
            text=True,
            timeout=120,
            # Otherwise it takes over the terminal that runs the tests.
            start_new_session=True,
        )

    return type_


def test_tab_completes_a_command_a_flag_and_files(bash, tmp_path):
    shutil.copy(ROOT / "examples/generated-sacct.txt", tmp_path / "my-jobs.txt")
    (tmp_path / "the-plan.json").touch()
    assert "completion installed" in bash("checkpace --install-completion\n").stdout
    done = bash("checkpace pl\tmy-\t--gpus 256 --save 90s --rest\t 5m --curr\t1h -o the-\t\n")
    assert done.returncode == 0, done.stderr
    inputs = json.loads((tmp_path / "the-plan.json").read_text())["inputs"]
    assert (inputs["logs"], inputs["restore_s"], inputs["current_s"]) == (
        ["my-jobs.txt"],
        300,
        3600,
    )


def test_the_shown_script_completes_and_installs_nothing(bash, tmp_path):
    done = bash("source <(checkpace --show-completion)\ncheckpace --vers\t\n")
    assert done.stdout.splitlines()[-1].startswith("checkpace ")
    assert not (tmp_path / ".bashrc").exists()


def test_the_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "checkpace", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"jinja2", "matplotlib", "numpy", "polars", "rich", "scipy", "torch"}
