"""Coverage-guided fuzzing of the parsers: each input must be read, or refused with a message.

    python -m tests.fuzz.campaign logs.sacct -max_total_time=60

A target is a function in `targets/` that is marked with `@target`. libFuzzer ends the campaign at
the first input that raises anything else, or passes a cap, and keeps that input in a file.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parents[2]
CAPS = ["-timeout=30", "-rss_limit_mb=2048", "-max_len=65536"]


def target(seeds, name="input", refusals=()):
    """`seeds()` gives valid inputs as bytes. The function gets each variation as a file."""

    def mark(read):
        read.fuzzed = seeds, name, refusals
        return read

    return mark


def names():
    return [
        f"{path.stem}.{name}"
        for path in sorted((ROOT / "tests/fuzz/targets").glob("*.py"))
        for name, each in vars(import_module(f"tests.fuzz.targets.{path.stem}")).items()
        if callable(each) and "fuzzed" in getattr(each, "__dict__", ())
    ]


def launch(name, *flags):
    return subprocess.run(
        [sys.executable, "-m", "tests.fuzz.campaign", name, *flags],
        cwd=ROOT,
        env=os.environ | {"PYTHONHASHSEED": "0"},
        capture_output=True,
        text=True,
        errors="replace",
    )


def main(name, *flags):
    import atheris

    module, _, function = name.rpartition(".")
    # libFuzzer leaves the process without Python's clean-up, so the caller may name the folder.
    folder = Path(os.environ.get("FUZZ_FOLDER") or tempfile.mkdtemp(prefix="fuzz-"))
    (corpus := folder / "corpus").mkdir(exist_ok=True)
    with atheris.instrument_imports(include=["checkpace"], enable_loader_override=False):
        from checkpace import InputError

        read = getattr(import_module(f"tests.fuzz.targets.{module}"), function)
        seeds, file, refusals = read.fuzzed
        path = folder / file
        # This also makes the lazy imports, and shows that the seeds get past the first check.
        for number, seed in enumerate(seeds()):
            (corpus / f"seed{number}").write_bytes(seed)
            path.write_bytes(seed)
            read(path)

    def attempt(data):
        path.write_bytes(data)
        with suppress(InputError, *refusals):
            read(path)

    atheris.Setup([name, str(corpus), f"-artifact_prefix={folder}/", *CAPS, *flags], attempt)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
