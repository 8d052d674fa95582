"""Build a workload, which is a state and a function that trains it for one step."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional

from checkpace._bench.training import own
from checkpace._bench.training.models import Decoder
from checkpace._bench.training.shapes import SHAPES, ModelShape
from checkpace._core.errors import InputError
from checkpace._store.state.tensors import local

State = dict[str, Any]
Step = Callable[[], object]


def device() -> torch.device:
    """Return this rank's GPU, or the CPU if there is none."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def build(name: str) -> tuple[State, Step]:
    """Build a fixed workload or the user's own, by the name that --workload was given."""
    if name in SHAPES:
        return _build_fixed(SHAPES[name])
    made = own.resolve(name, "--workload")()
    match made:
        case (dict() as state, step) if callable(step):
            return state, step
    raise InputError(
        f"--workload {name} returned {made!r:.60}. Return (state, step): a dict like the one that "
        "a Store saves, and a function that trains for one step."
    )


def _build_fixed(shape: ModelShape) -> tuple[State, Step]:
    """Train on random tokens with AdamW. For Llama it updates float32 copies of the weights."""
    model = _seeded_model(shape)
    state: State = {"model": model}
    weights = masters = list(model.parameters())
    if shape.is_llama:
        state["master"] = nn.ParameterList(weight.detach().float() for weight in weights)
        masters = list(state["master"])
    optimizer = torch.optim.AdamW(masters, lr=1e-4, fused=True)
    state["optimizer"] = optimizer
    table = (model.positions or model.tokens).weight

    def step() -> None:
        tokens = torch.randint(shape.vocabulary, (shape.tokens + 1,), device=device())
        loss: Any = functional.cross_entropy(model(tokens[:-1]).float(), tokens[1:])
        loss.backward()
        with torch.no_grad():
            # Rows that no token chose would keep moments of zero, which storage can compress.
            assert table.grad is not None
            table.grad.add_(table, alpha=1e-3)
            for weight, master in zip(weights, masters, strict=True):
                if master is not weight and weight.grad is not None:
                    master.grad, weight.grad = weight.grad.float(), None
            optimizer.step()
            optimizer.zero_grad()
            if shape.is_llama:
                for weight, master in zip(weights, masters, strict=True):
                    local(weight).copy_(local(master))

    return state, step


def _seeded_model(shape: ModelShape) -> Decoder:
    """Make the model. It is sharded before it has memory, so that no rank holds the whole."""
    with torch.device("meta"):
        model = Decoder(shape).to(torch.bfloat16 if shape.is_llama else torch.float32)
    if dist.is_initialized():
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(device().type, (dist.get_world_size(),))
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh)
    model.to_empty(device=device())
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            mean = 1 if name.endswith("norm.weight") else 0
            local(parameter).uniform_(mean - 0.03, mean + 0.03)
    return model
