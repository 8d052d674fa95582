"""The store's clocks beside its peers' and the machine's, interleaved in one run."""

import os
import statistics
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks import store_peers as peers
from tests.support import object_stores

ROUNDS = 7


def with_adamw(model):
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def gpt2():
    torch.manual_seed(0)
    return with_adamw(GPT2LMHeadModel(GPT2Config()))


def small_tensors():
    """2,500 parameters of 4 kB, each with AdamW's three tensors."""
    return with_adamw(nn.ParameterList(torch.randn(32, 32) for _ in range(2500)))


def in_rounds(engines, rounds):
    """Samples by engine and clock. The first round warms up, and the order rotates."""
    samples = defaultdict(lambda: defaultdict(list))
    names = list(engines)
    for number in range(rounds + 1):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            for clock, seconds in (engines[name].save() | engines[name].load()).items():
                samples[name][clock if number else f"first {clock}"].append(seconds)
    for name in names:
        cells = [
            f"{clock} {statistics.median(times):.3f} ({min(times):.3f} to {max(times):.3f})"
            for clock, times in samples[name].items()
            if not clock.startswith("first")
        ]
        print(f"    {name:<12} {'; '.join(cells)}")
    print(f"    checkpace's first save blocked for {samples['checkpace']['first blocked'][0]:.3f}")
    return samples


def ratio(results, name, above, below, **target):
    """The median of each round's ratio, which a slow minute on the disk does not move."""
    ratios = [one / other for one, other in zip(above, below, strict=True)]
    spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
    results.add(f"{name} {spread}", statistics.median(ratios), **target)


def on_disk(results, title, state, folder, *, targets):
    print(f"  {title}, {sum(each.nbytes for each in peers.flat(state).values()) / 1e6:,.0f} MB")
    kinds = {
        "checkpace": peers.Ours,
        "DCP async": peers.DcpAsync,
        "torch.save": peers.TorchSave,
        "safetensors": peers.Safetensors,
        "machine": peers.Machine,
    }
    engines = {name: kind(folder / f"{title} {name}", state) for name, kind in kinds.items()}
    samples = in_rounds(engines, ROUNDS)
    engines["checkpace"].store.close()
    ours, dcp, machine = (samples[name] for name in ("checkpace", "DCP async", "machine"))
    others = [samples[name] for name in ("DCP async", "torch.save", "safetensors")]
    in_place = min((each["load in place"] for each in others), key=statistics.median)
    anew = [each["load"] for each in others] + [samples["torch.save"]["load, not mapped"]]
    anew = min(anew, key=statistics.median)
    for name, above, below, target in [
        ("blocked, over a memory copy", ours["blocked"], machine["blocked"], {"at_most": 1.3}),
        ("blocked, DCP async over ours", dcp["blocked"], ours["blocked"], {"at_least": 1.2}),
        ("durable, over a raw write", ours["durable"], machine["durable"], {"at_most": 1.3}),
        ("durable, DCP async over ours", dcp["durable"], ours["durable"], {"at_least": 1.5}),
        ("load in place, over a cold read", ours["load in place"], machine["load in place"], {}),
        (
            "load in place, the best peer over ours",
            in_place,
            ours["load in place"],
            {"at_least": 1.3},
        ),
        ("load, new optimizer, the best peer over ours", anew, ours["load"], {"at_least": 1.3}),
    ]:
        ratio(results, name, above, below, **target if targets else {})


def on_s3(results, state, folder):
    if not object_stores.weed():
        return results.skip("S3", "SeaweedFS is not installed")
    print("  GPT-2, to SeaweedFS on loopback")
    folder.mkdir()
    with object_stores.seaweed(folder) as server, mock.patch.dict(os.environ, server.env):
        ours = peers.Ours(f"s3://{object_stores.BUCKET}/run", state)
        samples = in_rounds({"checkpace": ours, "raw": peers.RawS3(server.client(), state)}, 3)
        ours.store.close()
    for clock in ("durable", "load in place"):
        name = f"S3 {clock}, over a raw transfer"
        ratio(results, name, samples["checkpace"][clock], samples["raw"][clock])
    return None


def run(results):
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    with tempfile.TemporaryDirectory() as name:
        state = gpt2()
        on_disk(results, "GPT-2", state, Path(name), targets=True)
        on_disk(results, "10,000 tensors", small_tensors(), Path(name), targets=False)
        on_s3(results, state, Path(name) / "s3")
