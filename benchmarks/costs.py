"""Run checkpace bench and bench-serve, check the store's targets, and write the page of results."""

import compileall
import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

from benchmarks import page
from tests.support import criu, object_stores

DISK = "--storage /var/tmp"
FAST = "--engine checkpace --engine torch-save --engine safetensors"
COMMANDS = {
    "gpt2": f"bench --workload gpt2 --engine all {DISK}",
    "many-tensors": f"bench --workload examples/own_bench.py:many_tensors {FAST} {DISK}",
    "tiny": f"bench --workload tiny {FAST} {DISK}",
    "s3": "bench --workload gpt2 --engine checkpace --engine safetensors --runs 4 "
    f"--storage s3://{object_stores.BUCKET}/bench",
    "serve": "bench-serve --ready http://127.0.0.1:8000/health --request examples/request.json "
    f"--request-url /generate {DISK} --phase 'imports=libraries imported' "
    "--phase 'weights=weights loaded' "
    "--disclose 'model=GPT-2, with 124,439,808 parameters, seeded at random, in float32' "
    "--disclose 'engine=Transformers {transformers} on PyTorch {torch}, with greedy decoding' "
    "-- python examples/gpt2_server.py",
}


def measure(name):
    """Run one of the commands, and store its document in benchmarks/results."""
    text = COMMANDS[name].format(transformers=version("transformers"), torch=version("torch"))
    command, *flags = shlex.split(text)
    output = ["-o", page.RESULTS / f"{name}.json"]
    # The page shows the commands, so they name python and criu without this machine's paths.
    path = [Path(sys.executable).parent, Path(criu.program() or ".").parent, os.environ["PATH"]]
    env = os.environ | {"PATH": os.pathsep.join(map(str, path))}
    with ExitStack() as stack:
        if name == "s3":
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            env |= stack.enter_context(object_stores.seaweed(Path(folder))).env
        subprocess.run(
            [sys.executable, "-m", "checkpace", command, *output, *flags],
            cwd=page.ROOT,
            env=env,
            check=True,
            stdout=subprocess.DEVNULL,
        )


def run(results, names=tuple(COMMANDS)):
    """Measure the named cases again, and take the others from their stored documents."""
    # An installed package is compiled, as the other engines are. An editable one may not be.
    compileall.compile_dir(page.ROOT / "src", quiet=1)
    is_missing = {"s3": not object_stores.weed(), "serve": not criu.program()}
    for name in names:
        if is_missing.get(name):
            results.skip(name, "its server or tool is not installed (see .ci/run)")
        else:
            measure(name)
    page.PAGE.write_text(page.text(), encoding="utf-8")
    for name, comparison, bound in page.targets(page.load_bench("gpt2")):
        results.add(name, comparison.ratio, **bound)


if __name__ == "__main__":
    from benchmarks.harness import Results

    run(Results(), sys.argv[1:])
