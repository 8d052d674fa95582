"""Save and load with PyTorch's distributed checkpoints (DCP), as its own recipes do."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from checkpace._bench.training import trees
from checkpace._store.per_rank import PerRank
from checkpace._store.state import optimizers


class DcpEngine:
    """Saves with `dcp.save`, which blocks until the files are written."""

    def save(self, state: dict[str, Any], folder: str) -> Any:
        state_dict_saver.save(_to_state_dict(state), checkpoint_id=folder)

    def load(self, state: dict[str, Any], folder: str) -> None:
        state_dict = _to_state_dict(state)
        state_dict_loader.load(state_dict, checkpoint_id=folder)
        trees.load_tree(state, {name: state_dict[key] for name, key in _other_keys(state).items()})


class AsyncDcpEngine(DcpEngine):
    """Saves with `dcp.async_save`, and reuses the staging buffers from one save to the next."""

    def __init__(self) -> None:
        has_gpu = torch.cuda.is_available()
        options = StagingOptions(
            use_pinned_memory=has_gpu,
            use_shared_memory=False,
            # The copy must be complete before the next step changes the state.
            use_async_staging=False,
            use_non_blocking_copy=has_gpu,
        )
        self._stager = DefaultStager(options)
        # The save's collectives must not interleave with training's.
        self._group = dist.new_group(backend="gloo") if dist.is_initialized() else None

    def save(self, state: dict[str, Any], folder: str) -> Any:
        return state_dict_saver.async_save(
            _to_state_dict(state),
            checkpoint_id=folder,
            async_stager=self._stager,
            process_group=self._group,
        )


class _ModelsAndOptimizers:
    """Gives DCP the modules and the optimizers as one object, since it handles them together."""

    def __init__(self, parts: list[Any]) -> None:
        self._model = nn.ModuleList(part for part in parts if isinstance(part, nn.Module))
        self._optimizers = [part for part in parts if not isinstance(part, nn.Module)]
        # DCP names an optimizer's state by the model's parameters, so the model must hold them all.
        in_model = {id(parameter) for parameter in self._model.parameters()}
        outside = [
            parameter
            for optimizer in self._optimizers
            for parameter in optimizers.parameters(optimizer)
            if id(parameter) not in in_model
        ]
        if outside:
            self._model.append(nn.ParameterList(outside))

    def state_dict(self) -> dict[str, Any]:
        model_state, optimizer_state = get_state_dict(self._model, self._optimizers)
        return {"model": model_state, "optimizers": optimizer_state}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        set_state_dict(
            self._model,
            self._optimizers,
            model_state_dict=saved["model"],
            optim_state_dict=saved["optimizers"],
        )


def _to_state_dict(state: dict[str, Any]) -> dict[str, Any]:
    """Arrange a state as DCP takes it."""
    keys = _other_keys(state)
    state_dict = {key: trees.to_tree(state[name]) for name, key in keys.items()}
    if training := [part for name, part in state.items() if name not in keys]:
        state_dict["training"] = _ModelsAndOptimizers(training)
    return state_dict


def _other_keys(state: dict[str, Any]) -> dict[str, str]:
    """Return the key in DCP's state dict of each part that is no module and no optimizer."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    keys = {}
    for name, part in state.items():
        if isinstance(part, PerRank):
            # DCP takes what the ranks give under one key for replicas, and saves only one of them.
            keys[name] = f"part-{name}-{rank}"
        elif not isinstance(part, nn.Module | torch.optim.Optimizer):
            keys[name] = f"part-{name}"
    return keys
