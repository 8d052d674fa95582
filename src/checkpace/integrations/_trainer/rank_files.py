"""Write and read the file in which each rank keeps what the Trainer's checkpoint leaves out.

It holds plain values and tensors only. The stock Trainer ignores it. docs/format.md specifies it.
"""

import dataclasses
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from checkpace._core.errors import RestoreError
from checkpace._core.findings import Finding, FindingLog
from checkpace._distributed.ranks import Ranks
from checkpace._pacing import workers
from checkpace._store.state import unlisted
from checkpace.integrations._trainer import attributes
from checkpace.integrations._trainer.attributes import TrainedAttributes, fingerprint
from checkpace.integrations._trainer.hooks import is_sharded
from checkpace.integrations._trainer.progress import LoopProgress

_VERSION = 1

RankFile = dict[str, Any]


def read(folder: Path, args: Any) -> RankFile | None:
    """Read this rank's file, or return None if the checkpoint has none.

    On another world size every rank gets rank 0's.
    """
    if not _path(folder, 0).exists():
        return None
    first = _load(_path(folder, 0), args.device)
    if first["version"] > _VERSION:
        raise RestoreError(f"{folder} was saved by a newer checkpace. Upgrade this one.")
    if args.process_index == 0 or first["world_size"] != args.world_size:
        return first
    own = _load(_path(folder, args.process_index), args.device)
    for shared in ("attributes", "base_weights"):
        own[shared] = first[shared] | own[shared]
    return own


def _path(folder: Path, rank: int) -> Path:
    return folder / f"checkpace-rank-{rank}.pt"


def _load(path: Path, device: torch.device) -> RankFile:
    def place(storage: Any, location: str) -> Any:
        # A relaunch may give this rank another GPU, or none.
        if location == "cpu" or device.type == "cpu":
            return storage
        return storage.to(device=device)

    return dict(torch.load(path, map_location=place, weights_only=True))


def make_room(trainer: Any, saved: RankFile, folder: Path) -> None:
    """Add the parameters, buffers and optimizer groups that appeared in the middle of the run."""
    state = _model_and_optimizer(trainer)
    unlisted.note_launch(state)
    had = _count_weights(trainer.model)
    unlisted.make_room(state, saved["unlisted"])
    if _count_weights(trainer.model) != had and not is_sharded(trainer):
        # The Trainer has loaded the model already, and has dropped what there was no room for.
        trainer._load_from_checkpoint(str(folder))


class RankState:
    """Follows what training changes. Make it when every callback has had `on_train_begin`."""

    def __init__(self, trainer: Any, ranks: Ranks) -> None:
        self._trainer, self._ranks = trainer, ranks
        self._attributes = TrainedAttributes(trainer)
        self._base_at_start: dict[str, Any] = {}
        for name, weight in self._base_weights_to_watch().items():
            self._base_at_start[name] = fingerprint(weight)
        unlisted.note_launch(_model_and_optimizer(trainer), again=True)

    def capture(
        self, progress: LoopProgress, position: dict[str, Any] | None, *, pausing: bool
    ) -> RankFile:
        """Collect this rank's file. The tensors of callbacks and of the model are not copied."""
        if position and not attributes.is_plain(position):
            # Without the loader's own state, a resume loads the epoch's batches again.
            position = position | {"states": None}
        return {
            "version": _VERSION,
            "world_size": self._ranks.size,
            "progress": dataclasses.asdict(progress),
            "position": position,
            "evaluation_workers": list(getattr(self._trainer, "_eval_dataloaders", ())),
            "exported": json.dumps(attributes.exported_states(self._trainer)),
            "attributes": self._attributes.changed(pausing=pausing),
            "unlisted": unlisted.for_file(_model_and_optimizer(self._trainer)),
            "base_weights": {
                name: weight.detach()
                for name, weight in self._base_weights_to_watch().items()
                if fingerprint(weight) != self._base_at_start.get(name)
            },
        }

    def writer(self, saved: RankFile) -> Callable[[Path], None]:
        """Return what writes the file into a folder. Every rank calls this together."""
        saved = dict(saved)
        # An average of the weights is as large as the model, and the same on every rank.
        for shared in ("attributes", "base_weights"):
            saved[shared] = self._unlike_rank_0s(saved[shared])
        return partial(self._write, saved)

    def restore(self, saved: RankFile, log: FindingLog) -> None:
        """Put back everything but the progress and the place in the data."""
        attributes.restore_exported(self._trainer, json.loads(saved["exported"]))
        homeless = self._attributes.restore(saved["attributes"])
        unlisted.restore(_model_and_optimizer(self._trainer), saved["unlisted"])
        _start_evaluation_workers(self._trainer, saved["evaluation_workers"])
        if saved["base_weights"]:
            self._trainer.model.load_state_dict(saved["base_weights"], strict=False)
            self._base_at_start.update(dict.fromkeys(saved["base_weights"]))
        if homeless and self._ranks.rank == 0:
            message = (
                f"The checkpoint has {', '.join(homeless)}, which this script does not make before "
                "training begins, so that was not restored."
            )
            log.once(Finding(code="parts_not_restored", message=message))

    def _write(self, saved: RankFile, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        torch.save(saved, _path(folder, self._ranks.rank))

    def _unlike_rank_0s(self, values: dict[str, Any]) -> dict[str, Any]:
        if self._ranks.size == 1:
            return values
        mine = {name: fingerprint(value) for name, value in values.items()}
        rank_0s = self._ranks.run_on_rank_0(lambda: mine)
        if self._ranks.rank == 0:
            return values
        return {name: value for name, value in values.items() if mine[name] != rank_0s.get(name)}

    def _base_weights_to_watch(self) -> dict[str, Tensor]:
        """Return the weights of a PEFT model that may change, though only its adapter is saved.

        These are batch norm's statistics, and the layers that the script has unfrozen by itself.
        """
        model = self._trainer.model
        adapters = getattr(model, "peft_config", None)
        if not adapters or is_sharded(self._trainer):
            return {}
        buffers = dict(model.named_buffers())
        return {
            name: weight
            for name, weight in model.state_dict(keep_vars=True).items()
            if isinstance(weight, Tensor)
            and adapters.keys().isdisjoint(name.split("."))
            and (weight.requires_grad or name in buffers or name in self._base_at_start)
        }


def _start_evaluation_workers(trainer: Any, datasets: list[str]) -> None:
    """Start the persistent workers that had evaluated, since only a first start draws a seed."""
    named = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {}
    if trainer.args.dataloader_persistent_workers and trainer.eval_dataset is not None:
        for name in datasets:
            if name in named or (name == "eval" and not named):
                loader = trainer.get_eval_dataloader(name if named else None)
                with workers.starting(loader):
                    iter(workers.unwrap(loader))


def _model_and_optimizer(trainer: Any) -> dict[str, Any]:
    if is_sharded(trainer):
        # The engine saves its master weights itself.
        return {"model": trainer.model}
    # Accelerate wraps the optimizer.
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    return {"model": trainer.model, "optimizer": optimizer}


def _count_weights(model: torch.nn.Module) -> int:
    return len([*model.parameters(), *model.buffers()])
