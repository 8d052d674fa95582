"""Real installs from the package index, each into an empty environment outside the checkout."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import venv
import zipfile

import pytest

import checkpace
from tests.package.requirements import ROOT, groups
from tests.support.object_stores import NO_METADATA
from tests.support.samples import SAMPLES
from tests.support.services import require

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
USER_SCRIPT = """\
import checkpace

reveal_type(checkpace.plan(mtbf="8h", save=60).interval_s)
with checkpace.Pacer(every="30m") as pacer:
    reveal_type(pacer.should_save(1))
checkpace.plan(mtbf="8h", gpus="many")
"""


def run(folder, *command, status=0, **variables):
    # PYTHONPATH could lead back to the checkout.
    outer = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    done = subprocess.run(
        command,
        cwd=folder,
        env=outer | {"MPLCONFIGDIR": str(folder / "matplotlib")} | variables,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done


class Environment:
    def __init__(self, folder, requirement):
        self.folder, self.python = folder, folder / "venv/bin/python"
        venv.create(folder / "venv", with_pip=True, symlinks=True)
        self.run(self.python, "-m", "pip", "install", "--no-compile", requirement)

    def run(self, *command, **options):
        return run(self.folder, *command, **options)

    def checkpace(self, line, **options):
        return self.run(self.python.with_name("checkpace"), *shlex.split(line), **options)

    def advice(self, extra):
        return f"{self.python} -m pip install 'checkpace[{extra}]'"


@pytest.fixture
def no_cloud():
    """Point cloud clients at a port of ours that takes no call, in case one gets installed."""
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{ours.getsockname()[1]}"
        keys = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "dummy")
        yield NO_METADATA | keys | {"AWS_ENDPOINT_URL": url, "STORAGE_EMULATOR_HOST": url}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """uv builds the sdist, and the wheel from that."""
    folder = tmp_path_factory.mktemp("dist")
    command = [ROOT / ".ci/uv", "build", "--python", sys.executable, "--out-dir", folder, ROOT]
    subprocess.run(command, check=True)
    (path,) = folder.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory, wheel):
    made = Environment(tmp_path_factory.mktemp("wheel"), wheel)
    shutil.copytree(SAMPLES / "checkpoints-v1", made.folder / "saved")
    yield made
    shutil.rmtree(made.folder)


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    """Install from the last commit, which shows up any file that was never added."""
    require((ROOT / ".git").exists(), "this is not a git checkout")
    made = Environment(tmp_path_factory.mktemp("git"), f"git+{ROOT.as_uri()}")
    yield made
    shutil.rmtree(made.folder)


@pytest.fixture(params=["from_wheel", "from_git"])
def installed(request):
    return request.getfixturevalue(request.param)


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = (path.relative_to(ROOT / "src") for path in ROOT.glob("src/**/*") if path.is_file())
    assert held == {str(path) for path in files if "__pycache__" not in path.parts}
    assert {"checkpace/py.typed", "checkpace/schemas/plan.json"} <= held


def test_it_plans_and_reports(installed):
    assert installed.checkpace("--version").stdout == f"checkpace {checkpace.__version__}\n"
    shutil.copy(ROOT / "examples/generated-sacct.txt", installed.folder / "jobs.txt")
    flags = "--gpus 256 --save 90s --restore 5m"
    planned = installed.checkpace(f"plan jobs.txt {flags} -o plan.json")
    assert planned.stdout.startswith("Checkpoint every 2h")
    installed.checkpace("report plan.json -o report.html")
    page = (installed.folder / "report.html").read_text("utf-8")
    assert "Checkpoint every 2h" in page
    assert "data:image/svg+xml;base64," in page


def test_the_advice_for_an_extra_adds_only_its_dependencies(installed):
    command = [*shlex.split(installed.advice("orbax")), "--dry-run", "--quiet", "--report", "-"]
    report = json.loads(installed.run(*command).stdout)
    added = {package["metadata"]["name"] for package in report["install"]}
    assert {requirement.name for requirement in groups()["orbax"]} <= added
    assert "checkpace" not in added


def test_the_advice_works_where_uv_made_the_environment(tmp_path, wheel):
    uv, python = ROOT / ".ci/uv", tmp_path / "bin/python"
    venv.create(tmp_path, symlinks=True)
    run(tmp_path, uv, "pip", "install", "--python", python, wheel)
    said = run(tmp_path, python, "-c", "import checkpace.integrations.orbax", status=1).stderr
    program, *arguments = shlex.split(said.splitlines()[-1])
    assert program == "uv"
    changes = run(tmp_path, uv, *arguments, "--dry-run").stderr
    assert "+ orbax-checkpoint" in changes
    assert "checkpace" not in changes.replace(str(tmp_path), "")


def test_the_base_install_has_no_pytorch_and_works_without(from_wheel):
    from_wheel.run(from_wheel.python, "-m", "pip", "show", "torch", status=1)
    assert "verified" in from_wheel.checkpace("checkpoints saved --verify").stdout
    assert "storage" in from_wheel.checkpace("audit cedana").stdout.lower()
    assert "class Pacer" in from_wheel.run(from_wheel.python, "-m", "pydoc", "checkpace").stdout


@pytest.mark.parametrize(
    ("line", "extra"),
    [
        ("bench --workload tiny", "torch"),
        ("checkpoints saved --export model.safetensors", "torch"),
        ("checkpoints s3://bucket/run", "cloud"),
        ("checkpoints gs://bucket/run", "cloud"),
        ("review s3://bucket/ledger", "cloud"),
        ("plan --mtbf 8h --costs gs://bucket/ledger", "cloud"),
    ],
)
def test_a_command_names_its_missing_extra(from_wheel, no_cloud, line, extra):
    said = from_wheel.checkpace(line, status=2, **no_cloud).stderr
    assert from_wheel.advice(extra) in said
    assert "Traceback" not in said


def test_an_engine_names_the_bench_extra(from_wheel, tmp_path):
    # The command only looks for PyTorch before it looks for the engines.
    (tmp_path / "torch.py").touch()
    said = from_wheel.checkpace("bench --engine all", status=2, PYTHONPATH=str(tmp_path)).stderr
    assert from_wheel.advice("bench") in said
    assert "Traceback" not in said


@pytest.mark.parametrize(
    ("code", "extra"),
    [
        ("from checkpace import Run", "torch"),
        ("from checkpace import Store", "torch"),
        ("import checkpace; checkpace.Pacer(every='1h', ledger='s3://bucket/ledger')", "cloud"),
        ("import checkpace.integrations.lightning", "lightning"),
        ("import checkpace.integrations.orbax", "orbax"),
        ("import checkpace.integrations.transformers", "transformers"),
    ],
)
def test_a_script_names_its_missing_extra(from_wheel, no_cloud, code, extra):
    said = from_wheel.run(from_wheel.python, "-c", code, status=1, **no_cloud).stderr
    assert said.rstrip().endswith(from_wheel.advice(extra))


def test_mypy_sees_the_types(from_wheel):
    (from_wheel.folder / "user.py").write_text(USER_SCRIPT)
    command = [sys.executable, "-m", "mypy", "--strict", "--python-executable", from_wheel.python]
    said = from_wheel.run(*command, "user.py", status=1).stdout.replace("builtins.", "")
    interval, should_save, wrong, total = said.splitlines()
    assert interval.endswith('"float | None"')
    assert should_save.endswith('"bool"')
    assert 'Argument "gpus" to "plan" has incompatible type "str"' in wrong
    assert total.startswith("Found 1 error")
