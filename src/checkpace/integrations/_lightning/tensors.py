"""Keep tensors that may be as large as the model, such as gradients that wait for a step.

They are too large to send to rank 0. So each rank writes a file beside Lightning's, unless it
holds the same as rank 0, as it usually does under DDP.
"""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.distributed.tensor import DTensor

from checkpace._core.digests import digest
from checkpace._core.errors import RestoreError
from checkpace._distributed.ranks import Ranks

Tensors = dict[str, Tensor]
_LARGE_BYTES = 2**20


def is_large(found: Tensors) -> bool:
    return sum(local(tensor).nbytes for tensor in found.values()) > _LARGE_BYTES


def local(tensor: Tensor) -> Tensor:
    """Give the part of a tensor that this rank holds."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def weights_of(module: LightningModule) -> Tensors:
    """Give this rank's part of every parameter and buffer, without a copy."""
    named = [*module.named_parameters(), *module.named_buffers()]
    return {name: local(t) for name, t in named if not torch.nn.parameter.is_lazy(t)}


def fingerprint(module: LightningModule) -> Tensor:
    """Sum each weight where it lies, which shows a swap at far less cost than a hash."""
    weights = [t for t in weights_of(module).values() if type(t) is Tensor and not t.is_meta]
    sums = [t.sum(dtype=torch.float32).to(module.device) for t in weights if t.is_floating_point()]
    return torch.stack(sums).nan_to_num() if sums else torch.zeros(0)


def copy_weights(module: LightningModule) -> Tensors:
    return {name: t.to("cpu", copy=True) for name, t in weights_of(module).items()}


def replaced_weights(module: LightningModule, earlier: Tensors) -> Tensors:
    """Pick the earlier weights that the module no longer has."""
    now = weights_of(module)
    return {
        name: t for name, t in earlier.items() if name in now and digest(t) != digest(now[name])
    }


def load_weights(module: LightningModule, saved: Tensors) -> None:
    for name, tensor in weights_of(module).items():
        if name in saved:
            if saved[name].shape != tensor.shape:
                raise RestoreError(
                    f"The end of training replaced {name}, and its earlier value was saved in "
                    "shards. To train on from it, launch once with the same number of ranks."
                )
            tensor.copy_(saved[name])


def unused_gradients(trainer: Trainer, optimizers: list[Any]) -> Tensors:
    """Give the gradients that these optimizers have yet to step with."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    wanted = {id(parameter) for group in groups for parameter in group["params"]}
    return {
        name: local(parameter.grad)
        for name, parameter in trainer.lightning_module.named_parameters()
        if id(parameter) in wanted and parameter.grad is not None
    }


def load_gradients(module: LightningModule, saved: Tensors) -> None:
    for name, parameter in module.named_parameters():
        # A shard of another shape was saved by another number of ranks, and fits nowhere.
        if name not in saved or saved[name].shape != local(parameter).shape:
            continue
        if isinstance(parameter, DTensor):
            parameter.grad = torch.zeros_like(parameter)
            local(parameter.grad).copy_(saved[name])
        else:
            parameter.grad = saved[name].to(parameter.device)


def choose_writers(ranks: Ranks, mine: dict[str, Tensors]) -> list[int]:
    """Say for each rank whose file holds its tensors. The list is empty if no rank has any."""

    def describe() -> str | None:
        return digest(mine) if any(mine.values()) else None

    def choose(digests: list[str | None]) -> list[int]:
        if not any(digests):
            return []
        return [0 if found in (digests[0], None) else rank for rank, found in enumerate(digests)]

    return ranks.gather_and_broadcast(describe, choose)


def write(folder: Path, rank: int, mine: dict[str, Tensors]) -> None:
    torch.save(mine, folder / _file_name(rank))


def read(folder: Path, writers: list[int], rank: int) -> dict[str, Tensors]:
    if not writers:
        return {}
    path = folder / _file_name(writers[rank % len(writers)])
    if not path.exists():
        raise RestoreError(f"{path} is part of this checkpoint. Copy the whole folder.")
    return torch.load(path, map_location="cpu", weights_only=True)  # type: ignore[no-any-return]


def _file_name(rank: int) -> str:
    return f"tensors-{rank}.pt"
