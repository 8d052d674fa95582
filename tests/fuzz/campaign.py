"""Fuzz the parsers: each input must be read, or refused with a message.

    python -m tests.fuzz.campaign FOLDER logs.jobs reports.page -max_total_time=60

A target is a function in `targets/` that is marked with `@target`. The flags are libFuzzer's.
FOLDER keeps each target's corpus and log, and each input that failed with its traceback.
"""

import os
import pkgutil
import resource
import subprocess
import sys
import traceback
import zlib
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from checkpace._core.errors import InputError
from tests.fuzz import mutations

ROOT = Path(__file__).parents[2]
# Each input's time, the whole process's memory with its libraries, and each input's length.
CAPS = {"timeout": 30, "rss_limit_mb": 2048, "max_len": 65536}
UNGUIDED = "--unguided"
"""Follow no coverage, which takes longer to set up than a short campaign takes to run."""


class Tally(NamedTuple):
    read: int
    refused: int
    failed: int
    faults: list[str]
    """One account of each distinct failure."""

    @property
    def tried(self):
        return self.read + self.refused + self.failed


def target(seeds, name="input"):
    """`seeds()` gives valid inputs as bytes. The function gets each variation as a file.

    It refuses one by raising `InputError`, or by returning False.
    """

    def mark(read):
        read.fuzzed = seeds, name
        return read

    return mark


def any_reads(*readers):
    """Whether any of them reads its input. Each is called, whatever the others do."""
    refusals = 0
    for read in readers:
        try:
            read()
        except InputError:
            refusals += 1
    return refusals < len(readers)


def names(group):
    found = vars(import_module(f"tests.fuzz.targets.{group}")).items()
    return [
        f"{group}.{name}" for name, member in found if "fuzzed" in getattr(member, "__dict__", ())
    ]


def groups():
    return [module.name for module in pkgutil.iter_modules([str(ROOT / "tests/fuzz/targets")])]


def launch(folder, chosen, *flags):
    """Run the targets in turn, away from this process, and give each one's tally."""
    subprocess.run(
        [sys.executable, "-m", "tests.fuzz.campaign", folder, *chosen, *flags],
        cwd=ROOT,
        env=os.environ | {"PYTHONHASHSEED": "0"},
        capture_output=True,
    )
    return {name: _tally(Path(folder, name)) for name in chosen}


def _tally(folder):
    marks = (folder / "outcomes").read_text()
    faults = [f"{path}\n{path.read_text()}" for path in sorted(folder.glob("fault-*.txt"))]
    # An input that ended the process has no outcome.
    if cut_short := not (folder / "done").exists():
        faults.append((folder / "log").read_text(errors="replace")[-4000:])
    return Tally(marks.count("r"), marks.count("x"), marks.count("f") + cut_short, faults)


def _function(name):
    module, _, function = name.rpartition(".")
    package = "" if "." in module else "tests.fuzz.targets."
    return getattr(import_module(package + module), function)


def _keep(folder, data, error):
    """The first input that fails at each place."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = [(frame.filename, frame.lineno) for frame in frames if "checkpace" in frame.filename]
    kept = folder / f"fault-{zlib.crc32(repr((type(error), ours[-2:])).encode()):08x}"
    if not kept.exists():
        kept.write_bytes(data)
        account = "".join(traceback.format_exception(error))
        kept.with_suffix(".txt").write_text(account, errors="backslashreplace")


def _fuzz(read, folder, flags, outcomes):
    import atheris

    seeds, file = read.fuzzed
    path, corpus = folder / file, folder / "corpus"
    corpus.mkdir(exist_ok=True)
    # This also makes the lazy imports, and shows that the seeds get past the first check.
    for number, seed in enumerate(seeds()):
        (corpus / f"seed{number}").write_bytes(seed)
        path.write_bytes(seed)
        read(path)
    options = CAPS | dict(flag[1:].split("=", 1) for flag in flags)
    known = set(map(Path.read_bytes, corpus.glob("seed*")))

    @atheris.instrument_func
    def attempt(data):
        if data in known:
            return
        path.write_bytes(data)
        try:
            outcome = b"x" if read(path) is False else b"r"
        except InputError:
            outcome = b"x"
        except Exception as error:
            outcome = b"f"
            _keep(folder, data, error)
        # libFuzzer looks only once a second, and would blame a later input or none.
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        if peak_mb > int(options["rss_limit_mb"]):
            print(f"out-of-memory: {peak_mb} MB", file=sys.stderr, flush=True)
            raise MemoryError
        outcomes.write(outcome)

    # Few changes at once, as one that is refused hides the rest.
    steady = {"keep_seed": 1, "len_control": 0, "cross_over": 0, "mutate_depth": 2}
    options = steady | {"artifact_prefix": f"{folder}/"} | options
    words = ["fuzz", str(corpus), *(f"-{key}={value}" for key, value in options.items())]
    atheris.Setup(words, attempt, custom_mutator=mutations.mutated)
    atheris.Fuzz()


def main(folder, *words):
    import atheris

    chosen = [word for word in words if not word.startswith("-")]
    flags = [word for word in words if word.startswith("-") and word != UNGUIDED]
    guide = atheris.instrument_imports(include=["checkpace"], enable_loader_override=False)
    with nullcontext() if UNGUIDED in words else guide:
        for name, read in {name: _function(name) for name in chosen}.items():
            (place := Path(folder, name).resolve()).mkdir(parents=True, exist_ok=True)
            (place / "done").unlink(missing_ok=True)
            # libFuzzer runs once in a process, and ends it. A fork spares each one the imports.
            if (child := os.fork()) == 0:
                with (place / "log").open("w") as log, (place / "outcomes").open("wb", 0) as marks:
                    os.dup2(log.fileno(), sys.stderr.fileno())
                    _fuzz(read, place, flags, marks)
            if os.waitpid(child, 0)[1] == 0:
                (place / "done").touch()
            tally = _tally(place)
            print(f"{name}: {tally.tried} tried, {tally.refused} refused, {tally.failed} failed")
            sys.stdout.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
