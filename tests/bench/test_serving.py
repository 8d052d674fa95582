"""checkpace bench-serve, with real servers and a real CRIU."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

import checkpace
from checkpace import InputError
from checkpace._bench.serving import answers
from checkpace._bench.serving.systems import read_system
from checkpace._report.terminal import render
from tests.support import criu as installed
from tests.support.jobs import EXAMPLES
from tests.support.logs import codes
from tests.support.object_stores import free_ports
from tests.support.services import require

PAUSE = """
name = "pause"
snapshot = ["sh", "-c", "kill -STOP $0", "{pid}"]
restore = ["sh", "-c", "sleep 0.2; kill -CONT $0", "{pid}"]
keeps_process = true
"""
RELAUNCH = """
name = "relaunch"
snapshot = ["sh", "-c", 'echo 12345 > "$0/image"', "{dir}"]
restore = "{command}"
"""


@pytest.fixture
def criu():
    require(installed.program() and os.geteuid() == 0, "CRIU is not installed, or this is not root")
    return installed.program()


@pytest.fixture
def options(storage, tmp_path, monkeypatch):
    """Give the arguments of a short run. Afterwards, none of the server's processes may be left."""
    pids = tmp_path / "pids"
    monkeypatch.setenv("PIDS", str(pids))
    pids.touch()
    (port,) = free_ports(1)
    yield {
        "command": [sys.executable, Path(__file__).with_name("server.py"), str(port)],
        "ready": f"http://127.0.0.1:{port}/health",
        "request": EXAMPLES / "request.json",
        "request_url": "/run",
        "storage": storage,
        "runs": 1,
        "requests": 3,
    }
    assert not list(filter(psutil.pid_exists, map(int, pids.read_text().split())))


def serve(options, mode="", **more):
    return checkpace.bench_serve(**options | {"command": [*options["command"], mode]} | more)


@pytest.mark.slow
@pytest.mark.thorough
def test_criu_a_sleep_mode_and_a_fake_restore_against_one_baseline(options, criu, write):
    found = serve(
        options,
        "forks",
        criu=criu,
        system=[write(PAUSE), write(RELAUNCH)],
        runs=2,
        phase={"engine": "engine ready", "weights": r"weights \w+", "none": "absent"},
        disclose=["Model=a toy, 0 parameters"],
    )
    restored, paused, relaunched = found.results
    assert [result.equal_answers for result in found.results] == [True, True, False]
    assert restored.bytes > 1_000_000
    assert (paused.bytes, relaunched.bytes) == (None, 6)
    assert paused.restore_s.min >= 0.2
    assert relaunched.restore_s.min >= 0.5
    assert len(restored.snapshot_s.samples) == len(found.baseline.cold_start_s.samples) == 2
    assert restored.warm_up["restore_s"] not in restored.restore_s.samples
    phases = found.baseline.phases_s
    assert list(phases) == ["weights", "engine", "first answer"]
    assert phases["weights"].min >= 0.2
    total = sum(phase.samples[0] for phase in phases.values())
    assert total == pytest.approx(found.baseline.cold_start_s.samples[0])
    assert {"answers_differ", "phase_not_seen", "not_disclosed"} <= codes(found)
    statuses = {name: item.status for name, item in found.disclosure if item.status != "disclosed"}
    assert statuses == dict.fromkeys(["checkpoint_size", "engine", "storage"], "partial")
    assert restored.overhead.workload == "a toy, 0 parameters"
    assert render(found).startswith("Failed: relaunch.")


