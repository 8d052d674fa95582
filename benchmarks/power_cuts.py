"""Cut the power under every kind of writer, and look for a torn or a lost checkpoint.

    python -m benchmarks.power_cuts [--cuts 1000] [--control-cuts 40]        (as root)

The disk is an ext4 image on a loop device. A cut shuts that file system down without flushing its
journal, so whatever was not synced is gone. What had reached the device survives: a drive's own
volatile cache is not modelled. The control turns fsync off, and must lose checkpoints.
"""

import argparse
import fcntl
import json
import multiprocessing
import os
import random
import shutil
import struct
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

from benchmarks.harness import Results

CUTS, CONTROL_CUTS = 1000, 40
FAULTS = ("lost", "torn", "damaged", "failed to resume")
# In 4-byte values: a file of one write, and one of several writes to reserved space.
SIZES = (100_000, 5_000_000)
EXT4_IOC_SHUTDOWN, NO_LOG_FLUSH = 0x8004587D, 2
PATIENCE_S = 120


def obstacle():
    """Say why this machine cannot run the cuts, or return None if it can."""
    if os.geteuid() or not Path("/dev/loop-control").exists():
        return "a loop device needs root and /dev/loop-control"
    if not shutil.which("mkfs.ext4"):
        return "mkfs.ext4 is not installed"
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        return "this machine allows no mount namespace"
    return None


class Disk:
    def __init__(self, scratch):
        self.image, self.path = scratch / "image", scratch / "disk"
        self.path.mkdir()
        with self.image.open("wb") as file:
            file.truncate(2**30)
        subprocess.run(["mkfs.ext4", "-q", self.image], check=True)

    def __enter__(self):
        subprocess.run(["mount", "-o", "loop", self.image, self.path], check=True)
        return self

    def __exit__(self, *_):
        subprocess.run(["umount", self.path], check=True)

    def cut_power(self):
        root = os.open(self.path, os.O_RDONLY)
        try:
            if os.fstat(root).st_dev == self.image.stat().st_dev:
                raise RuntimeError("The image is not mounted, and this is the machine's own disk.")
            fcntl.ioctl(root, EXT4_IOC_SHUTDOWN, struct.pack("I", NO_LOG_FLUSH))
        finally:
            os.close(root)


class Report:
    """What a writer tells the process that will cut its power."""

    def __init__(self, pipe):
        self.pipe, self.damaged = pipe, 0

    def restored(self, step, whole):
        self.pipe.send({"step": step, "whole": whole, "damaged": self.damaged})

    def acknowledged(self, step):
        self.pipe.send({"step": step})


def write_until_killed(writer, folder, size, pipe, *, fsync):
    from benchmarks.writers import WRITERS, statuses

    quiet = os.open(os.devnull, os.O_WRONLY)
    os.dup2(quiet, 1)
    os.dup2(quiet, 2)
    if not fsync:
        os.fsync = os.fdatasync = lambda descriptor: None
    report = Report(pipe)
    try:
        report.damaged = statuses(writer, folder, verify=True).count("damaged")
        WRITERS[writer](folder, size, 50_000, report)
    except Exception:
        pipe.send({"error": traceback.format_exc()})


def receive(pipe):
    if not pipe.poll(PATIENCE_S):
        raise TimeoutError("The writer has hung.")
    return pipe.recv()


def launch_and_cut(disk, writer, size, dice, *, fsync):
    """Return what the writer restored, and then the steps that it acknowledged."""
    processes = multiprocessing.get_context("fork")
    pipe, writers_end = processes.Pipe(duplex=False)
    arguments = (writer, disk.path / "run", size, writers_end)
    process = processes.Process(target=write_until_killed, args=arguments, kwargs={"fsync": fsync})
    process.start()
    writers_end.close()
    try:
        restored, saves = receive(pipe), []
        if "error" in restored:
            return restored, []
        # Most cuts wait for a save, or on a slow machine there would be nothing to lose.
        began = time.monotonic()
        if not fsync or dice.random() < 0.8:
            saves.append(receive(pipe))
        # The cut may fall in any part of the next save, however long a save takes here.
        time.sleep(dice.uniform(0, max(0.2, time.monotonic() - began)))
        # Only what was said before the cut counts: a job trains on after a save that failed.
        while pipe.poll() and not (saves and "error" in saves[-1]):
            saves.append(pipe.recv())
        disk.cut_power()
    finally:
        process.kill()
        process.join()
        pipe.close()
    if saves and "error" in saves[-1]:
        return saves[-1], []
    return restored, [save["step"] for save in saves]


