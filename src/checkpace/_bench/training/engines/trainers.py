"""Save and load as Transformers' Trainer and Lightning do when no callback is added.

Each engine hands the workload's model and optimizer to a real trainer, and calls the method with
which that writes a checkpoint. The workload still takes its own steps. Any other parts of the state
go into one more file, with torch.save.
"""

import tempfile
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from checkpace._bench.training.engines.files import TorchSaveEngine
from checkpace._core.errors import InputError
from checkpace._distributed import gloo
from checkpace._store.state import tensors


class TrainerEngine(ABC):
    """Divides a state between a trainer and torch.save. A subclass drives the trainer."""

    def __init__(self) -> None:
        if gloo.world_size() > 1:
            raise InputError("A trainer's own save is timed in one process. Leave torchrun out.")
        self._rest = TorchSaveEngine()

    @abstractmethod
    def attach(self, model: nn.Module, optimizer: Optimizer) -> None:
        """Make the trainer."""

    @abstractmethod
    def save_trained(self, folder: str) -> None: ...

    @abstractmethod
    def load_trained(self, folder: str) -> None: ...

    def set_up(self, state: dict[str, Any]) -> None:
        """Make the trainer before any clock starts, as a script has it before it saves."""
        model, optimizer = state.get("model"), state.get("optimizer")
        if not (isinstance(model, nn.Module) and isinstance(optimizer, Optimizer)):
            raise InputError(
                "A trainer saves a model and its optimizer. Name them 'model' and 'optimizer' in "
                "the workload's state."
            )
        self.attach(model, optimizer)

    def save(self, state: dict[str, Any], folder: str) -> None:
        self.save_trained(folder)
        self._rest.save(_other_parts(state), folder)

    def load(self, state: dict[str, Any], folder: str) -> None:
        self.load_trained(folder)
        self._rest.load(others := _other_parts(state), folder)
        state.update(others)


def _other_parts(state: dict[str, Any]) -> dict[str, Any]:
    return {name: part for name, part in state.items() if name not in ("model", "optimizer")}


class TransformersEngine(TrainerEngine):
    """Calls the Trainer's private methods, since it saves and resumes only inside `train`."""

    def attach(self, model: nn.Module, optimizer: Optimizer) -> None:
        from transformers import Trainer, TrainingArguments

        on_cpu = next(model.parameters()).is_cpu
        optimizers: Any = (optimizer, _NoSchedule())
        with tempfile.TemporaryDirectory() as unused:
            arguments = TrainingArguments(unused, use_cpu=on_cpu, report_to=[])
            self._trainer: Any = Trainer(_Untied(model), arguments, optimizers=optimizers)

    def save_trained(self, folder: str) -> None:
        self._trainer.args.output_dir = folder
        self._trainer._save_checkpoint(self._trainer.model, None)

    def load_trained(self, folder: str) -> None:
        checkpoint = str(Path(folder, "checkpoint-0"))
        self._trainer._load_from_checkpoint(checkpoint)
        self._trainer._load_optimizer_and_scheduler(checkpoint)


class _Untied(nn.Module):
    """Lists each tied tensor once, as `save_pretrained` does. safetensors refuses them twice."""

    _keys_to_ignore_on_save = None

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def state_dict(self) -> dict[str, Tensor]:  # type: ignore[override]
        named = super().state_dict()
        keys = {tensors.identity(tensor): key for key, tensor in named.items()}
        return {key: named[key].contiguous() for key in keys.values()}


class _NoSchedule:
    """Stands in for the schedule that a Trainer saves. A real one would set the learning rate."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        return None


class LightningEngine(TrainerEngine):
    """Calls `Trainer.save_checkpoint`, and loads through the trainer's strategy."""

    def attach(self, model: nn.Module, optimizer: Optimizer) -> None:
        from lightning.pytorch import LightningModule, Trainer

        module = LightningModule()
        module.add_module("model", model)
        self._trainer = Trainer(
            accelerator="cpu" if next(model.parameters()).is_cpu else "auto",
            devices=1,
            logger=False,
            enable_checkpointing=False,
        )
        self._trainer.strategy.connect(module)
        self._trainer.strategy.optimizers = [optimizer]

    def save_trained(self, folder: str) -> None:
        self._trainer.save_checkpoint(Path(folder, "last.ckpt"))

    def load_trained(self, folder: str) -> None:
        strategy = self._trainer.strategy
        checkpoint = strategy.load_checkpoint(Path(folder, "last.ckpt"))
        strategy.load_model_state_dict(checkpoint)
        strategy.load_optimizer_state_dict(checkpoint)
