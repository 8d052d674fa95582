"""Judge a drill from the traces of real launches that were recorded earlier.

A test that asks for the fixture `recorded_or_live` runs twice. The recorded variant launches
nothing, so it is quick and has the same result on any machine. The live variant is marked `long`.

After a change to what a drill launches or watches, record the traces again on an idle machine:

    python -m tests.drill.recordings [-k EXPRESSION]

That runs the live variants, and stores the traces of each one that passes.
"""

import json
import lzma
import re
import shlex
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import msgspec
import pytest

from checkpace._drill import drill
from checkpace._drill.reference import Reference
from checkpace._drill.trial import DrillTrial

FILE = Path(__file__).with_name("recordings.json.xz")
ROOT = Path(__file__).parents[2]
OPTIONS = ("kills", "seed", "steps", "progress", "saved", "damage", "notice", "timeout_s")
"""With the command, these name a recording. Other options change only how it is judged."""
ABSOLUTE_PATH = re.compile(r"(?<![\w/.:}])/(?:[\w.+-]+/)+")


class Recording(msgspec.Struct):
    reference: Reference
    trials: list[DrillTrial]


@cache
def load():
    """Return every recording as plain data, by its name."""
    # A loss may be NaN, which the json module keeps and msgspec would not.
    return json.loads(lzma.decompress(FILE.read_bytes())) if FILE.exists() else {}


@contextmanager
def replaying():
    """Make `checkpace.drill` take its reference and its trials from the recordings."""

    def find(launcher):
        name = _name(launcher.inputs)
        assert name in load(), f"Record this drill with python -m {__name__}: {name}"
        return msgspec.convert(load()[name], Recording, str_keys=True)

    with (
        mock.patch.object(drill, "run_references", lambda launcher: find(launcher).reference),
        mock.patch.object(drill, "run_trials", lambda launcher, *_: find(launcher).trials),
    ):
        yield


def _name(inputs):
    command = shlex.join(["python" if word == sys.executable else word for word in inputs.command])
    options = (f"{option}={getattr(inputs, option)}" for option in OPTIONS)
    return " ".join([command.replace(f"{ROOT}/", ""), *options])


def _portable(value):
    """Take this machine's folders and name out of plain data, and needless digits off its times."""
    if isinstance(value, dict):
        return {key: "host" if key == "host" else _portable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_portable(item) for item in value]
    if isinstance(value, str):
        return ABSOLUTE_PATH.sub("", value)
    if isinstance(value, float) and value > 100:
        return round(value, 5)
    return value


class _Recorder:
    """A pytest plugin that stores the traces behind each receipt of a test that passes."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        with mock.patch.object(drill, "write_receipt", wraps=drill.write_receipt) as write_receipt:
            yield
        for call in write_receipt.call_args_list:
            inputs, reference, _, trials, *_ = call.args
            recording = msgspec.to_builtins(Recording(reference, trials), str_keys=True)
            load()[_name(inputs)] = _portable(recording)
        FILE.write_bytes(lzma.compress(json.dumps(dict(sorted(load().items()))).encode()))

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if "recorded_or_live" in item.fixturenames]


if __name__ == "__main__":
    arguments = [str(FILE.parent), "-m", "long", *sys.argv[1:]]
    sys.exit(pytest.main(arguments, plugins=[_Recorder()]))
