"""Drill a PyTorch script without importing PyTorch in each of its launches.

The drill runs in a process that has imported it already, and each launch is a fork of that. A
launch is still the drill's own child, with its own session, environment and output, so it is
watched, signalled and killed as any other.
"""

import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import traceback
from functools import partial
from unittest import mock

import numpy as np
import torch

from checkpace._core.documents.drill import Receipt
from tests.support import drills, processes


def drill_forked(folder, name, words, **options):
    """Do as `drills.drill_script` does, with the scratch folder in `folder`."""
    request, receipt = folder / "request.json", folder / "receipt.json"
    request.write_text(json.dumps([name, words, options | {"scratch": str(folder)}]))
    processes.call(_drill, request, receipt)
    return Receipt.model_validate_json(receipt.read_text())


def _drill(request, receipt):
    name, words, options = json.loads(request.read_text())
    with mock.patch("subprocess.Popen", _ForkingPopen):
        drills.drill_script(name, words, **options).save(receipt)


class _ForkingPopen(subprocess.Popen):
    """Runs a Python script in the forked child itself, where Popen would start an interpreter."""

    def __init__(self, command, **options):
        if command[0] == sys.executable:
            options["preexec_fn"] = partial(_run_script, command[1:], options["env"])
        super().__init__(command, **options)


def _run_script(argv, env):
    """Become the script, as nearly as a fork can. It never returns, so nothing is executed."""
    # Popen returns in the parent once the child has closed the pipe for errors.
    os.closerange(3, 1024)
    gc.enable()
    os.environ.clear()
    os.environ.update(env)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    # Otherwise a generator that is not restored would come back by chance.
    torch.seed()
    np.random.seed()  # noqa: NPY002
    sys.argv = argv
    status = 1
    try:
        runpy.run_path(argv[0], run_name="__main__")
        status = 0
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
