"""Take and restore all that Lightning's checkpoint leaves out, at one stage of the loop."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, Timer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from torch.utils._pytree import tree_map_only

from checkpace._core.digests import digest
from checkpace._run.data.random_states import get_rng_states, set_rng_states
from checkpace._store.state import unlisted
from checkpace.integrations._lightning import histories, progress, pruning, tensors
from checkpace.integrations._lightning.loaders import Loaders
from checkpace.integrations._lightning.metrics import RunningMetrics
from checkpace.integrations._lightning.patches import Patches, callbacks_of, is_lightnings
from checkpace.integrations._lightning.tensors import Tensors

Stage = Literal["batch", "validated", "epoch"]


@dataclass
class LoopSnapshot:
    """One rank's state at one stage. All of it loads with `weights_only=True`."""

    loop: dict[str, Any]
    """The stage, and what the loop had decided. It is the same on every rank."""
    generators: str | None
    """The process's generators as JSON, or None if another number of ranks saved them."""
    mine: dict[str, Any]
    large: dict[str, Tensors] = field(default_factory=dict)
    listed: dict[str, Any] = field(default_factory=dict)
    """The small things that Lightning saves itself, where they must be taken back later."""

    @property
    def has_same_ranks(self) -> bool:
        """Whether as many ranks took it as there are now."""
        return self.generators is not None

    @property
    def stage(self) -> Stage:
        return self.loop["stage"]  # type: ignore[no-any-return]


def optimizing(trainer: Trainer) -> dict[str, Any]:
    """Name the optimizers and their schedulers, as a state does."""
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    return {
        f"{kind}{number or ''}": part
        for kind, parts in (("optimizer", trainer.optimizers), ("scheduler", schedulers))
        for number, part in enumerate(parts)
    }


def holders(trainer: Trainer) -> dict[str, Any]:
    """Name the objects whose attributes training may change."""
    found = {"model": trainer.lightning_module, "datamodule": getattr(trainer, "datamodule", None)}
    if not isinstance(trainer.strategy, DeepSpeedStrategy):
        found |= optimizing(trainer)
    own = [callback for callback in callbacks_of(trainer) if not is_lightnings(type(callback))]
    for number, callback in enumerate(own):
        # Callbacks of one class are told apart by their order, and others may come and go.
        earlier = sum(type(other) is type(callback) for other in own[:number])
        found[f"{type(callback).__name__}{earlier or ''}"] = callback
    return found


