"""Run a test module's function in a process of its own, or on several ranks.

Importing PyTorch takes longer than most tests, so the processes are forked from a warm one that
has imported it. They get the environment that torchrun would give them. A call that is wrapped in
another command, such as strace, starts a new interpreter and a real torchrun.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from tests.support import jobs

ROOT = Path(__file__).parents[2]
TIMEOUT_S = 300
PRELOADED = ("pytest", "torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp")


def call(function, *arguments, ranks=None, under=(), check=True):
    """Run `function`, which passes by returning. It gets each argument as a path, or as a URL."""
    module = Path(function.__code__.co_filename).relative_to(ROOT).with_suffix("")
    words = [".".join(module.parts), function.__name__, *map(str, arguments)]
    if under:
        done = subprocess.run(
            [*map(str, under), *jobs.python(ranks), "-m", __name__, *words],
            cwd=ROOT,
            env=os.environ | jobs.ENV,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
        )
    elif ranks:
        # The launcher hosts the ranks' key-value store, as torchrun's agent does.
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        done = _run_forked(words, _rank_variables(ranks, store.port))
    else:
        done = _run_forked(words, [{}])
    if check:
        assert done.returncode == 0, done.stderr.partition("ChildFailedError")[0][-5000:]
    return done


def _rank_variables(ranks, port):
    """Return the environment variables that torchrun sets for each rank of a one-node job."""
    job = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "GROUP_RANK": "0",
        "TORCHELASTIC_RUN_ID": str(uuid.uuid4()),
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    return [job | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def _run_forked(words, variables_by_rank):
    """Fork one process for each set of variables, and wait until all end or one fails."""
    with tempfile.TemporaryDirectory() as folder:
        stdout, stderr = Path(folder, "stdout"), Path(folder, "stderr")
        stdout.touch()
        stderr.touch()
        request = {"words": words, "stdout": str(stdout), "stderr": str(stderr)}
        running = {}
        try:
            for rank, variables in enumerate(variables_by_rank):
                # Real ranks iterate over sets in different orders. Forks of one process do not.
                parent = _warm_process(rank % 2)
                pid = parent.ask(request | {"env": os.environ | jobs.ENV | variables})
                running[pid] = parent
            status = _wait(running, words)
        finally:
            for pid in running:
                for process in [pid, *jobs.descendants(pid)]:
                    with suppress(ProcessLookupError):
                        os.kill(process, signal.SIGKILL)
        return subprocess.CompletedProcess(words, status, stdout.read_text(), stderr.read_text())


def _wait(running, words):
    """Return the first status that is not 0, or 0. Processes that have ended leave `running`."""
    deadline = time.monotonic() + TIMEOUT_S
    while running:
        if time.monotonic() > deadline:
            raise subprocess.TimeoutExpired(words, TIMEOUT_S)
        time.sleep(0.02)
        for pid, parent in list(running.items()):
            status = parent.ask({"poll": pid})
            if status is not None:
                del running[pid]
            if status:
                return status
    return 0


class _WarmProcess:
    """A process that runs `_serve`, until this one exits."""

    def __init__(self):
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            cwd=ROOT,
            env=os.environ | jobs.ENV,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        atexit.register(self._stop)

    def _stop(self):
        self._process.terminate()
        self._process.communicate()

    def ask(self, request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


@functools.cache
def _warm_process(number):
    return _WarmProcess()


def _serve():
    """Answer requests to fork and to poll. Only a forked child returns, with the words to run."""
    for name in PRELOADED:
        importlib.import_module(name)
    # A child's collections would otherwise visit, and so copy, every page that the imports filled.
    gc.freeze()
    for line in sys.stdin:
        request = json.loads(line)
        if "poll" in request:
            ended, status = os.waitpid(request["poll"], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if ended else None
        else:
            answer = os.fork()
            if answer == 0:
                _start_afresh(request)
                return request["words"]
        print(json.dumps(answer), flush=True)
    os._exit(0)


def _start_afresh(request):
    """Give a forked child its own streams, environment and random numbers."""
    for number, path in enumerate([os.devnull, request["stdout"], request["stderr"]]):
        opened = os.open(path, os.O_RDWR | os.O_APPEND)
        os.dup2(opened, number)
        os.close(opened)
    os.environ.clear()
    os.environ.update(request["env"])
    torch.seed()
    np.random.seed()  # noqa: NPY002


def _run(module, function, *words):
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    arguments = [word if "://" in word else Path(word) for word in words]
    getattr(importlib.import_module(module), function)(*arguments)
    if dist.is_initialized():
        dist.barrier()
        # With FSDP on gloo, the interpreter sometimes aborts while it tears down the threads.
        sys.stdout.flush()
        os._exit(0)


if __name__ == "__main__":
    _run(*(sys.argv[1:] or _serve()))
