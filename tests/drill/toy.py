"""A training script with no framework and no checkpace, in which faults can be planted.

It fits a line by SGD with momentum, a decaying rate, noisy gradients and a cycling data set.
"""

import argparse
import hashlib
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("faults", nargs="*")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--every", type=int, default=7)
parser.add_argument("--show", type=int, default=1)
parser.add_argument("--first", type=int, default=1)
parser.add_argument("--noise", type=float, default=0)
parser.add_argument("--write", type=float, default=0.02, help="Seconds for each file")
parser.add_argument("--pace", type=float, default=0.005)
parser.add_argument("--start", type=float, default=0)
parser.add_argument("--line", default="step {step} loss {loss:.8f}")
parser.add_argument("--saved", default="saved {step}")
parser.add_argument("--log", type=Path)
flags = parser.parse_intermixed_args()
faults, folder = set(flags.faults), flags.folder
out = flags.log.open("w", buffering=1) if flags.log else sys.stdout

rng = random.Random(0)
DATA = [rng.uniform(0.5, 1.5) for _ in range(11)]
state = {"step": 0, "model": 0.0, "optimizer": 0.0, "scheduler": 0.02, "data": 0}
notices = []
if "deaf" not in faults:
    signal.signal(signal.SIGTERM, lambda *_: notices.append(1))


def write(path, value):
    """Write a checksum and the value, slowly enough for a kill to land halfway."""
    body = json.dumps(value)
    text = hashlib.sha256(body.encode()).hexdigest() + body
    with path.open("w") as file:
        file.write(text[:70])
        file.flush()
        time.sleep(flags.write)
        file.write(text[70:])


def read(path):
    text = path.read_text()
    if "trusting" not in faults and hashlib.sha256(text[64:].encode()).hexdigest() != text[:64]:
        raise ValueError(f"{path} is damaged")
    return json.loads(text[64:])


def save():
    whole = {**state, "rng": rng.getstate(), "padding": "0" * 50_000}
    if "grows" in faults:
        whole["history"] = [0.5] * (50 * state["step"])
    if "in_place" in faults:
        write(folder / "last", whole)
    else:
        final = folder / f"{state['step']:06d}"
        draft = final if "half_written" in faults else folder / "draft"
        draft.mkdir(exist_ok=True)
        write(draft / "notes", "")
        write(draft / "state", whole)
        if final != draft and final.exists():
            final.rename(folder / f"replaced-{time.time_ns()}")
        draft.rename(final)
    print(flags.saved.format(step=state["step"], index=state["step"] - 1), file=out)


def newest():
    """Read the checkpoint to resume from, if there is one."""
    if "in_place" in faults:
        return read(folder / "last") if (folder / "last").exists() else None
    found = sorted(folder.glob("[0-9]*"), reverse=True)
    if "older" in faults:
        found = found[1:]
    for checkpoint in found:
        try:
            return read(checkpoint / "state")
        except ValueError:
            if faults & {"half_written", "no_fallback"}:
                raise
    return None


if "from_zero" not in faults and (saved := newest()):
    version, numbers, spare = saved.pop("rng")
    if "rng" not in faults:
        rng.setstate((version, tuple(number % 2**32 for number in numbers), spare))
    state |= {name: value for name, value in saved.items() if name not in faults}
    if "skips" in faults:
        state["step"] += 1
    if "repeats" in faults:
        state["step"] -= 1
    if "quits" in faults:
        flags.steps = state["step"] + 3
    if "banner" in faults:
        print(f"Resumed from step {state['step']}, loss 1.5")
    if "hangs" in faults:
        time.sleep(600)

time.sleep(flags.start)
started_from = state["step"]
while state["step"] < flags.steps:
    time.sleep(flags.pace)
    x = DATA[state["data"] % len(DATA)]
    error = (state["model"] - 3) * x + rng.gauss(0, 0.05)
    state["optimizer"] = 0.6 * state["optimizer"] + error * x
    state["model"] -= state["scheduler"] * state["optimizer"]
    state["scheduler"] *= 0.97
    state["data"] += 1
    state["step"] += 1
    if "saves_first" in faults and state["step"] % flags.every == 0:
        save()
    if "history" in faults:
        (folder / "history").write_text("0" * (200_000 - state["step"]))
    step = state["step"] - 1 + flags.first
    is_first = state["step"] == started_from + 1
    if step % flags.show == 0 or (is_first and "shows_first" in faults):
        loss = error**2 + random.SystemRandom().gauss(0, flags.noise)
        print(flags.line.format(step=step, loss=loss), file=out)
    if notices and "only_a_note" in faults:
        (folder / "note").write_text("preempted")
        sys.exit(9)
    if notices and "ignores" not in faults:
        if "slow_notice" in faults:
            flags.write *= 30
        save()
        os._exit(75)
    if "saves_first" not in faults and state["step"] % flags.every == 0:
        save()
