"""A small training run, exact comparison of states, and ways to damage a checkpoint."""

import copy
import json

import numpy as np
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from xxhash import xxh3_64_hexdigest


class Net(nn.Module):
    """A model with dropout, batch norm, tied weights, and sizes that do not divide among ranks."""

    def __init__(self, width=13):
        super().__init__()
        self.embed = nn.Embedding(31, width)
        self.body = nn.Sequential(
            nn.Linear(width, 1), nn.Linear(1, width), nn.BatchNorm1d(width), nn.Dropout(0.3)
        )
        self.head = nn.Linear(width, 31, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        embedded = self.embed(tokens)
        return self.head(embedded + self.body(embedded))


def new_state(seed=0, wrap=lambda model: model, optimizer=torch.optim.AdamW, width=13):
    torch.manual_seed(seed)
    model = wrap(Net(width))
    optimizer = optimizer(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5], gamma=0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(state, steps):
    for _ in range(steps):
        tokens = torch.randint(31, (8,))
        nn.functional.cross_entropy(state["model"](tokens), tokens.roll(1)).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
    return state


def frozen(value):
    """Return a copy that compares with ==, bit for bit and type for type."""
    if hasattr(value, "state_dict"):
        state = value.state_dict()
        if isinstance(value, nn.Module):
            state = {key.removeprefix("module."): item for key, item in state.items()}
        return frozen(dict(state))
    if isinstance(value, DTensor):
        value = value.full_tensor()
    if isinstance(value, torch.Tensor):
        flat = value.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
        data = bytes(flat.view(torch.uint8).tolist()) if len(flat) < 2 else _bytes(flat)
        return (str(value.dtype), tuple(value.shape), data)
    if isinstance(value, np.ndarray | np.generic):
        return (type(value), value.dtype.str, value.shape, value.tobytes())
    if isinstance(value, dict):
        return (type(value), {key: frozen(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return (type(value), [frozen(item) for item in value])
    return (type(value), repr(value) if isinstance(value, float | complex) else copy.copy(value))


def _bytes(flat):
    return flat.view(torch.uint8).clone().numpy().tobytes()


def stamped(step, size=1000):
    """Return a state in which any mixture of two steps would show."""
    return {"a": torch.full((size,), float(step)), "b": torch.full((3, 5), step), "step": step}


def flip(path, at=-1):
    """Flip one bit of a file."""
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def folder_of(location, step):
    (folder,) = location.glob(f"step-{step:09d}-*")
    return folder


def shard_of(location, step):
    return folder_of(location, step) / "rank-00000-000.safetensors"


def forge(folder, change, version=1):
    """Change a manifest, and give it the checksum that docs/format.md specifies."""
    body = json.loads((folder / "manifest.json").read_text())["checkpoint"]
    change(body)
    text = json.dumps(body)
    checksum = xxh3_64_hexdigest(text.encode(), seed=version)
    head = f'"kind": "checkpoint", "version": {version}, "xxh3": "{checksum}"'
    (folder / "manifest.json").write_text(f'{{{head}, "checkpoint": {text}}}')
