"""Run a test module's function in a real process of its own, or on several under torchrun."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

from tests.support import jobs

ROOT = Path(__file__).parents[2]


def call(function, *arguments, ranks=None, under=(), check=True):
    """The function gets the arguments as paths, and passes by returning."""
    module = Path(function.__code__.co_filename).relative_to(ROOT).with_suffix("")
    command = ["-m", __name__, ".".join(module.parts), function.__name__, *map(str, arguments)]
    done = subprocess.run(
        [*map(str, under), *jobs.python(ranks), *command],
        cwd=ROOT,
        env=os.environ | jobs.ENV,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert not (check and done.returncode), done.stderr.partition("ChildFailedError")[0][-5000:]
    return done


if __name__ == "__main__":
    import torch.distributed as dist

    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    arguments = [each if "://" in each else Path(each) for each in sys.argv[3:]]
    getattr(importlib.import_module(sys.argv[1]), sys.argv[2])(*arguments)
    if dist.is_initialized():
        dist.barrier()
        # With FSDP on gloo, the interpreter sometimes aborts while it tears down the threads.
        sys.stdout.flush()
        os._exit(0)
