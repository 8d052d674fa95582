"""Run checkpace bench and bench-serve, check the store's targets, and write the page of results."""

import compileall
import os
import shlex
import subprocess
import sys
import tempfile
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
    from importlib.metadata import version

    text = COMMANDS[name].format(transformers=version("transformers"), torch=version("torch"))
    command, *flags = shlex.split(text)
    words = [
        sys.executable,
        "-m",
        "checkpace",
        command,
        "-o",
        page.RESULTS / f"{name}.json",
        *flags,
    ]
    path = [Path(sys.executable).parent, Path(criu.program() or ".").parent, os.environ["PATH"]]
    env = os.environ | {"PATH": os.pathsep.join(map(str, path))}

    def go(env):
        subprocess.run(words, cwd=page.ROOT, env=env, check=True, stdout=subprocess.DEVNULL)

    if name != "s3":
        return go(env)
    with object_stores.seaweed(Path(tempfile.mkdtemp())) as server:
        return go(env | server.env)


def run(results, names=tuple(COMMANDS)):
    # An installed package is compiled, as the other engines are. An editable one may not be.
    compileall.compile_dir(page.ROOT / "src", quiet=1)
    absent = {"s3": not object_stores.weed(), "serve": not criu.program()}
    for name in names:
        if absent.get(name):
            results.skip(name, "its server or tool is not installed (see .ci/run)")
        else:
            measure(name)
    page.PAGE.write_text(page.text(), encoding="utf-8")
    for name, found, bound in page.targets(page.bench("gpt2")):
        results.add(name, found.ratio, **bound)


if __name__ == "__main__":
    from benchmarks.harness import Results

    run(Results(), sys.argv[1:])