def faults_in(restored, acknowledged):
    if "error" in restored:
        return ["failed to resume"]
    found = {
        "lost": restored["step"] < acknowledged,
        "torn": not restored["whole"],
        "damaged": restored["damaged"],
    }
    return [fault for fault, seen in found.items() if seen]


def cut_repeatedly(writer, size, cuts, dice, *, fsync):
    """Count the faults in one run. A cut is counted once the next launch has judged it."""
    counts = Counter()
    while counts["cuts"] < cuts:
        # After a fault nothing more can be said of that run, so a new one begins on a new disk.
        with tempfile.TemporaryDirectory() as scratch:
            disk, acknowledged, faults = Disk(Path(scratch)), None, []
            while counts["cuts"] < cuts and not faults:
                with disk:
                    restored, saves = launch_and_cut(disk, writer, size, dice, fsync=fsync)
                faults = faults_in(restored, acknowledged or 0)
                if faults and acknowledged is None:
                    raise RuntimeError(f"{writer} failed before any cut: {restored}")
                if faults and fsync:
                    print(f"{writer} acknowledged {acknowledged}, then {restored}", file=sys.stderr)
                if acknowledged is not None:
                    counts.update(["cuts", *faults])
                counts["saves"] += len(saves)
                acknowledged = max([restored.get("step", 0), *saves])
    return counts


def cut_all(cuts, control_cuts):
    # Imported once, here, so that a launch is a fork and takes milliseconds.
    import torch._dynamo

    from benchmarks.writers import WRITERS

    torch.set_num_threads(1)
    dice, found = random.Random(0), {"fsync": {}, "control": {}}
    for writer in WRITERS:
        share = -(-cuts // (len(WRITERS) * len(SIZES)))
        found["fsync"][writer] = sum(
            (cut_repeatedly(writer, size, share, dice, fsync=True) for size in SIZES), Counter()
        )
        share = -(-control_cuts // len(WRITERS))
        found["control"][writer] = cut_repeatedly(writer, SIZES[0], share, dice, fsync=False)
    return found


def measure(cuts, control_cuts):
    """Return the counts of each writer, with fsync and in the control.

    They come from a mount namespace of their own, so no mount outlives them, however they end.
    """
    with tempfile.NamedTemporaryFile("r") as output:
        command = ["unshare", "--mount", sys.executable, "-m", "benchmarks.power_cuts"]
        command += [f"--cuts={cuts}", f"--control-cuts={control_cuts}", f"--counts={output.name}"]
        subprocess.run(command, check=True, cwd=Path(__file__).parents[1])
        found = json.load(output)
    return [
        {writer: Counter(counts) for writer, counts in found[kind].items()}
        for kind in ("fsync", "control")
    ]


def run(results, cuts=CUTS, control_cuts=CONTROL_CUTS):
    if reason := obstacle():
        results.skip("power cuts", reason)
        return
    synced, control = measure(cuts, control_cuts)
    for writer, counts in synced.items():
        name = f"{counts['cuts']:,} power cuts, {writer}"
        results.add(f"{name}: saves", counts["saves"], at_least=1)
        for fault in FAULTS:
            results.add(f"{name}: {fault}", counts[fault], at_most=0)
    for writer, counts in control.items():
        name = f"{counts['cuts']:,} power cuts with fsync off, {writer}"
        results.add(f"{name}: faults", sum(counts[fault] for fault in FAULTS), at_least=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--cuts", type=int, default=CUTS)
    parser.add_argument("--control-cuts", type=int, default=CONTROL_CUTS)
    parser.add_argument("--counts", type=Path, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.counts:
        flags.counts.write_text(json.dumps(cut_all(flags.cuts, flags.control_cuts)))
    else:
        run(results := Results(), flags.cuts, flags.control_cuts)
        sys.exit(bool(results.missed))


if __name__ == "__main__":
    main()
