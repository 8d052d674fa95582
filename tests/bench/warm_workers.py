"""Fork the benchmark's workers from a process that has already imported PyTorch.

That import is most of a short worker's time. The benchmark starts a worker with `sys.executable`,
so `stand_in` makes a script to put there. The script hands its environment and its standard streams
to a server, which forks the worker, and the script then ends as the worker did.

Such a worker is no child of the benchmark, and shares the server's mounts. A test that depends on
either needs real workers. The script starts those once the file in $REAL_WORKERS_AFTER exists.

`python warm_workers.py bench ...` is `checkpace bench ...` with the stand-in.
"""

import json
import os
import signal
import socket
import sys
from contextlib import contextmanager, suppress

STAND_IN = "WARM_WORKERS_STAND_IN"


@contextmanager
def stand_in(env):
    """Start the server with these variables, and give the path of the script."""
    import subprocess
    import tempfile
    from pathlib import Path

    with tempfile.TemporaryDirectory() as folder:
        address, script = f"{folder}/socket", Path(folder, "python")
        script.write_text(
            "#!/bin/sh\n"
            f'[ -e "$REAL_WORKERS_AFTER" ] && exec "{sys.executable}" "$@"\n'
            f'exec "{sys.executable}" -S -P "{__file__}" request "{address}"\n'
        )
        script.chmod(0o755)
        command = [sys.executable, "-P", __file__, "serve", address]
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | env) as server:
            try:
                assert server.stdout.readline() == b"ready\n"
                yield str(script)
            finally:
                server.kill()


def serve(address):
    import gc
    from importlib import import_module

    # An optimizer imports the compiler when it is made, which takes as long as PyTorch itself.
    import_module("torch._dynamo")
    for name in ("worker", "trial", "fresh", "engines.dcp", "engines.files", "engines.store"):
        import_module(f"checkpace._bench.training.{name}")
    gc.freeze()
    signal.signal(signal.SIGCHLD, reap_children)
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        print("ready", flush=True)
        while True:
            with listener.accept()[0] as connection:
                if os.fork() == 0:
                    try:
                        run_and_report(connection)
                    finally:
                        os._exit(1)


def reap_children(number, frame):
    """Wait for those that have ended, so that their CPU time counts as the tests'."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def run_and_report(connection):
    """Fork a worker for a request, and answer with its exit status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    env, folder = json.loads(connection.makefile().readline())
    worker = os.fork()
    if worker == 0:
        connection.close()
        become_worker(streams, env, folder)
    for stream in streams:
        os.close(stream)
    status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    connection.sendall(b"%d\n" % status)


def become_worker(streams, env, folder):
    import tempfile

    import numpy as np
    import torch

    from checkpace._bench.training import worker

    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(folder)
    tempfile.tempdir = None
    # A new process would draw other numbers than the last, and a restore has to undo that.
    torch.seed()
    np.random.seed()  # noqa: NPY002
    worker.main()


def request(address):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"."], [0, 1, 2])
        connection.sendall(json.dumps([dict(os.environ), os.path.realpath(".")]).encode() + b"\n")
        status = int(connection.makefile().readline())
    if status < 0:
        os.kill(os.getpid(), -status)
    sys.exit(status)


def run_checkpace():
    import runpy

    sys.executable = os.environ[STAND_IN]
    runpy.run_module("checkpace", run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(sys.argv[2])
    elif sys.argv[1] == "request":
        request(sys.argv[2])
    else:
        run_checkpace()