@pytest.mark.slow
@pytest.mark.thorough
def test_the_docs_example_is_dumped_and_restored(criu, storage, monkeypatch):
    (port,) = free_ports(1)
    page = (EXAMPLES.parent / "docs/bench-serve.md").read_text("utf-8")
    line = re.search(r"(?s)```sh\n(.*?)```", page)[1].replace("\\\n", "").replace("8000", str(port))
    line = line.replace(" -- python", f" --runs 1 --json --storage {storage} -- {sys.executable}")
    words = [sys.executable, "-m", *shlex.split(line), f"--port={port}", "--layers=1"]
    monkeypatch.setenv("PATH", f"{Path(criu).parent}:{os.environ['PATH']}")
    done = subprocess.run(words, cwd=EXAMPLES.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["results"][0]["equal_answers"]
    # One layer and the table of tokens, in float32.
    assert found["results"][0]["bytes"] > 4 * 46_000_000
    assert list(found["baseline"]["phases_s"]) == ["imports", "weights", "first answer"]


@pytest.mark.slow
def test_criu_without_its_rights_says_what_it_needs(options, criu, tmp_path):
    wrapper = tmp_path / "criu"
    wrapper.write_text(f'#!/bin/sh\nexec setpriv --bounding-set=-all {criu} "$@"\n')
    wrapper.chmod(0o755)
    with pytest.raises(InputError, match=r"needs root, or .* cap_checkpoint_restore"):
        serve(options, criu=wrapper)


def test_a_failed_system_is_left_out_and_sampling_is_not_called_equal(options, write):
    broken = write('snapshot = ["sh", "-c", "echo disk on fire; exit 3"]\nrestore = "true"')
    found = serve(options, "samples", system=[broken, write(PAUSE)])
    assert "ended with status 3. Its last output: disk on fire" in found.results[0].error
    assert found.results[1].restore_s
    assert found.results[1].equal_answers is None
    assert {"system_failed", "answers_vary"} <= codes(found)
    assert found.disclosure.model.status == "missing"


@pytest.mark.parametrize(
    ("mode", "more", "problem"),
    [
        ("crash", {}, "status 1 before the server answered.*no weights were found"),
        ("never", {"timeout": "1s"}, "did not answer within --timeout 1s"),
        ("", {"request_url": "/other"}, "gave 405.*--request-url"),
        ("", {"command": ["no-such-server"]}, "could not be started"),
        ("", {"ready": "localhost:8000"}, "not a plain URL"),
        ("", {"phase": "a=("}, "not a pattern"),
        ("", {"phase": "a=x{99999999999}"}, "not a pattern"),
        ("", {"disclose": "modle=x"}, "Use model"),
        ("", {"storage": "s3://bucket"}, "not a folder"),
        ("", {"criu": "no-such-criu"}, "Install CRIU"),
    ],
)
def test_refusals(options, write, mode, more, problem):
    with pytest.raises(InputError, match=problem):
        serve(options, mode, system=write(PAUSE), **more)


def test_the_server_may_clear_up_before_its_next_launch(options, write):
    (result,) = serve(options, "locks", system=write(PAUSE)).results
    assert (result.error, result.equal_answers) == (None, True)


def test_another_server_at_the_address_is_not_measured(options, write):
    with socket.create_server(("127.0.0.1", int(options["command"][2]))):
        refused = pytest.raises(InputError, match="listens at")
        with refused:
            serve(options, system=write(PAUSE))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_keeps_the_results(options, write, how):
    flags = [
        f"--{key.replace('_', '-')}={value}" for key, value in options.items() if key != "command"
    ]
    words = [sys.executable, "-m", "checkpace", "bench-serve", *flags, "--runs=100", "--json"]
    words += [f"--system={write(PAUSE)}", "--", *options["command"], "forks"]
    piped = partial(subprocess.Popen, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    with piped(words) as process:
        assert any("Run 2 of" in line for line in process.stderr)
        time.sleep(0.3)
        process.send_signal(how)
        found = json.loads(process.communicate()[0])
    assert (process.returncode, found["interrupted"]) == (130, True)
    assert found["results"][0]["restore_s"]["samples"]


def test_a_value_stays_one_argument(write):
    system = read_system(
        write(b'\xef\xbb\xbfsnapshot = "dump --to={dir} {command}"\r\nrestore = "x"')
    )
    filled = system.filled("snapshot", ["serve", "{id}"], {"dir": "a b; {pid}"})
    assert filled == ["dump", "--to=a b; {pid}", "serve", "{id}"]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('snapshot = "a"', "missing required field `restore`"),
        ('snapshot = "a"\nrestore = "b"\nstp = "c"', "unknown field `stp`"),
        ('snapshot = "a {folder}"\nrestore = "b"', "snapshot uses {folder}"),
        ('snapshot = "a >{dir}/b"\nrestore = "b"', "no shell runs it"),
        ('snapshot = "a"\nrestore = "b"\nversion = 2', "version"),
        ("snapshot = a", "line 1"),
        ("a = " + "[" * 100_000, "not a system"),
        ("a . " * 500 + "a = 1", "over 50 parts"),
    ],
    ids=range(8),
)
def test_mistakes_in_a_system_file(write, text, problem):
    with pytest.raises(InputError, match=re.escape(problem)):
        read_system(write(text))


def test_the_example_systems_are_read():
    names = [read_system(path).name for path in sorted((EXAMPLES / "systems").iterdir())]
    assert names == ["cedana", "vllm-sleep"]


@pytest.mark.parametrize(
    ("one", "other", "differing"),
    [
        (b'{"id": 1, "a": [{"b": 2}]}', b'{"a":[{"b":2}],"id":2}', set()),
        (b'{"a": [{"b": 2}]}', b'{"a": [{"b": 3}]}', {"answer.a[0].b"}),
        (b'{"a": 1}', b'{"a": 1, "b": 2}', {"answer.b"}),
        (
            b'data: {"id":1,"t":"x"}\n\ndata: [DONE]',
            b'data: {"id":2,"t":"x"}\n\ndata: [DONE]',
            set(),
        ),
        (b'{"a": 1}\nfirst', b'{"a": 1}\nsecond', {"answer[1]"}),
        (b'{"class": {"id": 7}}', b'{"class": {"id": 3}}', {"answer.class.id"}),
        (b"\xff1", b"\xff2", {"answer"}),
    ],
)
def test_which_answers_are_equal(one, other, differing):
    assert answers.differing([answers.fields(one, ()), answers.fields(other, ())]) == differing