class Snapshots:
    """Takes the snapshots of one fit."""

    def __init__(self, trainer: Trainer, patches: Patches, loaders: Loaders) -> None:
        self.metrics = RunningMetrics(trainer, patches)
        self.stepped: list[Any] = []
        """The optimizers that have stepped since the last backward pass."""
        self._trainer, self._loaders = trainer, loaders
        self._accumulation = trainer.accumulate_grad_batches

    @property
    def can_take(self) -> bool:
        """Whether the state is whole and within reach."""
        trainer = self._trainer
        hides_gradients = isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy)
        # Stochastic weight averaging skips the backward pass while it recomputes batch norms.
        return not trainer.fit_loop._skip_backward and not (
            hides_gradients and progress.is_accumulating(trainer)
        )

    def take(
        self, stage: Stage, *, validate: bool = False, to_rewind: bool = False
    ) -> LoopSnapshot:
        """Take a snapshot. `validate` says that a validation is the next thing to do."""
        trainer: Any = self._trainer
        loop = {
            "stage": stage,
            "validate": validate,
            "step": trainer.global_step,
            "epoch": trainer.current_epoch,
            "should_stop": trainer.should_stop and not _is_out_of_time(trainer),
            "has_early_stopping": has_early_stopping(trainer),
        }
        if trainer.accumulate_grad_batches != self._accumulation:
            loop["accumulation"] = trainer.accumulate_grad_batches
        if trainer._val_check_time_interval is not None:
            loop["since_validation_s"] = time.monotonic() - trainer._last_val_time
        state = holders(trainer)
        with histories.hidden(state.values()):
            attributes = unlisted.for_file(state, modes="all")
        large = {
            "gradients": tensors.unused_gradients(trainer, self._unstepped(stage)),
            "pruned": pruning.capture(trainer.lightning_module),
        }
        pruning.leave_out(attributes, large["pruned"])
        if tensors.is_large(attributes["tensors"]):
            large["attributes"], attributes["tensors"] = attributes["tensors"], {}
        is_epoch_over = stage == "epoch" or progress.is_epoch_over(trainer)
        mine = {
            "attributes": attributes,
            "data": self._loaders.capture(is_epoch_over=is_epoch_over),
            "metrics": self.metrics.capture(),
        }
        listed = _listed(trainer) if to_rewind else {}
        return LoopSnapshot(loop, json.dumps(get_rng_states()), mine, large, listed)

    def rewind(self, snapshot: LoopSnapshot) -> None:
        """Take back what has since happened to the small things that Lightning saves itself."""
        trainer, listed = self._trainer, snapshot.listed
        progress.set_counters(trainer, listed["counters"])
        for callback in _rewindable_callbacks(trainer):
            state = listed["callbacks"].get(callback.state_key)
            if state and digest(state) != digest(callback.state_dict()):
                callback.load_state_dict(state)
        for config, state in zip(trainer.lr_scheduler_configs, listed["schedulers"], strict=False):
            config.scheduler.load_state_dict(state)
        for group, settings in zip(_groups(trainer), listed["groups"], strict=False):
            group.update(settings)
        tensors.load_weights(trainer.lightning_module, snapshot.large.get("weights", {}))

    def restore(self, snapshot: LoopSnapshot) -> None:
        """Put back all but the place in the data. The generators come last."""
        trainer: Any = self._trainer
        loop = snapshot.loop
        pruning.restore(trainer.lightning_module, snapshot.large.get("pruned", {}))
        self.restore_attributes(snapshot)
        self.metrics.restore(snapshot.mine["metrics"])
        tensors.load_gradients(trainer.lightning_module, snapshot.large.get("gradients", {}))
        if "accumulation" in loop:
            trainer.accumulate_grad_batches = loop["accumulation"]
        if "since_validation_s" in loop:
            trainer._last_val_time = time.monotonic() - loop["since_validation_s"]
        if snapshot.stage != "epoch":
            # Until it has seen a batch, Lightning takes every logged value for an epoch's last.
            trainer._logger_connector._first_loop_iter = False
        if snapshot.generators:
            set_rng_states(json.loads(snapshot.generators))

    def restore_attributes(self, snapshot: LoopSnapshot) -> None:
        unlisted.restore(holders(self._trainer), attributes_in(snapshot), modes="all")

    def _unstepped(self, stage: Stage) -> list[Any]:
        """List the optimizers whose gradients a later step may use."""
        trainer = self._trainer
        if trainer.lightning_module.automatic_optimization:
            is_waiting = stage != "epoch" and progress.is_accumulating(trainer)
            return trainer.optimizers if is_waiting else []
        return [optimizer for optimizer in trainer.optimizers if optimizer not in self.stepped]


def attributes_in(snapshot: LoopSnapshot) -> unlisted.Unlisted:
    saved = snapshot.mine["attributes"]
    table = saved["tensors"] | snapshot.large.get("attributes", {})
    return unlisted.Unlisted(owners=saved["owners"], tensors=table)


def has_early_stopping(trainer: Trainer) -> bool:
    return any(isinstance(callback, EarlyStopping) for callback in callbacks_of(trainer))


def _is_out_of_time(trainer: Trainer) -> bool:
    """Tell whether `max_time` has stopped the run. A relaunch decides that anew."""
    timers = [callback for callback in callbacks_of(trainer) if isinstance(callback, Timer)]
    remaining = [timer.time_remaining() for timer in timers]
    return any(seconds is not None and seconds <= 0 for seconds in remaining)


def _rewindable_callbacks(trainer: Trainer) -> list[Callback]:
    """Leave out those whose state describes the clock or the disk, which do not go back."""
    return [found for found in callbacks_of(trainer) if not isinstance(found, Timer | Checkpoint)]


def _groups(trainer: Trainer) -> list[dict[str, Any]]:
    return [group for optimizer in trainer.optimizers for group in optimizer.param_groups]


def _listed(trainer: Trainer) -> dict[str, Any]:
    callbacks = _rewindable_callbacks(trainer)
    listed = {
        "callbacks": {callback.state_key: callback.state_dict() for callback in callbacks},
        "schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
        "groups": [_numbers_of(group) for group in _groups(trainer)],
    }
    # A large tensor in a callback is an average of the weights, which only training changes.
    copied = tree_map_only(
        torch.Tensor, lambda t: t if tensors.is_large({"": t}) else t.clone(), listed
    )
    return {"counters": progress.counters(trainer), **copied}


def _numbers_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if isinstance(value, float | int | tuple)}
