"""PyTorch's distributed checkpoints, as in its recipes."""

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


class _Training:
    """The modules and optimizers, which DCP handles together."""

    def __init__(self, parts: list[Any]) -> None:
        self._model = nn.ModuleList(each for each in parts if isinstance(each, nn.Module))
        self._optimizers = [each for each in parts if not isinstance(each, nn.Module)]
        # DCP names an optimizer's state by the model's parameters, so the model must hold them all.
        held = set(map(id, self._model.parameters()))
        trained = (each for part in self._optimizers for each in optimizers.parameters(part))
        if loose := [each for each in trained if id(each) not in held]:
            self._model.append(nn.ParameterList(loose))

    def state_dict(self) -> dict[str, Any]:
        model, trainers = get_state_dict(self._model, self._optimizers)
        return {"model": model, "optimizers": trainers}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        set_state_dict(
            self._model,
            self._optimizers,
            model_state_dict=saved["model"],
            optim_state_dict=saved["optimizers"],
        )


def _parted(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """What DCP is given, and the key there of each other part."""
    training = {
        name: part
        for name, part in state.items()
        if isinstance(part, nn.Module | torch.optim.Optimizer)
    }
    rank = dist.get_rank() if dist.is_initialized() else 0
    keys = {
        name: f"part-{name}" + f"-{rank}" * isinstance(part, PerRank)
        for name, part in state.items()
        if name not in training
    }
    given = {key: trees.plain(state[name]) for name, key in keys.items()}
    if training:
        given["training"] = _Training(list(training.values()))
    return given, keys


class Dcp:
    def save(self, state: dict[str, Any], folder: str) -> Any:
        state_dict_saver.save(_parted(state)[0], checkpoint_id=folder)

    def load(self, state: dict[str, Any], folder: str) -> None:
        given, keys = _parted(state)
        state_dict_loader.load(given, checkpoint_id=folder)
        trees.put(state, {name: given[key] for name, key in keys.items()})


class DcpAsync(Dcp):
    def __init__(self) -> None:
        gpu = torch.cuda.is_available()
        # Its copy is waited for, as the next step changes the state. Pinning needs a GPU.
        options = StagingOptions(
            use_pinned_memory=gpu,
            use_shared_memory=False,
            use_async_staging=False,
            use_non_blocking_copy=gpu,
        )
        self._stager = DefaultStager(options)
        # Its collectives must not interleave with training's.
        self._group = dist.new_group(backend="gloo") if dist.is_initialized() else None

    def save(self, state: dict[str, Any], folder: str) -> Any:
        return state_dict_saver.async_save(
            _parted(state)[0],
            checkpoint_id=folder,
            async_stager=self._stager,
            process_group=self._group,
        )
