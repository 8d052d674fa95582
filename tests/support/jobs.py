"""Launch the examples as real jobs, and read what their ledgers say."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"
MEETING = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
ENV = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}


def python(ranks=None):
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *MEETING]
    return [sys.executable, *(launcher if ranks else ())]


def records(ledger, kind=None):
    """As docs/ledger.md describes them, with no help from checkpace."""
    files = sorted(Path(ledger).glob("*.jsonl"))
    found = [json.loads(line) for each in files for line in each.read_bytes().split(b"\n")[:-1]]
    return [each for each in found if kind in (None, each["type"])]


def descendants(process):
    found = []
    for children in Path(f"/proc/{process}/task").glob("*/children"):
        with suppress(OSError):
            for child in map(int, children.read_text().split()):
                found += [child, *descendants(child)]
    return found


class Job:
    def __init__(self, command, log, env):
        self._log = log
        self.process = subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, env=os.environ | ENV | env
        )

    @property
    def output(self):
        return os.pread(self._log.fileno(), 2**24, 0).decode()

    def until(self, condition, pause=0.005):
        deadline = time.monotonic() + 240
        while not condition():
            assert self.process.poll() is None or condition(), self.output[-5000:]
            assert time.monotonic() < deadline, self.output[-5000:]
            time.sleep(pause)

    def signal_all(self, number):
        """As Slurm does, and as a machine that dies does."""
        for each in [self.process.pid, *descendants(self.process.pid)]:
            with suppress(ProcessLookupError):
                os.kill(each, number)

    def end(self, status=0):
        assert self.process.wait(240) == status, self.output[-5000:]
        return self.output


@contextmanager
def example(name, *flags, ranks=None, under=(), **env):
    with tempfile.TemporaryFile() as log:
        job = Job([*under, *python(ranks), EXAMPLES / name, *flags], log, env)
        try:
            yield job
        finally:
            if job.process.poll() is None:
                job.signal_all(signal.SIGKILL)
                job.process.wait()


def weights(name, *flags, **options):
    """The digest that an example prints when it has run to its end."""
    with example(name, *flags, **options) as job:
        (line,) = (each for each in job.end().splitlines() if each.startswith("weights "))
    return line
